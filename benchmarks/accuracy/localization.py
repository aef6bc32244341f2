"""Boxes from image labels on VOC, with and without fused views and refinement.

Training sees no box. Thresholds are chosen on the first validation images, and scored on the first
test images.
"""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.datasets.folder import pil_loader

from benchmarks.accuracy.search import Run, kept
from benchmarks.measure import table_head, table_row
from examples.recipes import voc
from examples.recipes.frozen import cached_features, fit_head, frozen_settings
from examples.recipes.learning_rates import DINOV2, RESNET, multi_label_learning_rate
from examples.recipes.photos import Photos, Split
from examples.recipes.processes import DEVICE
from mlcls import Backbone, Classifier, create_head, localize, metrics

VALIDATION_IMAGES, TEST_IMAGES = 300, 400


class Example(NamedTuple):
    """A batch of one image, its targets, and its true boxes in the pixels of its photo."""

    image: Tensor
    target: Tensor
    boxes: Tensor
    labels: Tensor
    size: tuple[int, int]


def read_examples(root: Path, image_set: str, count: int, backbone: Backbone) -> list[Example]:
    """The split's first photos. A class with only "difficult" objects has no box in its photo."""
    split, objects = voc.read_split(root, image_set), voc.read_objects(root, image_set)
    photos, examples = Photos(Split(split.paths[:count], split.targets), backbone), []
    for row, path in enumerate(photos.split.paths):
        image, target = photos[row]
        items = [item for item in objects[path] if target[voc.NAMES.index(item["name"])] == 1]
        corners = [
            [float(item["bndbox"][side]) for side in ("xmin", "ymin", "xmax", "ymax")]
            for item in items
        ]
        boxes = torch.tensor(corners).view(-1, 4) - torch.tensor([1, 1, 0, 0])  # counted from 1
        labels = torch.tensor([voc.NAMES.index(item["name"]) for item in items], dtype=torch.int64)
        examples.append(Example(image[None], target, boxes, labels, pil_loader(path).size[::-1]))
    return examples


@dataclass(frozen=True)
class Recipe:
    """How maps are made."""

    scales: tuple[float, ...] = (1,)
    flip: bool = False
    refine: bool = False

    def __str__(self) -> str:
        views = "one view" if self.scales == (1,) else f"scales {', '.join(map(str, self.scales))}"
        return " + ".join([views, *["flip"] * self.flip, *["refine"] * self.refine])

    def cases(self, model: nn.Module, examples: list[Example]) -> Iterator[dict[str, Any]]:
        """For each photo with a box, what a measure's `update` takes."""
        for image, _, boxes, labels, size in examples:
            if len(boxes):
                image, classes = image.to(DEVICE), labels.unique()
                maps = localize.class_maps(
                    model, image, classes=classes, scales=self.scales, flip=self.flip
                )
                maps = localize.refine(maps, image) if self.refine else maps
                truth = {"boxes": [boxes], "labels": [labels], "image_size": size}
                yield {"maps": maps, "classes": classes, **truth}


def validate(model: nn.Module, recipe: Recipe, examples: list[Example]) -> Run:
    """The best threshold, and its CorLoc."""
    corloc = metrics.CorLoc()
    for case in recipe.cases(model, examples):
        corloc.update(**case)
    result = corloc.compute()
    return {"validation": result["CorLoc"], "threshold": result["threshold"]}


def score(model: nn.Module, recipe: Recipe, examples: list[Example], threshold: float) -> Run:
    """Each photo's hits and pairs at this threshold, and MaxBoxAccV2."""
    accuracy, counts = metrics.MaxBoxAccV2(), []
    for case in recipe.cases(model, examples):
        corloc = metrics.CorLoc(threshold=threshold)
        for measure in corloc, accuracy:
            measure.update(**case)
        result = corloc.compute()
        counts.append([round(result["CorLoc"] * result["pairs"]), result["pairs"]])
    return {"counts": torch.tensor(counts), "MaxBoxAccV2": accuracy.compute()["MaxBoxAccV2"]}


def bootstrap(run: Run, baseline: Run | None = None) -> list[float]:
    """CorLoc in percent, or its gain over a baseline, and its 95% interval over the photos."""
    hits, pairs = run["counts"].T
    hits = 100 * (hits if baseline is None else hits - baseline["counts"][:, 0])
    drawn = torch.randint(len(hits), (2000, len(hits)), generator=torch.Generator().manual_seed(0))
    ends = (hits[drawn].sum(1) / pairs[drawn].sum(1)).quantile(torch.tensor([0.025, 0.975]))
    return [float(hits.sum() / pairs.sum()), *ends.tolist()]


# For each backbone its head, the head's options, and the ways to make maps.
STUDIES: dict[str, tuple[str, dict[str, Any], list[Recipe]]] = {
    RESNET: ("avg_pool", {}, [Recipe(), Recipe((1, 1.5), flip=True, refine=True)]),
    DINOV2: ("lse_pool", {"context": False}, [Recipe(), Recipe((1.5,), refine=True)]),
}


def tables(options: argparse.Namespace) -> Iterator[str]:
    groups = [
        kept(options.out / "localization" / f"{head}.pt", partial(study, options, backbone))
        for backbone, (head, *_) in STUDIES.items()
    ]
    yield table("Boxes on VOC", groups)


def study(options: argparse.Namespace, name: str) -> dict[str, Run]:
    kind, head_options, recipes = STUDIES[name]
    args = frozen_settings(name, options.cache, *options.common)
    backbone = Backbone(name, pretrained=args.pretrained, img_size=args.size)
    torch.manual_seed(0)
    head = create_head(kind, backbone.channels, len(voc.NAMES), **head_options)
    features = cached_features(voc.read_split(options.data, "train"), args, backbone=backbone)
    fit_head(head, features, multi_label_learning_rate(kind, transformer=backbone.is_transformer))
    model = Classifier(backbone, head).to(DEVICE).eval()
    val = read_examples(options.data, "val", VALIDATION_IMAGES, backbone)
    test = read_examples(options.data, "test", TEST_IMAGES, backbone)
    runs = {}
    for recipe in recipes:
        chosen = validate(model, recipe, val)
        runs[f"{name}, `{kind}`, {recipe}"] = chosen | score(
            model, recipe, test, chosen["threshold"]
        )
    return runs


def table(title: str, groups: list[dict[str, Run]]) -> str:
    """Each group's rows, with their gains over its first."""
    columns = "Threshold", "Validation", "Test CorLoc", "Gain", "MaxBoxAccV2"
    lines = [f"### {title}\n", table_head("Model", *columns)]
    for group in groups:
        baseline = next(iter(group.values()))
        for name, run in group.items():
            corloc = "{:.1f} ({:.1f} to {:.1f})".format(*bootstrap(run))
            gain = "{:+.1f} ({:+.1f} to {:+.1f})".format(*bootstrap(run, baseline))
            gain = "" if run is baseline else gain.replace("-", "−")
            first, last = (f"{100 * run[key]:.1f}" for key in ("validation", "MaxBoxAccV2"))
            lines.append(table_row([name, f"{run['threshold']:.2f}", first, corloc, gain, last]))
    return "\n".join(lines)
