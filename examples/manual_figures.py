"""Draw the figures of the manual's method pages, from small models trained on synthetic scenes."""

from pathlib import Path
from typing import Any

import torch
from demo import BCE, Step, fit, plain_step, small_trunk
from scenes import NAMES, make_scenes
from torch import Tensor, nn

import mlcls
from mlcls import losses, plot

FOLDER = Path(__file__).parents[1] / "docs" / "images"
UNNORMALISED = {"mean": 0, "std": 1}
FLIP = mlcls.transforms.HorizontalFlip()


def correlation_step(model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
    out = model(images)
    correlation = losses.LabelCorrelationLoss()(out.label_vectors, targets)
    return BCE(out.logits, targets) + 0.5 * correlation


def consistency_step(model: nn.Module, images: Tensor, targets: Tensor) -> Tensor:
    out = model(torch.cat([images, FLIP(images)]))
    inconsistency = losses.AttentionConsistencyLoss(FLIP)(*out.maps.chunk(2))
    return BCE(out.logits, targets.repeat(2, 1)) + 0.003 * inconsistency


def main() -> None:
    torch.manual_seed(0)
    train, test = make_scenes(2000), make_scenes(40)
    images = test.images[test.targets.sum(dim=1) == 3][:1]

    def trained(head: str, step: Step = plain_step, **options: Any) -> mlcls.Classifier:
        model = mlcls.Classifier(small_trunk(), mlcls.create_head(head, 48, len(NAMES), **options))
        fit(model, step, train, steps=400)
        return model

    def heatmaps(model: mlcls.Classifier) -> Any:
        out = model(images)
        return plot.heatmaps(
            images, out.maps, out.logits.sigmoid(), class_names=NAMES, **UNNORMALISED
        )

    heatmaps(trained("cadm", correlation_step)).savefig(FOLDER / "cadm.png")
    heatmaps(trained("mladg", width=48, node_width=32, dropout=0)).savefig(FOLDER / "mladg.png")
    heatmaps(trained("csra")).savefig(FOLDER / "csra.png")

    model = trained("avg_pool", consistency_step)
    maps = model(images).maps, model(FLIP(images)).maps
    figure = plot.consistency(images, *maps, FLIP, class_names=NAMES, top_k=1, **UNNORMALISED)
    figure.savefig(FOLDER / "attention-consistency.png")

    attention = trained("interventional", num_maps=8)(images).attention
    plot.attention_views(images, attention, **UNNORMALISED).savefig(FOLDER / "interventional.png")


if __name__ == "__main__":
    main()
