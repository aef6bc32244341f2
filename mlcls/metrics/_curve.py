"""The points of one class's precision-recall curve, without sorting most of its scores."""

from typing import NamedTuple

import numpy as np

from mlcls.metrics._rows import POSITIVE, UNKNOWN, Block

BUCKETS_PER_LEVEL = 8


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
    known = scores.compress(labels != UNKNOWN) if UNKNOWN in labels else scores
    return Curve(levels, count_from(levels, levels), _count_unsorted(known, levels))


def count_from(rising: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How many of the sorted scores reach each level."""
    return len(rising) - np.searchsorted(rising, levels)


def _count_unsorted(scores: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """`count_from(np.sort(scores), levels)`, for rising levels.

    Scores go into narrow buckets, and only those that share a bucket with a level are sorted; of
    the rest, a count is enough. Rounding cannot swap two buckets, so the result is exact.
    A full sort wins on some CPUs, but its speed varies threefold between them.
    """
    low, high = float(levels[0]), float(levels[-1])
    span = high - low
    if not 1e-20 < span < 1e20:  # no width to divide, or one that would overflow
        return count_from(np.sort(scores), levels)
    scale = min(BUCKETS_PER_LEVEL * len(levels), len(scores)) / span
    floor = low - 2 / scale  # so that the scores below every level get a bucket of their own
    score_buckets, level_buckets = (
        ((values.clip(floor, high) - floor) * scale).astype(np.intp) for values in (scores, levels)
    )
    shared = np.zeros(level_buckets[-1] + 1, bool)
    shared[level_buckets] = True
    close = np.sort(scores.compress(shared.take(score_buckets)))
    others = np.bincount(score_buckets, minlength=len(shared))
    others[level_buckets] = 0
    others_above = others[::-1].cumsum()[::-1]
    return count_from(close, levels) + others_above[level_buckets]
