"""The features of a frozen backbone, computed once and kept on disk."""

import argparse
import hashlib
import os
from pathlib import Path

import torch
import torch.nn.functional as F
from photos import Photos, Split
from torch import Tensor
from torch.utils.data import Dataset
from training import DEVICE, RANK, autocast, batches

import mlcls


class Features(Dataset):
    """Cached maps in place of images: one tensor, or a list for several stages."""

    def __init__(self, stages: list[Tensor], targets: Tensor) -> None:
        self.stages, self.targets = stages, targets

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor | list[Tensor], Tensor]:
        stages = [stage[index].float() for stage in self.stages]
        return stages if len(stages) > 1 else stages[0], self.targets[index]


def cached_features(backbone: mlcls.Backbone, split: Split, args: argparse.Namespace) -> Features:
    files = [(os.path.abspath(path), os.path.getmtime(path)) for path in split.paths]
    weights = args.pretrained or f"seed {args.seed}"
    identity = args.backbone, weights, backbone.channels, args.size, args.precision, files
    file = Path(args.cache) / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:16]}.pt"
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        unfinished = file.with_suffix(f".{RANK}.tmp")
        torch.save(_extract(backbone, split, args), unfinished)
        unfinished.replace(file)
    return Features(torch.load(file, mmap=True), split.targets)


@torch.no_grad()
def _extract(backbone: mlcls.Backbone, split: Split, args: argparse.Namespace) -> list[Tensor]:
    backbone.to(DEVICE).eval()
    chunks = []
    for images, _ in batches(Photos(split, backbone), args, "caching features"):
        with autocast(args):
            stages = backbone(images.contiguous(memory_format=torch.channels_last))
        stages = stages if isinstance(stages, list) else [stages]
        # MLADG starts by pooling every stage to the last grid, so nothing is lost.
        pooled = (F.adaptive_avg_pool2d(stage, stages[-1].shape[2:]) for stage in stages)
        chunks.append([stage.half().contiguous().cpu() for stage in pooled])
    return [torch.cat(stage) for stage in zip(*chunks, strict=True)]
