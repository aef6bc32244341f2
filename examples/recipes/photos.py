"""Photos on disk, as tensors for a backbone."""

import argparse
import csv
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import Dataset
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


def hold_out(train: Split, share: float | None) -> tuple[Split, Split]:
    """The photos to train on, and those that choose the best epoch, of which there may be none."""
    if share is None:  # Fewer than 20 photos would choose by chance.
        share = 0.1 if len(train) >= 200 else 0
    held = torch.zeros(len(train), dtype=torch.bool)
    if share:
        tags = train.targets if train.targets.ndim == 2 else F.one_hot(train.targets)
        held[mlcls.labels.stratified_split(tags.clamp(min=0), [1 - share, share])[1]] = True
    return train.select(~held), train.select(held)


class Photos(Dataset):
    """Images as the model's `predict` prepares them, or as the options in `training` vary them."""

    def __init__(
        self, split: Split, backbone: mlcls.Backbone, *, training: argparse.Namespace | None = None
    ) -> None:
        self.split = split
        if training is None:
            self.transform = backbone.preprocessing.transform()
        else:
            self.transform = training_transform(backbone, training)

    def __len__(self) -> int:
        return len(self.split)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.transform(self.split.paths[index]), self.split.targets[index]


def training_transform(backbone: mlcls.Backbone, args: argparse.Namespace) -> v2.Compose:
    """From a path to a tensor of `--size`. Every random number in it comes from torch."""
    height, width = (args.size, args.size) if isinstance(args.size, int) else args.size
    ratios = (width / height * 3 / 4, width / height * 4 / 3)
    views = [
        v2.RandomResizedCrop((height, width), (args.min_area, 1), ratios),
        v2.RandomHorizontalFlip(),
    ]
    if args.jitter:
        views.append(v2.ColorJitter(brightness=args.jitter, contrast=args.jitter))
    if args.rand_augment is not None:
        bilinear = v2.InterpolationMode.BILINEAR
        views.append(v2.RandAugment(magnitude=args.rand_augment, interpolation=bilinear, fill=128))
    input_size = (backbone.input_size[0], height, width)
    steps = [replace(backbone.preprocessing, input_size=input_size).transform(v2.Compose(views))]
    if args.cutout:  # After the normalisation, its zeros are the mean colour.
        steps.append(v2.RandomErasing(1, (args.cutout**2,) * 2, (height / width,) * 2))
    return v2.Compose(steps)
