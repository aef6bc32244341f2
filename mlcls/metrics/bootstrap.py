"""Is one model's gain in mAP larger than the luck of the test images?"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls.metrics._arrays import Array, to_tensor
from mlcls.metrics._curve import count_from
from mlcls.metrics.ranking import ap_by_class
from mlcls.metrics.rows import POSITIVE, UNKNOWN, Block, by_class, checked_pair, to_blocks

RESAMPLES_AT_ONCE = 64


class Comparison(NamedTuple):
    """A difference in mAP and the ends of its confidence interval, on mAP's scale of 0 to 1."""

    difference: float
    low: float
    high: float


def paired_bootstrap(
    scores: Array,
    baseline: Array,
    target: Array,
    *,
    ignore_index: int | None = None,
    num_resamples: int = 1000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Comparison:
    """`mAP(scores) − mAP(baseline)`, with a percentile confidence interval.

    Each resample draws N images with replacement, the same ones for both models. An interval that
    excludes 0 says that the choice of test images does not explain the difference; it says nothing
    about the luck of a training run. AP has its default form, `"step"`.

    Args:
        scores: (N, K) logits of the model in question.
        baseline: (N, K) logits of the model to beat, for the same images in the same order.
        target: (N, K) in [0, 1]. A soft target counts as positive from 0.5 up.
        ignore_index: The target value that marks an unknown label, which is left out.
        num_resamples: How many test sets to draw.
        confidence: The share of the resampled differences that the interval holds.
        seed: Fixes the draws. The global random state is neither used nor changed.

    Examples:
        >>> import torch
        >>> target = torch.rand(500, 4) < 0.3
        >>> noise = torch.randn(500, 4)
        >>> difference, low, high = paired_bootstrap(2 * target + noise, target + noise, target)
        >>> 0 < low < difference < high
        True
    """
    scores, target = checked_pair(scores, target)
    baseline = to_tensor("baseline", baseline)
    check_shape("baseline", baseline, *scores.shape, hint="score the same images with both models")
    check_sizes(num_resamples=num_resamples)
    if not 0 < confidence < 1:
        raise ValueError(f"expected confidence in (0, 1), such as 0.95, got {confidence}")
    models = [to_blocks(model, target, ignore_index) for model in (scores, baseline)]
    rankings = [_rank(blocks) for blocks in models]
    if not rankings[0]:
        raise ValueError("expected at least one positive target, got none, so there is no mAP")

    differences = [
        _weighted_map(rankings[0], copies) - _weighted_map(rankings[1], copies)
        for copies in _resample(len(target), num_resamples, seed)
    ]
    # A resample without any positive has no mAP, and is left out.
    low, high = np.nanquantile(torch.cat(differences), [(1 - confidence) / 2, (1 + confidence) / 2])
    first, second = (torch.from_numpy(ap_by_class(blocks, "step")).nanmean() for blocks in models)
    return Comparison(float(first - second), float(low), float(high))


class _Steps(NamedTuple):
    """Images by falling score, cut into one group for each step of a class's recall."""

    images: Tensor
    starts: Tensor

    def sizes(self, copies: Tensor) -> Tensor:
        """(steps, R) sizes of the groups, given (N, R) copies of each image."""
        # An embedding bag gathers and sums rows in one pass. Whole numbers stay exact in float32.
        return F.embedding_bag(self.images, copies, self.starts, mode="sum").double()


def _rank(blocks: Sequence[Block]) -> list[tuple[_Steps, _Steps]]:
    """Sort once. For each class with an AP, the steps of its positives and of all its labels."""
    rankings = []
    for scores, labels in by_class(blocks):
        positives, known = np.flatnonzero(labels == POSITIVE), np.flatnonzero(labels != UNKNOWN)
        if len(positives):
            levels = np.unique(scores[positives])[::-1]
            rankings.append((_steps(positives, scores, levels), _steps(known, scores, levels)))
    return rankings


def _steps(images: np.ndarray, scores: np.ndarray, levels: np.ndarray) -> _Steps:
    rising = images[scores[images].argsort()]
    ends = count_from(scores[rising], levels)
    falling, starts = rising[::-1][: ends[-1]], np.r_[0, ends[:-1]]
    return _Steps(*(torch.from_numpy(array.astype(np.int32)) for array in (falling, starts)))


def _resample(num_images: int, num_resamples: int, seed: int) -> Iterator[Tensor]:
    """(N, R) counts of how often each image is drawn, for a few resamples at a time."""
    generator = np.random.default_rng(seed)
    for done in range(0, num_resamples, RESAMPLES_AT_ONCE):
        copies = np.empty((num_images, min(RESAMPLES_AT_ONCE, num_resamples - done)), np.float32)
        for column in copies.T:
            drawn = generator.integers(num_images, size=num_images)
            column[:] = np.bincount(drawn, minlength=num_images)
        yield torch.from_numpy(copies)


def _weighted_map(rankings: Sequence[tuple[_Steps, _Steps]], copies: Tensor) -> Tensor:
    per_class = []
    for positives, known in rankings:
        new_hits = positives.sizes(copies)
        hits, predicted = new_hits.cumsum(0), known.sizes(copies).cumsum(0)
        precision = hits / predicted.clamp_(min=1)
        per_class.append((new_hits * precision).sum(0) / hits[-1])  # NaN if no positive is drawn
    return torch.stack(per_class).nanmean(0)
