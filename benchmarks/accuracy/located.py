"""Scoring class maps against VOC's boxes, with the frozen layers' outputs kept on disk."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torchvision.datasets.folder import pil_loader

from benchmarks.accuracy.search import Run, kept
from examples.recipes import voc
from examples.recipes.photos import Photos, Split
from examples.recipes.processes import DEVICE
from examples.recipes.steps import UNKNOWN
from mlcls import Backbone, localize, metrics


class Remembered(nn.Module):
    """Frozen layers that see each image once, and then read their answer from a folder."""

    def __init__(self, layers: nn.Module, folder: Path) -> None:
        super().__init__()
        self.layers, self.folder = layers.eval(), folder

    @torch.no_grad()
    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([self._answer(image) for image in images.split(1)]).to(images)

    def file(self, image: Tensor) -> Path:
        return self.folder / f"{hashlib.sha256(image.cpu().numpy().tobytes()).hexdigest()[:20]}.pt"

    def _answer(self, image: Tensor) -> Tensor:
        channels_last = image.to(memory_format=torch.channels_last)
        return kept(self.file(image), lambda: self.layers(channels_last).half().cpu().clone())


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


@torch.no_grad()
def mean_ap(model: nn.Module, examples: list[Example]) -> float:
    logits = torch.cat([model(example.image.to(DEVICE)).logits.cpu() for example in examples])
    targets = torch.stack([example.target for example in examples])
    return metrics.mean_average_precision(logits, targets, ignore_index=UNKNOWN)


def bootstrap(run: Run, baseline: Run | None = None) -> list[float]:
    """CorLoc in percent, or its gain over a baseline, and its 95% interval over the photos."""
    hits, pairs = run["counts"].T
    hits = 100 * (hits if baseline is None else hits - baseline["counts"][:, 0])
    drawn = torch.randint(len(hits), (2000, len(hits)), generator=torch.Generator().manual_seed(0))
    ends = (hits[drawn].sum(1) / pairs[drawn].sum(1)).quantile(torch.tensor([0.025, 0.975]))
    return [float(hits.sum() / pairs.sum()), *ends.tolist()]
