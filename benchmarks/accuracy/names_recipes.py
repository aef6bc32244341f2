"""What else a tagger's scores can do: stand in for labels, teach a small model, choose photos."""

import argparse
from collections.abc import Iterator
from statistics import fmean

import torch
from torch import nn

import mlcls
from benchmarks.accuracy.names import Photos, table
from examples.recipes.learning_rates import DINOV2, MULTI_LABEL
from examples.recipes.steps import UNKNOWN


def tables(options: argparse.Namespace) -> Iterator[str]:
    coco = Photos(options, options.coco)
    yield one_positive(coco)
    yield teacher(coco)
    yield doubt(coco, [100, 400])


def one_positive(data: Photos) -> str:
    rows, generator = data.train, torch.Generator().manual_seed(0)
    targets, logits = data.targets[rows], data.logits(data.untrained, rows)
    draws = targets * torch.rand(targets.shape, generator=generator)
    kept = targets * (draws == draws.amax(dim=1, keepdim=True))
    variants = {
        "All labels": None,
        "The others absent": kept,
        "The others unknown where likely": kept.masked_fill((kept == 0) & (logits > -1), UNKNOWN),
        "The others as the tagger has them": torch.maximum(kept, logits.sigmoid()),
    }
    scores = [
        [title, data.trained("text_match" if given is None else title, rows, given)]
        for title, given in variants.items()
    ]
    return table(f"One positive on each of {len(rows)} photos", ["Targets", "mAP"], scores)


def teacher(data: Photos) -> str:
    def student() -> nn.Module:
        return mlcls.create_head("lse_pool", 384, len(data.names))

    rows, options = data.train, {"lr": MULTI_LABEL["lse_pool"][DINOV2], "backbone": DINOV2}
    variants = {"The tagger's scores": data.logits(data.untrained, rows).sigmoid(), "Labels": None}
    scores = [
        [title, data.trained(f"student {title}", rows, targets, start=student, **options)]
        for title, targets in variants.items()
    ]
    return table(f"DINOv2-small, taught on {len(rows)} photos", ["Targets", "mAP"], scores)


def doubt(data: Photos, sizes: list[int]) -> str:
    """Each seed chooses among its own four fifths of the training photos."""
    probabilities = data.logits(data.untrained, data.train).sigmoid()
    doubts = (probabilities * (1 - probabilities)).sum(dim=1)
    pools = [
        torch.randperm(len(doubts), generator=torch.Generator().manual_seed(seed))
        for seed in range(3)
    ]
    pools = [pool[: len(pool) * 4 // 5] for pool in pools]
    orders = {"random": pools, "doubt": [p[doubts[p].argsort(descending=True)] for p in pools]}

    def cell(kind: str, size: int) -> str:
        scores = [
            data.trained(f"{kind} {seed} of {len(order)}", data.train[order[:size]])
            for seed, order in enumerate(orders[kind])
        ]
        return f"{fmean(scores):.1f} ({min(scores):.1f} to {max(scores):.1f})"

    rows = [[size, *(cell(kind, size) for kind in orders)] for size in sizes]
    return table(
        f"Choosing among {len(pools[0])} photos", ["Labelled", "At random", "By doubt"], rows
    )
