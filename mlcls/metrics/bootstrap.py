"""Is one method's gain larger than the luck of the test images, and of training?"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_choice, check_shape, check_sizes
from mlcls.metrics._counts import Counts, masks
from mlcls.metrics._rows import POSITIVE, UNKNOWN, Array, Block, by_class, to_blocks, to_tensor
from mlcls.metrics.cuts import above, per_class_thresholds
from mlcls.metrics.ranking import count_from, top_k_hits

RESAMPLES_AT_ONCE = 64
DRAWS_OF_LUCK = 50_000

Metric = Literal["mAP", "mA", "OF1", "top1"]
# From (N, R) copies of each image to the (R,) values of a metric.
Weighted = Callable[[Tensor], np.ndarray]


class Comparison(NamedTuple):
    """A difference and the ends of its confidence interval, on the metric's scale of 0 to 1."""

    difference: float
    low: float
    high: float


def paired_bootstrap(
    scores: Array | Sequence[Array],
    baseline: Array | Sequence[Array],
    target: Array,
    *,
    metric: Metric = "mAP",
    ignore_index: int | None = None,
    from_logits: bool | None = None,
    num_resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Comparison:
    """`metric(scores) − metric(baseline)`, with a percentile confidence interval.

    Each resample draws N images with replacement, the same ones for both sides. A side that has the
    scores of several training runs is judged by their mean metric, and the interval then covers the
    luck of its training too. With one run, it covers only the choice of the test images.

    Args:
        scores: (N, K) logits of the method in question; or a list of them or (S, N, K), one for
            each training seed.
        baseline: The same for the method to beat, on the same images in the same order. The number
            of runs may differ.
        target: (N, K) in [0, 1] or, for `"top1"`, (N,) class indices.
        metric: `"mAP"` in its default form, `"top1"` for top-1 accuracy, or `"mA"` or `"OF1"` at
            a probability of one half. For tuned thresholds, pass `logits - thresholds`.
        from_logits: For `"mA"` and `"OF1"`, as in `multilabel_metrics`.
        num_resamples: How many test sets to draw.
        confidence: The share of the resampled differences that the interval holds.
        seed: Fixes the draws. The global random state is neither used nor changed.

    Examples:
        >>> import torch
        >>> target = torch.rand(500, 4) < 0.3
        >>> ours, theirs = torch.randn(2, 3, 500, 4)  # three seeds each
        >>> difference, low, high = paired_bootstrap(ours + 3 * target, theirs + target, target)
        >>> 0 < low < difference < high
        True
    """
    check_choice("metric", metric, get_args(Metric))
    check_sizes(num_resamples=num_resamples)
    if not 0 < confidence < 1:
        raise ValueError(f"expected confidence in (0, 1), such as 0.95, got {confidence}")
    target = to_tensor("target", target)
    shape = ("N",) if metric == "top1" else ("N", "K")
    hint = 'pass the targets last, and once for all runs; metric="top1" takes class indices'
    check_shape("target", target, *shape, hint=hint)

    def weighted(run: Tensor) -> Weighted:
        if metric == "top1":
            return _weighted_mean(top_k_hits(run, target, 1, ignore_index))
        blocks = to_blocks(run, target, ignore_index, from_logits=metric == "mAP" or from_logits)
        if not any((block.labels == POSITIVE).any() for block in blocks):
            raise ValueError(f"expected at least one positive target for {metric}, got none")
        if metric == "mAP":
            return _weighted_map(blocks)
        return _weighted_counts(blocks, metric, from_logits)

    ours, theirs = _runs("scores", scores, target), _runs("baseline", baseline, target)
    runs, generator = [weighted(run) for run in ours + theirs], np.random.default_rng(seed)
    lots = _resample(len(target), num_resamples, generator)
    values = np.concatenate([[run(copies) for run in runs] for copies in lots], axis=1)
    # A resample without any positive has no mAP, and one of ignored images no accuracy.
    sides = np.split(values[:, ~np.isnan(values[0])], [len(ours)])
    differences = sides[0].mean(0) - sides[1].mean(0)
    resampled = differences[1:]
    if len(runs) > 2:
        luck = _luck_of_training([side for side in sides if len(side) > 1], generator)
        resampled = np.resize(resampled, DRAWS_OF_LUCK) + luck
    low, high = np.quantile(resampled, [(1 - confidence) / 2, (1 + confidence) / 2])
    return Comparison(float(differences[0]), float(low), float(high))


def _runs(name: str, scores: Array | Sequence[Array], target: Tensor) -> list[Tensor]:
    several = isinstance(scores, Sequence) or getattr(scores, "ndim", None) == 3
    runs = [to_tensor(name, run) for run in (scores if several else [scores])]
    if not runs:
        raise ValueError(f"expected {name} of at least one run, got none")
    for run in runs:
        shape = (*target.shape, "K")[:2]
        check_shape(name, run, *shape, hint="score the same images in every run")
    return runs


def _luck_of_training(sides: Sequence[np.ndarray], generator: np.random.Generator) -> np.ndarray:
    """Draws of what other seeds would add to the difference, given (S, 1 + R) values of each side.

    A few runs say little about their variance, so that is drawn too, as in Welch's t-test. Part of
    it is that runs err on different images, which resampling the images has covered already.
    """
    variances = np.array([side[:, 0].var(ddof=1) / len(side) for side in sides])
    if not variances.any():
        return np.zeros(DRAWS_OF_LUCK)
    freedom = variances.sum() ** 2 / (variances**2 / [len(side) - 1 for side in sides]).sum()
    covered = sum((side - side.mean(0)).var(1).mean() / (len(side) - 1) for side in sides)
    variance = variances.sum() * freedom / generator.chisquare(freedom, DRAWS_OF_LUCK)
    return generator.normal(0, np.sqrt((variance - covered).clip(min=0)))


def _resample(size: int, num_resamples: int, generator: np.random.Generator) -> Iterator[Tensor]:
    """(N, R) counts of how often each image is drawn: first the test set, then a few resamples."""
    yield torch.from_numpy(np.ones((size, 1), np.float32))
    for done in range(0, num_resamples, RESAMPLES_AT_ONCE):
        copies = np.empty((size, min(RESAMPLES_AT_ONCE, num_resamples - done)), np.float32)
        for column in copies.T:
            column[:] = np.bincount(generator.integers(size, size=size), minlength=size)
        yield torch.from_numpy(copies)


def _weighted_mean(values: np.ndarray) -> Weighted:
    known = torch.from_numpy(~np.isnan(values)).double()
    earned = torch.from_numpy(np.nan_to_num(values))
    return lambda copies: (earned @ copies.double() / (known @ copies.double())).numpy()


def _weighted_counts(blocks: Sequence[Block], metric: Metric, from_logits: bool | None) -> Weighted:
    scores, labels = map(np.concatenate, zip(*blocks, strict=True))
    thresholds = per_class_thresholds(None, scores.shape[1], from_logits)
    kinds = masks(above(*map(torch.from_numpy, (scores, thresholds))).numpy(), labels)
    if metric == "OF1":
        kinds = tuple(kind.sum(1, keepdims=True) for kind in kinds)

    def value(copies: Tensor) -> np.ndarray:
        counts = Counts(*((copies.numpy().T @ kind).astype(float) for kind in kinds))
        if metric == "OF1":
            return counts.f1[:, 0]
        return counts.balanced_accuracy.sum(1) / (counts.known > 0).sum(1).clip(min=1)

    return value


class _Steps(NamedTuple):
    """Images by falling score, cut into one group for each step of a class's recall."""

    images: Tensor
    starts: Tensor

    def sizes(self, copies: Tensor) -> Tensor:
        """(steps, R) sizes of the groups, given (N, R) copies of each image."""
        # An embedding bag gathers and sums rows in one pass. Whole numbers stay exact in float32.
        return F.embedding_bag(self.images, copies, self.starts, mode="sum").double()


def _weighted_map(blocks: Sequence[Block]) -> Weighted:
    """Sort once, so that a resample only changes the weights."""
    rankings = []
    for scores, labels in by_class(blocks):
        positives, known = np.flatnonzero(labels == POSITIVE), np.flatnonzero(labels != UNKNOWN)
        if len(positives):
            levels = np.unique(scores[positives])[::-1]
            rankings.append((_steps(positives, scores, levels), _steps(known, scores, levels)))

    def mean_ap(copies: Tensor) -> np.ndarray:
        per_class = []
        for positives, known in rankings:
            new_hits = positives.sizes(copies)
            hits, predicted = new_hits.cumsum(0), known.sizes(copies).cumsum(0)
            precision = hits / predicted.clamp_(min=1)
            per_class.append((new_hits * precision).sum(0) / hits[-1])  # NaN without a positive
        return torch.stack(per_class).nanmean(0).numpy()

    return mean_ap


def _steps(images: np.ndarray, scores: np.ndarray, levels: np.ndarray) -> _Steps:
    rising = images[scores[images].argsort()]
    ends = count_from(scores[rising], levels)
    falling, starts = rising[::-1][: ends[-1]], np.r_[0, ends[:-1]]
    return _Steps(*(torch.from_numpy(array.astype(np.int32)) for array in (falling, starts)))
