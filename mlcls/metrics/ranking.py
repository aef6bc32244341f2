"""Average precision and ROC AUC, which judge the order of the scores and need no threshold."""

from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_choice
from mlcls.metrics._arrays import Array
from mlcls.metrics._curve import Curve, curve
from mlcls.metrics.rows import by_class, to_blocks

Variant = Literal["step", "envelope", "11_point"]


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
