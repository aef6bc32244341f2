"""CADM with and without its label correlation loss, on frozen features."""

import argparse
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch

import mlcls
from benchmarks.accuracy.search import Run, search
from benchmarks.accuracy.tables import map_table
from examples.recipes.frozen import Features, cached_features, fit_head, frozen_settings, predict
from examples.recipes.learning_rates import MULTI_LABEL, RESNET
from examples.recipes.photos import read_tagged
from examples.recipes.steps import PlainStep

BCE = mlcls.losses.BCELoss()
STEPS = {
    "BCE alone": PlainStep(BCE),
    "balanced": PlainStep(BCE, correlation_weight=0.5),
    "summed": PlainStep(BCE, correlation_weight=0.5, balanced=False),
}
LEARNING_RATE = MULTI_LABEL["cadm"][RESNET]


def tables(options: argparse.Namespace) -> Iterator[str]:
    args = frozen_settings(RESNET, options.cache, *options.common)
    for data in ("ucmerced", "pa100k", options.coco):
        splits, _ = read_tagged(options.data / data)
        features = [cached_features(split, args) for split in splits.values()]
        yield frozen_table(features, options.out / "cadm" / data, options.seeds)


def frozen_table(splits: Sequence[Features], folder: Path, seeds: int) -> str:
    train, val, test = splits

    def run(step: PlainStep, lr: float, seed: int) -> Run:
        torch.manual_seed(seed)
        head = mlcls.create_head("cadm", train.channels, train.targets.shape[1])
        fit_head(head, train, lr, lambda *batch: step(*batch[:3]), seed=seed)
        score = mlcls.metrics.mean_average_precision(predict(head, val), val.targets)
        return {"validation": score, "logits": predict(head, test)}

    results = [
        search(name, partial(run, step), folder, LEARNING_RATE, seeds=seeds, climb=False)
        for name, step in STEPS.items()
    ]
    return map_table(f"CADM on frozen features of {folder.name}", results, results[0], test.targets)
