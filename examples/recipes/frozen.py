"""The features of a frozen backbone, kept on disk, and a lean loop that trains a head on them."""

import argparse
import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import Dataset

import mlcls

from .photos import Photos, Split
from .steps import UNKNOWN
from .training import DEVICE, RANK, autocast, batches, new_parser, one_cycle

# From a head, a batch of features, its targets and the epoch, counted from 0, to the loss.
HeadStep = Callable[[nn.Module, Any, Tensor, int], Tensor]


@dataclass
class Features(Dataset):
    """Cached features in place of photos. Indexing gives one tensor, or a list of stages."""

    stages: list[Tensor]
    targets: Tensor

    @property
    def channels(self) -> int | list[int]:
        widths = [stage.shape[1] for stage in self.stages]
        return widths if len(widths) > 1 else widths[0]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: int | Tensor) -> tuple[Tensor | list[Tensor], Tensor]:
        stages = [stage[rows].float() for stage in self.stages]
        return stages if len(stages) > 1 else stages[0], self.targets[rows]

    def last(self, num_stages: int = 1) -> "Features":
        return replace(self, stages=self.stages[-num_stages:])

    def select(self, rows: Tensor) -> "Features":
        return Features([stage[rows] for stage in self.stages], self.targets[rows])

    def batches(self, rows: Tensor, batch_size: int) -> Iterator[tuple[Any, Tensor]]:
        """These rows in this order, on the device."""
        for batch in rows.split(batch_size):
            stages = [stage.index_select(0, batch).to(DEVICE).float() for stage in self.stages]
            yield stages if len(stages) > 1 else stages[0], self.targets[batch].to(DEVICE)


def frozen_settings(backbone: str, cache: str | Path, *words: str) -> argparse.Namespace:
    """The settings for `cached_features`, with `words` as on the trainer's command line."""
    args = new_parser(None).parse_args(["--backbone", backbone, *words])
    args.cache = cache
    return args


def cached_features(
    split: Split,
    args: argparse.Namespace,
    *,
    num_stages: int = 1,
    embedding: bool = False,
    backbone: mlcls.Backbone | None = None,
) -> Features:
    """The split's features, computed unless `args.cache` has them. `backbone` saves building it."""
    file = cache_file(split, args, "embedding" if embedding else num_stages)
    if not file.exists():
        backbone = backbone or mlcls.Backbone(
            args.backbone,
            pretrained=args.pretrained,
            img_size=args.size,
            num_stages=num_stages,
            embedding=embedding,
        )
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{RANK}.tmp")
        torch.save(_extract(backbone, split, args), unfinished)
        unfinished.replace(file)
    return Features(torch.load(file, mmap=True)["stages"], split.targets)


def cache_file(split: Split, args: argparse.Namespace, reads: int | str) -> Path:
    """A name that changes with whatever changes the features."""
    photos = [(os.path.realpath(path), os.path.getmtime(path)) for path in split.paths]
    weights = args.pretrained or f"seed {args.seed}"
    identity = args.backbone, weights, reads, args.size, args.precision, photos
    return Path(args.cache) / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.pt"


@torch.no_grad()
def _extract(backbone: mlcls.Backbone, split: Split, args: argparse.Namespace) -> dict[str, Any]:
    backbone.to(DEVICE).eval()
    chunks = []
    for images, _ in batches(Photos(split, backbone), args, "caching features"):
        with autocast(args):
            stages = backbone(images.contiguous(memory_format=torch.channels_last))
        *earlier, last = stages if isinstance(stages, list) else [stages]
        # MLADG starts by pooling every stage to the last grid, so nothing is lost.
        pooled = [F.adaptive_avg_pool2d(stage, last.shape[2:]) for stage in earlier]
        chunks.append([stage.half().contiguous().cpu() for stage in (*pooled, last)])
    return {"stages": [torch.cat(stage) for stage in zip(*chunks, strict=True)]}


def logits_of(head: nn.Module, features: Any) -> Tensor:
    """The logits alone, which spares the head its maps."""
    return mlcls.Classifier(nn.Identity(), head).logits_only()(features)


def bce_step(head: nn.Module, features: Any, target: Tensor, epoch: int) -> Tensor:
    return mlcls.losses.BCELoss(ignore_index=UNKNOWN)(logits_of(head, features), target)


def fit_head(
    head: nn.Module,
    data: Features,
    lr: float,
    step: HeadStep = bce_step,
    *,
    epochs: int = 8,
    batch_size: int = 32,
    weights: Tensor | None = None,
    seed: int = 0,
) -> nn.Module:
    """Train with AdamW and one cycle, and give the head back in eval mode.

    With `weights`, one per photo, an epoch draws its photos by them, with replacement.
    """
    if len(data) < batch_size:
        raise ValueError(f"expected a batch of {batch_size} photos or more, got {len(data)}")
    optimizer = torch.optim.AdamW(
        mlcls.Classifier(nn.Identity(), head.to(DEVICE).train()).param_groups(lr), fused=True
    )
    count = len(data) // batch_size * batch_size
    schedule = one_cycle(optimizer, epochs * count // batch_size)
    order = torch.Generator().manual_seed(seed)
    for epoch in range(epochs):
        if weights is None:
            rows = torch.randperm(len(data), generator=order)[:count]
        else:
            rows = torch.multinomial(weights, count, replacement=True, generator=order)
        for features, target in data.batches(rows, batch_size):
            optimizer.zero_grad()
            step(head, features, target, epoch).backward()
            optimizer.step()
            schedule.step()
    return head.eval()


@torch.no_grad()
def predict(head: nn.Module, data: Features, field: str = "logits") -> Tensor:
    """One field of the head's output for every photo, on the CPU."""
    everything = data.batches(torch.arange(len(data)), 32)
    return torch.cat([getattr(head(features), field).cpu() for features, _ in everything])
