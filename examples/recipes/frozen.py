"""The features of a frozen backbone, kept on disk, and a lean loop that trains a head on them."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, StackDataset

import mlcls

from .batches import Inputs
from .options import new_parser
from .photos import Split
from .processes import DEVICE, RANK
from .steps import UNKNOWN
from .training import autocast, one_cycle

# From a head, a batch of features, its targets and the epoch, counted from 0, to the loss.
HeadStep = Callable[[nn.Module, Inputs, Tensor, int], Tensor]


@dataclass
class EncodedSplit(Dataset):
    """A split with features in place of images. Indexing gives one tensor, or a list of stages."""

    stages: list[Tensor]
    targets: Tensor

    @property
    def channels(self) -> int | list[int]:
        widths = [stage.shape[1] for stage in self.stages]
        return widths if len(widths) > 1 else widths[0]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, rows: int | Tensor) -> tuple[Inputs, Tensor]:
        stages = [stage[rows].float() for stage in self.stages]
        return stages if len(stages) > 1 else stages[0], self.targets[rows]

    def last(self, num_stages: int = 1) -> "EncodedSplit":
        return replace(self, stages=self.stages[-num_stages:])

    def select(self, rows: Tensor) -> "EncodedSplit":
        return EncodedSplit([stage[rows] for stage in self.stages], self.targets[rows])

    def batches(self, rows: Tensor, batch_size: int) -> Iterator[tuple[Inputs, Tensor]]:
        """These rows in this order, on the device."""
        for batch in rows.split(batch_size):
            stages = [stage.index_select(0, batch).to(DEVICE).float() for stage in self.stages]
            yield stages if len(stages) > 1 else stages[0], self.targets[batch].to(DEVICE)


def frozen_settings(backbone: str, cache: str | Path, *words: str) -> argparse.Namespace:
    """The settings for `cached_features`, with `words` as on the trainer's command line."""
    args = new_parser(None).parse_args(["--backbone", backbone, *words])
    args.cache = cache
    return args


def encoded(split: Split, backbone: mlcls.Backbone, args: argparse.Namespace) -> StackDataset:
    """The split's features and targets. The features stay on disk, in `args.cache`."""
    # Without a head the features come on the CPU, where a DataLoader's workers can read them.
    model = mlcls.Classifier(backbone.to(DEVICE), nn.Identity())
    with autocast(args):
        features = model.encode(
            split.paths, cache=args.cache, batch_size=args.batch_size, progress=RANK == 0
        )
    return StackDataset(features, split.targets)


def cached_features(
    split: Split,
    args: argparse.Namespace,
    *,
    num_stages: int = 1,
    embedding: bool = False,
    backbone: mlcls.Backbone | None = None,
) -> EncodedSplit:
    """The same in memory, for many short runs. `backbone` saves building it."""
    backbone = backbone or mlcls.Backbone(
        args.backbone,
        pretrained=args.pretrained,
        img_size=args.size,
        num_stages=num_stages,
        embedding=embedding,
    )
    chunks = []
    for stages, _ in DataLoader(encoded(split, backbone, args), args.batch_size):
        *earlier, last = stages if isinstance(stages, list) else [stages]
        if num_stages > 1:  # MLADG starts by pooling every stage to the last grid.
            earlier = [F.adaptive_avg_pool2d(stage, last.shape[2:]) for stage in earlier]
        chunks.append([stage.half() for stage in (*earlier, last)])
    return EncodedSplit([torch.cat(stage) for stage in zip(*chunks, strict=True)], split.targets)


def logits_of(head: nn.Module, features: Inputs) -> Tensor:
    """The logits alone, which spares the head its maps."""
    return mlcls.Classifier(nn.Identity(), head).logits_only()(features)


def bce_step(head: nn.Module, features: Inputs, target: Tensor, epoch: int) -> Tensor:
    return mlcls.losses.BCELoss(ignore_index=UNKNOWN)(logits_of(head, features), target)


def fit_head(
    head: nn.Module,
    data: EncodedSplit,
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
def predict(head: nn.Module, data: EncodedSplit, field: str = "logits") -> Tensor:
    """One field of the head's output for every photo, on the CPU."""
    everything = data.batches(torch.arange(len(data)), 32)
    return torch.cat([getattr(head(features), field).cpu() for features, _ in everything])
