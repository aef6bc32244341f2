"""Draw the figures of the manual's method pages, from small models trained on synthetic scenes."""

from pathlib import Path
from typing import Any

import torch
from demo import fit, small_trunk
from scenes import NAMES, make_scenes

import mlcls
from benchmarks.trainer.steps import FLIP, ConsistencyStep, PlainStep
from benchmarks.trainer.training import Step
from mlcls import plot

FOLDER = Path(__file__).parents[1] / "docs" / "images"
UNNORMALISED = {"mean": 0, "std": 1}


def main() -> None:
    torch.manual_seed(0)
    train, test = make_scenes(2000), make_scenes(40)
    images = test.images[test.targets.sum(dim=1) == 3][:1]
    plain = PlainStep(mlcls.losses.BCELoss())

    def trained(head: str, step: Step = plain, **options: Any) -> mlcls.Classifier:
        model = mlcls.Classifier(small_trunk(), mlcls.create_head(head, 48, len(NAMES), **options))
        fit(model, step, train, steps=400)
        return model

    def heatmaps(model: mlcls.Classifier) -> Any:
        out = model(images)
        return plot.heatmaps(images, out.maps, out.logits.sigmoid(), names=NAMES, **UNNORMALISED)

    graph = trained("add_gcn", width=32)(images).adjacency[0]
    plot.label_graph(graph, NAMES).savefig(FOLDER / "add-gcn.png")
    heatmaps(trained("cadm", PlainStep(plain.criterion, 0.5))).savefig(FOLDER / "cadm.png")
    heatmaps(trained("mladg", width=48, node_width=32, dropout=0)).savefig(FOLDER / "mladg.png")
    heatmaps(trained("csra")).savefig(FOLDER / "csra.png")

    model = trained("avg_pool", ConsistencyStep(plain, flip=True, scale=False, weight=0.003))
    maps = model(images).maps, model(FLIP(images)).maps
    figure = plot.consistency(images, *maps, FLIP, names=NAMES, top=1, **UNNORMALISED)
    figure.savefig(FOLDER / "attention-consistency.png")

    attention = trained("interventional", num_maps=8)(images).attention
    plot.attention_views(images, attention, **UNNORMALISED).savefig(FOLDER / "interventional.png")


if __name__ == "__main__":
    main()
