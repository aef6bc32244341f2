"""Boxes from image labels on VOC: which head, which views, and whether consistency helps.

Training sees no box. Heads and thresholds are chosen on the first validation photos, and the
chosen ones are scored on the first test photos.
"""

import argparse
import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import mlcls
from benchmarks.accuracy import located
from benchmarks.accuracy.located import Recipe, Remembered
from benchmarks.accuracy.search import Run, kept
from benchmarks.measure import table_head, table_row
from examples.recipes import voc
from examples.recipes.frozen import cached_features, fit_head, frozen_settings
from examples.recipes.learning_rates import DINOV2, RESNET, multi_label_learning_rate
from examples.recipes.photos import Photos
from examples.recipes.processes import DEVICE
from examples.recipes.steps import UNKNOWN
from examples.recipes.training import batches, one_cycle
from mlcls.losses import AttentionConsistencyLoss, BCELoss
from mlcls.transforms import Scale, Tile

PHOTOS = {"val": 300, "test": 400}
TITLES = {RESNET: "ResNet-18", DINOV2: "DINOv2-small"}
HEADS: dict[str, tuple[str, dict[str, Any]]] = {
    "avg_pool": ("avg_pool", {}),
    "lse_pool": ("lse_pool", {}),
    "lse_pool, context=False": ("lse_pool", {"context": False}),
    "add_gcn": ("add_gcn", {}),
}
FUSED, LARGE = (1, 1.5), (1.5,)
RECIPES = {
    (RESNET, "avg_pool"): [
        Recipe(),
        Recipe(FUSED, flip=True),
        Recipe(FUSED, flip=True, refine=True),
    ],
    (DINOV2, "lse_pool, context=False"): [Recipe(LARGE), Recipe(LARGE, refine=True)],
}
# The last stage trains at 192 px, where each tile and the small view are whole cells.
WHOLE, VIEWS = Scale(192 / 224), {"rescale": Scale(0.5), "tiles": Tile()}
STEPS, BATCH_SIZE, LEARNING_RATE, WEIGHT = 64, 16, 3e-3, 8


def tables(options: argparse.Namespace) -> Iterator[str]:
    studies = {backbone: Study(options, backbone) for backbone in TITLES}
    titles = (f"{title}, {score}" for title in TITLES.values() for score in ("CorLoc", "mAP"))
    rows = [table_head("Head", *titles)]
    for head in HEADS:
        scores = (score for study in studies.values() for score in study.compare(head))
        rows.append(table_row([f"`{head}`", *(f"{100 * score:.1f}" for score in scores)]))
    yield "\n".join(["### Heads, with one view of the validation photos\n", *rows])

    groups = []
    for (backbone, head), recipes in RECIPES.items():
        study = studies[backbone]
        names = {f"{study.title}, `{head}`, {recipe}": recipe for recipe in recipes}
        groups.append({name: study.frozen(head, recipe) for name, recipe in names.items()})
    yield table("Fusing and refining", groups)

    groups = [
        {
            f"{labels}, {view}, λ = {weight}": studies[RESNET].tuned(view, weight, share)
            for weight in (0, WEIGHT)
        }
        for labels, view, share in [
            ("All labels", "rescale", 1),
            ("All labels", "tiles", 1),
            ("A tenth", "rescale", 0.1),
        ]
    ]
    yield table("Consistency", groups)


class Study:
    def __init__(self, options: argparse.Namespace, backbone: str) -> None:
        self.root, self.title = options.data, TITLES[backbone]
        self.args = frozen_settings(backbone, options.cache, *options.common)
        self.folder = options.out / "localization" / self.title
        self.split = voc.read_split(self.root, "train")

    @cached_property
    def backbone(self) -> mlcls.Backbone:
        args = self.args
        backbone = mlcls.Backbone(args.backbone, pretrained=args.pretrained, img_size=args.size)
        return backbone.to(DEVICE, memory_format=torch.channels_last).eval()

    @cached_property
    def examples(self) -> dict[str, list[located.Example]]:
        return {
            name: located.read_examples(self.root, name, count, self.backbone)
            for name, count in PHOTOS.items()
        }

    @cached_property
    def early(self) -> Remembered:
        """The ResNet up to its last stage."""
        resnet = self.backbone.model
        stem = resnet.conv1, resnet.bn1, resnet.act1, resnet.maxpool
        layers = nn.Sequential(*stem, resnet.layer1, resnet.layer2, resnet.layer3)
        return Remembered(layers, self.folder / "early")

    @cached_property
    def trunk(self) -> Remembered:
        layers: nn.Module = self.backbone
        if self.args.backbone == RESNET:
            layers = nn.Sequential(self.early, self.backbone.model.layer4)
        return Remembered(layers, self.folder / "features")

    def head(self, name: str, share: float = 1) -> nn.Module:
        """A head trained on the frozen features of this share of the training photos."""
        torch.manual_seed(0)
        kind, options = HEADS[name]
        head = mlcls.create_head(kind, self.backbone.channels, len(voc.NAMES), **options)

        def train() -> dict[str, Tensor]:
            data = cached_features(self.split, self.args, backbone=self.backbone)
            data = data if share == 1 else data.select(torch.arange(round(share * len(data))))
            lr = multi_label_learning_rate(kind, self.args.backbone)
            return fit_head(head, data, lr, epochs=round(8 / share)).state_dict()

        head.load_state_dict(kept(self._file("weights", name, share), train))
        return head.to(DEVICE).eval()

    def compare(self, head: str) -> tuple[float, float]:
        """The head's CorLoc and mAP on the validation photos."""

        def validate() -> tuple[float, float]:
            model, examples = mlcls.Classifier(self.trunk, self.head(head)), self.examples["val"]
            corloc = located.validate(model, Recipe(), examples)["validation"]
            return corloc, located.mean_ap(model, examples)

        return kept(self._file("compare", head), validate)

    def frozen(self, head: str, recipe: Recipe) -> Run:
        return self._run(lambda: mlcls.Classifier(self.trunk, self.head(head)), recipe, head)

    def tuned(self, view: str, weight: float, share: float) -> Run:
        def model() -> nn.Module:
            last = deepcopy(self.backbone.model.layer4)
            top = mlcls.Classifier(last, self.head("avg_pool", share))
            file = self._file("weights", view, weight, share)
            top.load_state_dict(kept(file, lambda: self._tune(top, view, weight, share)))
            return mlcls.Classifier(nn.Sequential(self.early, last), top.head)

        return self._run(model, Recipe(), view, weight, share)

    def _run(self, model: Callable[[], nn.Module], recipe: Recipe, *name: object) -> Run:
        def validate() -> Run:
            return located.validate(model(), recipe, self.examples["val"])

        def score() -> Run:
            return located.score(model(), recipe, self.examples["test"], chosen["threshold"])

        chosen = kept(self._file("val", *name, recipe), validate)
        return chosen | kept(self._file("test", *name, recipe), score)

    def _file(self, *words: object) -> Path:
        return self.folder / ("-".join(re.findall(r"[\w.]+", " ".join(map(str, words)))) + ".pt")

    @cached_property
    def _inputs(self) -> dict[str, Tensor]:
        """What enters the last stage for each view, as (photos, parts, D, H, W)."""

        @torch.no_grad()
        def extract() -> dict[str, Tensor]:
            chunks: dict[str, list[Tensor]] = {name: [] for name in ("whole", *VIEWS)}
            for images, _ in batches(Photos(self.split, self.backbone), self.args, "caching"):
                whole = WHOLE(images)
                for name, chunk in chunks.items():
                    features = self.early.layers(VIEWS[name](whole) if name in VIEWS else whole)
                    chunk.append(features.unflatten(0, (len(images), -1)).half().cpu())
            return {name: torch.cat(chunk) for name, chunk in chunks.items()}

        return kept(self._file("inputs"), extract)

    def _tune(
        self, model: mlcls.Classifier, view: str, weight: float, share: float
    ) -> dict[str, Tensor]:
        """Classify both views, and make their maps agree. Weight 0 is plain augmentation."""
        consistency = AttentionConsistencyLoss(VIEWS[view], distance="absolute", normalize=True)
        criterion = BCELoss(ignore_index=UNKNOWN)
        # BatchNorm keeps its statistics, which the views would pull apart.
        optimizer = torch.optim.AdamW(model.eval().param_groups(LEARNING_RATE), fused=True)
        schedule = one_cycle(optimizer, STEPS)
        photos = torch.arange(len(self.split))
        labelled, others = photos.tensor_split([round(share * len(photos))])
        count = BATCH_SIZE // 2 if len(others) else BATCH_SIZE
        draws = [_draws(labelled, count)]
        if len(others) and weight:
            draws.append(_draws(others, count))
        for rows in torch.cat(draws, dim=1):
            inputs = (self._inputs[name][rows].flatten(0, 1) for name in ("whole", view))
            whole, second = (
                model(batch.to(DEVICE, torch.float32, memory_format=torch.channels_last))
                for batch in inputs
            )
            target = self.split.targets[rows[:count]].to(DEVICE)
            logits = whole.logits, second.logits.unflatten(0, (len(rows), -1)).mean(1)
            loss = sum(criterion(some[:count], target) for some in logits) / 2
            present = torch.cat([target == 1, whole.logits[count:] > 0])
            optimizer.zero_grad()
            (loss + weight * consistency(whole.maps, second.maps, present)).backward()
            optimizer.step()
            schedule.step()
        return model.state_dict()


def _draws(rows: Tensor, count: int) -> Tensor:
    """(STEPS, count) of these rows, reshuffled for each pass, and the same in every run."""
    order = torch.Generator().manual_seed(0)
    passes = range(1 + STEPS * count // len(rows))
    shuffled = torch.cat([rows[torch.randperm(len(rows), generator=order)] for _ in passes])
    return shuffled[: STEPS * count].view(STEPS, count)


def table(title: str, groups: list[dict[str, Run]]) -> str:
    """Each group's rows, with their gains over its first."""
    columns = "Threshold", "Validation", "Test CorLoc", "Gain", "MaxBoxAccV2"
    lines = [f"### {title}\n", table_head("Model", *columns)]
    for group in groups:
        baseline = next(iter(group.values()))
        for name, run in group.items():
            corloc = "{:.1f} ({:.1f} to {:.1f})".format(*located.bootstrap(run))
            gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*located.bootstrap(run, baseline))
            gain = "" if run is baseline else gain.replace("-", "−")
            first, last = (f"{100 * run[key]:.1f}" for key in ("validation", "MaxBoxAccV2"))
            lines.append(table_row([name, f"{run['threshold']:.2f}", first, corloc, gain, last]))
    return "\n".join(lines)
