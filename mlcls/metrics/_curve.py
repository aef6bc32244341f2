"""One class's scores in order, from which its precision-recall and ROC curves are read."""

from typing import NamedTuple

import numpy as np

from mlcls.metrics.rows import NEGATIVE, POSITIVE, Block


class Curve(NamedTuple):
    """One point for each positive, by rising score, since only a positive changes the recall."""

    levels: np.ndarray  # the positive's score
    hits: np.ndarray  # how many positives reach that score
    predicted: np.ndarray  # how many known labels reach it
    negatives: np.ndarray  # the scores of all negatives, rising


def curve(column: Block) -> Curve:
    scores, labels = column
    levels, negatives = np.sort(scores[labels == POSITIVE]), np.sort(scores[labels == NEGATIVE])
    hits = count_from(levels, levels)
    return Curve(levels, hits, hits + count_from(negatives, levels), negatives)


def count_from(rising: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """How many of the sorted scores reach each level."""
    return len(rising) - np.searchsorted(rising, levels)
