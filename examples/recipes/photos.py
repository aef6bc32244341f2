"""Photos on disk, as tensors for a backbone."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.datasets.folder import pil_loader
from torchvision.transforms import v2

import mlcls


@dataclass
class Split:
    """Image files, and a target for each."""

    paths: Sequence[str]
    targets: Tensor

    def __len__(self) -> int:
        return len(self.paths)

    def select(self, keep: Tensor) -> "Split":
        paths = [path for path, kept in zip(self.paths, keep, strict=True) if kept]
        return Split(paths, self.targets[keep])


def read_tagged(folder: Path) -> tuple[dict[str, Split], list[str]]:
    """Each split of a benchmark's folder, and the classes.

    It holds `photos/` and a table with the columns `image` and `split`: `tags.csv` with `tags`
    joined by |, or `attributes.csv` with a column of 0 and 1 for each class.
    """
    table = folder / "tags.csv"
    with open(table if table.exists() else folder / "attributes.csv", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    if table.exists():
        tags = [[tag for tag in row["tags"].split("|") if tag] for row in rows]
        names = sorted({tag for some in tags for tag in some})
    else:
        names = [name for name in rows[0] if name not in ("image", "split")]
        tags = [[name for name in names if row[name] == "1"] for row in rows]
    paths = [str(folder / "photos" / row["image"]) for row in rows]
    whole = Split(paths, mlcls.labels.multi_hot(tags, names))
    return {
        name: whole.select(torch.tensor([row["split"] == name for row in rows]))
        for name in ("train", "val", "test")
    }, names


class Photos(Dataset):
    """Whole images squeezed into a square, so that no label is cut off, or random crops of them."""

    def __init__(self, split: Split, backbone: mlcls.Backbone, *, augment: bool = False) -> None:
        size = backbone.input_size[1:]
        geometry = [v2.Resize(size)]
        if augment:
            geometry = [v2.RandomResizedCrop(size, scale=(0.5, 1)), v2.RandomHorizontalFlip()]
        to_floats = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.ToPureTensor()]
        self.split = split
        self.transform = v2.Compose(
            [*geometry, *to_floats, v2.Normalize(backbone.mean, backbone.std)]
        )

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(pil_loader(self.split.paths[index])), self.split.targets[index]
