"""Precision, recall and their kin, from the counts of right and wrong decisions."""

import math
from typing import NamedTuple

import numpy as np

from mlcls.metrics._rows import POSITIVE, UNKNOWN


class Counts(NamedTuple):
    """Numbers of labels, for each class or for each image. Unknown labels are in none of them."""

    hits: np.ndarray
    predicted: np.ndarray
    positives: np.ndarray
    known: np.ndarray

    @property
    def precision(self) -> np.ndarray:
        return ratio(self.hits, self.predicted)

    @property
    def recall(self) -> np.ndarray:
        return ratio(self.hits, self.positives)

    @property
    def f1(self) -> np.ndarray:
        return ratio(2 * self.hits, self.predicted + self.positives)

    @property
    def balanced_accuracy(self) -> np.ndarray:
        negatives = self.known - self.positives
        false_alarms = self.predicted - self.hits
        return (self.recall + ratio(negatives - false_alarms, negatives)) / 2

    def mean(self, values: np.ndarray) -> float:
        """Average over the classes or images about which anything is known, leaving out NaN."""
        counted = values[(self.known > 0) & ~np.isnan(values)]
        # An exact sum does not depend on how the rows were ordered or shared among ranks.
        return float(ratio(math.fsum(counted), len(counted)))


def masks(predicted: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
    """The labels that each field of `Counts` counts."""
    positive, known = labels == POSITIVE, labels != UNKNOWN
    return predicted & positive, predicted & known, positive, known


def count(predicted: np.ndarray, labels: np.ndarray, *, axis: int) -> np.ndarray:
    """The fields of `Counts`, stacked, summed over one axis of a block."""
    return np.array([mask.sum(axis, dtype=np.int32) for mask in masks(predicted, labels)], np.int64)


def ratio(
    part: np.ndarray | float, whole: np.ndarray | float, zero_division: float = 0
) -> np.ndarray:
    """A quotient that is `zero_division` when there is nothing to divide by."""
    return np.where(whole == 0, zero_division, part / np.where(whole == 0, 1, whole))


def class_scores(classes: Counts) -> dict[str, float]:
    precision, recall = classes.mean(classes.precision), classes.mean(classes.recall)
    pooled = Counts(*np.sum(classes, axis=1))
    return {
        "CP": precision,
        "CR": recall,
        "CF1": _harmonic_mean(precision, recall),
        "macro_F1": classes.mean(classes.f1),
        "OP": float(pooled.precision),
        "OR": float(pooled.recall),
        "OF1": float(pooled.f1),
    }


def class_intervals(classes: Counts, ap: np.ndarray, auroc: np.ndarray) -> dict[str, np.ndarray]:
    """(K, 2) ends of 95% intervals. Each score is taken as a share of the labels behind it."""
    either = classes.predicted + classes.positives - classes.hits
    overlap = _wilson(ratio(classes.hits, either), either)
    return {
        "AP": _wilson(ap, classes.positives),
        "AUROC": _wilson(auroc, np.minimum(classes.positives, classes.known - classes.positives)),
        "precision": _wilson(classes.precision, classes.predicted),
        "recall": _wilson(classes.recall, classes.positives),
        "F1": 2 * overlap / (1 + overlap),
    }


def _wilson(share: np.ndarray, size: np.ndarray, z: float = 1.96) -> np.ndarray:
    """Wilson's score interval, which has a width at 0 and 1 too, and is (0, 1) without labels."""
    centre, half = size * share + z**2 / 2, z * np.sqrt(size * share * (1 - share) + z**2 / 4)
    return (np.stack([centre - half, centre + half], axis=1) / (size + z**2)[:, None]).clip(0, 1)


def image_scores(images: Counts, zero_division: float) -> dict[str, float]:
    either = images.predicted + images.positives - images.hits
    accuracy, precision, recall = (
        images.mean(ratio(images.hits, whole, zero_division))
        for whole in (either, images.predicted, images.positives)
    )
    return {
        "image_accuracy": accuracy,
        "image_precision": precision,
        "image_recall": recall,
        "image_F1": _harmonic_mean(precision, recall),
    }


def _harmonic_mean(precision: float, recall: float) -> float:
    return float(ratio(2 * precision * recall, precision + recall))
