"""AP, ROC AUC and top-k accuracy, which judge the order of the scores and need no threshold."""

from typing import Literal, NamedTuple, get_args

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_choice, check_shape, check_sizes
from mlcls.metrics._rows import (
    NEGATIVE,
    POSITIVE,
    Array,
    Block,
    by_class,
    check_scores,
    class_indices,
    to_blocks,
    to_host,
    to_tensor,
)

Variant = Literal["step", "envelope", "11_point"]


class Curve(NamedTuple):
    """One class's curve: a point for each positive, by rising score, since those add recall."""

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


def average_precision(
    scores: Array, target: Array, *, ignore_index: int | None = None, variant: Variant = "step"
) -> Tensor:
    """Average precision (AP) of each class.

    `AP = Σ ΔRecall · Precision` over the distinct scores, as in scikit-learn, so the order of
    tied rows never matters. Scores are ranked as they come: pass logits, since a sigmoid rounds
    large ones into ties.

    Args:
        variant: `"step"` is the sum above. `"envelope"` takes the best precision at that recall
            or beyond (VOC 2010, Query2Label), and `"11_point"` averages the envelope at recalls
            0, 0.1, ..., 1 (VOC 2007).

    Returns:
        (K,) in [0, 1], float64 on the CPU. NaN for a class without positives.

    Examples:
        >>> import torch
        >>> scores = torch.tensor([[6.0], [5.0], [4.0], [3.0], [2.0], [1.0]])
        >>> target = torch.tensor([[1], [0], [0], [1], [1], [0]])
        >>> average_precision(scores, target)
        tensor([0.7000], dtype=torch.float64)
        >>> average_precision(scores, target, variant="11_point")
        tensor([0.7455], dtype=torch.float64)
    """
    check_choice("variant", variant, get_args(Variant))
    columns = by_class(to_blocks(scores, target, ignore_index))
    return torch.from_numpy(np.array([precision_recall_area(curve(c), variant) for c in columns]))


def mean_average_precision(
    scores: Array, target: Array, *, ignore_index: int | None = None, variant: Variant = "step"
) -> float:
    """The mean of `average_precision` over the classes that have a positive (mAP).

    It takes the same arguments, and is NaN only if there is no positive at all.

    Examples:
        >>> import torch
        >>> scores = torch.tensor([[2.0, 1.0, 0.0], [1.0, 2.0, 0.0]])
        >>> mean_average_precision(scores, torch.tensor([[1, 1, 0], [0, 0, 0]]))
        0.75
    """
    per_class = average_precision(scores, target, ignore_index=ignore_index, variant=variant)
    return per_class.nanmean().item()


def roc_auc(scores: Array, target: Array, *, ignore_index: int | None = None) -> Tensor:
    """The area under each class's ROC curve (AUROC).

    It is the share of (positive, negative) pairs in which the positive has the higher score. A tie
    counts half, as in scikit-learn. Chance is 0.5, however rare the class.

    Returns:
        (K,) in [0, 1], float64 on the CPU. NaN for a class without positives or without negatives,
        so take the mean with `nanmean()`.

    Examples:
        >>> import torch
        >>> scores = torch.tensor([[4.0, 1.0], [3.0, 1.0], [2.0, 1.0], [1.0, 1.0]])
        >>> roc_auc(scores, torch.tensor([[1, 0], [0, 0], [1, 0], [0, 0]]))
        tensor([0.7500,    nan], dtype=torch.float64)
    """
    columns = by_class(to_blocks(scores, target, ignore_index))
    return torch.from_numpy(np.array([roc_area(curve(column)) for column in columns]))


def precision_recall_area(points: Curve, variant: Variant) -> float:
    num_positives = len(points.levels)
    if num_positives == 0:
        return np.nan
    precision = points.hits / points.predicted
    if variant != "step":
        precision = np.maximum.accumulate(precision)
    if variant == "11_point":
        # In integers, so that 3 positives of 10 do reach a recall of 0.3.
        needed = (np.arange(11) * num_positives + 9) // 10
        precision = precision[-np.maximum(needed, 1)]
    return precision.mean()


def roc_area(points: Curve) -> float:
    num_pairs = len(points.levels) * len(points.negatives)
    if num_pairs == 0:
        return np.nan
    won = np.searchsorted(points.negatives, points.levels, "left").sum()
    won_or_tied = np.searchsorted(points.negatives, points.levels, "right").sum()
    return (won + won_or_tied) / (2 * num_pairs)


def top_k_accuracy(
    scores: Array, target: Array, *, top_k: int = 1, ignore_index: int | None = None
) -> float:
    """The share of images whose class is among the k highest scores.

    A tie for the last places earns what breaking it at random would earn on average, so constant
    scores give k/K whatever the order of the classes.

    Args:
        scores: (N, K) logits, or anything else that is higher for a likelier class.
        target: (N,) class indices.
        top_k: k, the number of guesses.
        ignore_index: The target value that marks an image to leave out.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[3.0, 2, 1], [3, 2, 1]]), torch.tensor([0, 1])
        >>> top_k_accuracy(logits, target), top_k_accuracy(logits, target, top_k=2)
        (0.5, 1.0)
    """
    return float(np.nanmean(top_k_hits(scores, target, top_k, ignore_index)))


def top_k_hits(scores: Array, target: Array, top_k: int, ignore_index: int | None) -> np.ndarray:
    """(N,) what each image earns, and NaN for one that is ignored."""
    scores, target = to_tensor("scores", scores), to_tensor("target", target)
    check_shape(
        "scores", scores, "N", "K", hint="pass one row of logits per image, before the target"
    )
    check_shape("target", target, len(scores), hint="pass class indices, as target.argmax(1)")
    check_sizes(top_k=top_k)
    values, classes = to_host(scores), to_host(target)
    check_scores(values)
    if np.isnan(classes).any() or (ignore_index is not None and np.isnan(ignore_index)):
        raise ValueError(
            "expected class indices as the target and ignore_index, got NaN; if it means unknown, "
            "use target.nan_to_num(-1) and pass ignore_index=-1"
        )
    known = classes != ignore_index
    if not known.any():
        raise ValueError("expected at least one image with a known class, got none")
    classes = class_indices("target", np.where(known, classes, 0), scores.shape[1])
    own = np.take_along_axis(values, classes[:, None], axis=1)
    places_left = top_k - (values > own).sum(1)
    return np.where(known, np.clip(places_left / (values == own).sum(1), 0, 1), np.nan)
