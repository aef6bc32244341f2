"""Thresholds and calibration: `python -m benchmarks.judging --data DIR`.

DIR holds photos/ and tags.csv, like the coco4k that `benchmarks.subsets` builds.
"""

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mlcls
from benchmarks.measure import table_head, table_row
from examples.recipes.frozen import (
    EncodedSplit,
    cached_features,
    fit_head,
    frozen_settings,
    predict,
)
from examples.recipes.photos import read_tagged
from mlcls.metrics import (
    calibrate,
    mean_average_precision,
    multilabel_metrics,
    tune_thresholds,
)

LEARNING_RATES = [3e-4, 1e-3, 3e-3, 1e-2, 3e-2]
BINS = 15


def trained(data: EncodedSplit, criterion: nn.Module, lr: float, seed: int) -> nn.Module:
    def step(head: nn.Module, features: Tensor, target: Tensor, epoch: int) -> Tensor:
        return criterion(head(features).logits, target)

    torch.manual_seed(seed)
    head = mlcls.create_head("avg_pool", data.channels, data.targets.shape[1])
    return fit_head(head, data, lr, step, seed=seed)


def best_learning_rate(train: EncodedSplit, val: EncodedSplit, criterion: nn.Module) -> float:
    def validation_map(lr: float) -> float:
        return mean_average_precision(predict(trained(train, criterion, lr, 0), val), val.targets)

    return max(LEARNING_RATES, key=validation_map)


def calibration_error(probabilities: Tensor, target: Tensor) -> float:
    """The mean gap between probability and frequency, over bins of equal width."""
    bins = (BINS * probabilities).long().clamp(max=BINS - 1)
    return (bins.bincount(probabilities - target).abs().sum() / len(target)).item()


def judged(logits: Tensor, target: Tensor) -> list[float]:
    probabilities, report = logits.sigmoid(), multilabel_metrics(logits, target)
    by_class = list(map(calibration_error, probabilities.T, target.T))
    return [
        100 * calibration_error(probabilities.flatten(), target.flatten()),
        100 * sum(by_class) / len(by_class),
        F.binary_cross_entropy_with_logits(logits, target, reduction="sum").item() / len(target),
        100 * report["OF1"],
        100 * report["mAP"],
    ]


def calibration_rows(
    head: nn.Module, val: EncodedSplit, test: EncodedSplit
) -> Iterator[tuple[str, list[float]]]:
    logits = predict(head, test)
    yield "as trained", judged(logits, test.targets)
    for name, shrink in ("calibrated", True), ("`shrink=False`", False):
        calibration = calibrate(predict(head, val), val.targets, shrink=shrink)
        yield name, judged(calibration(logits), test.targets)


def decision_rows(
    logits: Tensor, target: Tensor, size: int, seed: int
) -> Iterator[tuple[str, list[float]]]:
    """Tune on `size` random photos, and judge on the others against the logits as trained."""
    torch.manual_seed(seed)
    val, new = torch.randperm(len(logits)).tensor_split([size])
    untuned = multilabel_metrics(logits[new], target[new], top_k=None)
    log_loss = F.binary_cross_entropy_with_logits(logits[new], target[new])
    cases = {
        "As trained": (logits, True),
        "Shifted by 2": (logits + 2, True),
        "Each class shifted": (logits + 2 * torch.randn(logits.shape[1]), True),
        "As trained, `shrink=False`": (logits, False),
    }
    for name, (scores, shrink) in cases.items():
        best, precise = (
            multilabel_metrics(scores[new], target[new], threshold=cuts, top_k=None)
            for goal in (None, 0.9)
            for cuts in [
                tune_thresholds(scores[val], target[val], min_precision=goal, shrink=shrink)
            ]
        )
        calibrated = (
            calibrate(scores[val], target[val])(scores[new]) if shrink else logits[new] * torch.nan
        )
        ratio = F.binary_cross_entropy_with_logits(calibrated, target[new]) / log_loss
        gains = [100 * (best[key] - untuned[key]) for key in ("OF1", "macro_F1")]
        yield name, [*gains, 100 * precise["OP"], 100 * precise["OR"], 100 * ratio.item()]


def print_decisions(logits: Tensor, target: Tensor, draws: int) -> None:
    untuned = multilabel_metrics(logits, target)
    print(
        f"{len(logits):,} photos.",
        *(f"{key} {100 * untuned[key]:.1f}" for key in ("mAP", "OF1", "macro_F1")),
    )
    print(table_head("Photos", "Logits", "OF1", "Macro F1", "Precision", "Recall", "Log loss (%)"))
    # The last size leaves enough new photos in a small data set too.
    for size in 100, min(500, len(logits) - 200):
        runs = [dict(decision_rows(logits, target, size, seed)) for seed in range(draws)]
        print_means(runs, 1, str(size))


def print_means(runs: list[dict[str, list[float]]], digits: int, *first: str) -> None:
    for name in runs[0]:
        means = torch.tensor([run[name] for run in runs], dtype=torch.float64).mean(0)
        print(
            table_row([*first, name, *(f"{mean:.{digits}f}".replace("nan", "") for mean in means)]),
            flush=True,
        )


def print_calibration(
    train: EncodedSplit, val: EncodedSplit, test: EncodedSplit, seeds: int
) -> None:
    print(table_head("Loss", "Logits", "ECE", "ECE by class", "Log loss", "OF1", "mAP"))
    for criterion in mlcls.losses.AsymmetricLoss(), mlcls.losses.BCELoss():
        lr = best_learning_rate(train, val, criterion)
        heads = (trained(train, criterion, lr, seed) for seed in range(seeds))
        runs = [dict(calibration_rows(head, val, test)) for head in heads]
        print_means(runs, 2, f"`{type(criterion).__name__}` at {lr}")


def pooled(data: EncodedSplit) -> EncodedSplit:
    """`avg_pool` starts with this mean, so taking it once changes nothing but the time."""
    means = [chunk.float().mean((2, 3), keepdim=True) for chunk in data.stages[-1].split(64)]
    return EncodedSplit([torch.cat(means)], data.targets.float())


def main() -> None:
    tables = ["decisions", "calibration"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--backbone", default="transformers:facebook/dinov2-small")
    parser.add_argument("--cache", type=Path, default=Path("runs/features"))
    parser.add_argument("--only", nargs="+", choices=tables, default=tables)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--draws", type=int, default=30, help="of the validation photos")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "no positives|no threshold reaches")

    splits, names = read_tagged(args.data)
    settings = frozen_settings(args.backbone, args.cache)
    parts = [
        cached_features(splits[name], settings, num_stages=3).last()
        for name in ("train", "val", "test")
    ]
    if "decisions" in args.only:
        train, *unseen = parts
        torch.manual_seed(0)
        head = fit_head(mlcls.create_head("lse_pool", train.channels, len(names)), train, 3e-3)
        logits = torch.cat([predict(head, part) for part in unseen])
        print_decisions(logits, torch.cat([part.targets for part in unseen]).float(), args.draws)
    if "calibration" in args.only:
        print_calibration(*map(pooled, parts), args.seeds)


if __name__ == "__main__":
    main()
