"""How often the metrics' intervals and guarantees hold: `python -m benchmarks.coverage`.

Negatives score N(0, 1) and positives N(gap, 1), so that every true value is known.
"""

import argparse
import warnings
from itertools import product

import numpy as np
import torch
from scipy.stats import norm

from benchmarks.measure import table_head, table_row
from mlcls.metrics import multilabel_metrics, paired_bootstrap, tune_thresholds

QUANTILES = norm.ppf((np.arange(2000) + 0.5) / 2000)


def true_precision(cut: np.ndarray | float, gap: np.ndarray | float, share: float) -> np.ndarray:
    hits = share * norm.sf(cut - gap)
    return hits / (hits + (1 - share) * norm.sf(cut))


def true_ap(gap: np.ndarray | float, share: float) -> np.ndarray:
    gap = np.asarray(gap)[..., None]
    return true_precision(gap + QUANTILES, gap, share).mean(-1)


def report_intervals(trials: int = 2000, num_images: int = 1000) -> None:
    """Each class is one trial."""
    print(table_head("Positives", "True AP", "AP", "AUROC", "precision", "recall", "F1"))
    for positives, gap in product((3, 10, 30, 300), (1.0, 2.5, 4.0)):
        share, cut = positives / num_images, 0.75 * gap
        target = torch.rand(num_images, trials) < share
        report = multilabel_metrics(
            torch.randn(target.shape) + gap * target - cut, target, top_k=None
        )
        precision, recall = true_precision(cut, gap, share), norm.sf(cut - gap)
        f1 = 2 * precision * recall / (precision + recall)
        truths = true_ap(gap, share), norm.cdf(gap / 2**0.5), precision, recall, f1
        held = [
            ((low <= truth) & (truth <= high))[~np.isnan(low)].mean()
            for truth, ends in zip(truths, report.intervals.values(), strict=True)
            for low, high in [ends.numpy().T]
        ]
        print(table_row([positives, *(f"{100 * value:.1f}" for value in (truths[0], *held))]))


def guarantee(trials: int = 1000, share: float = 0.3) -> None:
    """Each class is one trial of a precision of 0.9 at a confidence of 0.95."""
    print(
        table_head("Positives", "True AP", "Has a threshold", "Holds", "Holds without `confidence`")
    )
    for positives, gap in product((60, 600), (1.5, 2.5)):
        target = torch.rand(round(positives / share), trials) < share
        logits = torch.randn(target.shape) + gap * target
        proven, plain = (
            tune_thresholds(logits, target, min_precision=0.9, **options).numpy()
            for options in ({"confidence": 0.95}, {"shrink": False})
        )
        # A threshold of inf predicts nothing and has a precision of NaN, which is no failure.
        held = [1 - (true_precision(cuts, gap, share) < 0.9).mean() for cuts in (proven, plain)]
        cells = true_ap(gap, share), np.isfinite(proven).mean(), *held
        print(table_row([positives, *(f"{100 * value:.1f}" for value in cells)]))


def bootstrap(trials: int, num_images: int = 400, share: float = 0.25, gap: float = 1.5) -> None:
    """Runs share most of their errors, as real ones do, and differ in their gap by `luck`."""
    print(table_head("Seeds", "Deviation of a run's mAP", "Holds", "Width", "Holds with one seed"))
    for seeds, luck in (3, 0.0), (3, 0.05), (3, 0.2), (2, 0.05), (5, 0.05):
        ours, theirs = (true_ap(mean + luck * QUANTILES[5::10], share) for mean in (gap + 0.1, gap))
        truth, found = ours.mean() - theirs.mean(), []
        for trial in range(trials):
            target = torch.rand(num_images, 3) < share
            parts = (), (2, 1), (2, seeds)  # errors of all runs, of a method, and of one run
            common, method, own = (torch.randn(*part, *target.shape) for part in parts)
            gaps = torch.tensor([[gap + 0.1], [gap]]) + luck * torch.randn(2, seeds)
            runs = 0.9**0.5 * common + 0.05**0.5 * (method + own) + gaps[..., None, None] * target
            _, low, high = paired_bootstrap(*runs, target, num_resamples=192, seed=trial)
            one = paired_bootstrap(*runs[:, 0], target, num_resamples=192, seed=trial)
            found.append([low <= truth <= high, high - low, one.low <= truth <= one.high])
        cells = theirs.std(), *np.mean(found, axis=0)
        print(table_row([seeds, *(f"{100 * value:.1f}" for value in cells)]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300, help="of the bootstrap")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "no threshold reaches|invalid value")
    torch.manual_seed(0)
    report_intervals()
    print()
    guarantee()
    print()
    bootstrap(args.trials)


if __name__ == "__main__":
    main()
