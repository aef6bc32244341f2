"""The points of one class's precision-recall curve, without sorting most of its scores."""

from typing import NamedTuple

import numpy as np

from mlcls.metrics._rows import POSITIVE, UNKNOWN, Block

BUCKETS_PER_LEVEL = 32


class Curve(NamedTuple):
    """One point for each positive, by rising score, since only a positive changes the recall."""

    levels: np.ndarray  # the positive's score
    hits: np.ndarray  # how many positives reach that score
    predicted: np.ndarray  # how many known labels reach it


def curve(column: Block) -> Curve:
    scores, labels = column
    levels = np.sort(scores.compress(labels == POSITIVE))
    if len(levels) == 0:
        return Curve(levels, levels, levels)
    rivals = scores.compress((scores >= levels[0]) & (labels != UNKNOWN))
    return Curve(levels, count_from(levels, levels), _count_unsorted(rivals, levels))


def count_from(rising: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How many of the sorted scores reach each level."""
    return len(rising) - np.searchsorted(rising, levels)


def _count_unsorted(scores: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """`count_from(np.sort(scores), levels)`, for rising levels and no score below them all.

    Scores go into narrow buckets, and only those that share a bucket with a level are sorted; of
    the rest, a count is enough. Rounding cannot swap two buckets, so the result is exact.
    """
    low, high = levels[0], levels[-1]
    span = float(high) - float(low)
    if not 1e-20 < span < 1e20:  # no width to divide, or one that would overflow
        return count_from(np.sort(scores), levels)
    scale = min(BUCKETS_PER_LEVEL * len(levels), len(scores)) / span
    score_buckets, level_buckets = (
        ((np.minimum(values, high) - low) * scale).astype(np.intp) for values in (scores, levels)
    )
    shared = np.zeros(level_buckets[-1] + 1, bool)
    shared[level_buckets] = True
    close = np.sort(scores.compress(shared.take(score_buckets)))
    others = np.bincount(score_buckets, minlength=len(shared))
    others[level_buckets] = 0
    others_above = others[::-1].cumsum()[::-1]
    return count_from(close, levels) + others_above[level_buckets]
