"""The one rule that turns scores into labels: a score counts if it is above its threshold."""

import math
import warnings
from collections.abc import Sequence

import numpy as np
import torch

from mlcls.metrics._arrays import Array, to_tensor

Threshold = float | Sequence[float] | Array | None


def even_odds(from_logits: bool) -> float:
    """The score that stands for a probability of one half."""
    return 0.0 if from_logits else 0.5


def per_class_thresholds(threshold: Threshold, num_classes: int, from_logits: bool) -> np.ndarray:
    """Check a user's threshold, and copy it for each class."""
    given = even_odds(from_logits) if threshold is None else to_tensor("threshold", threshold)
    values = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach().numpy()
    if values.shape not in ((), (num_classes,)):
        raise ValueError(
            f"expected one threshold, or one for each of {num_classes} classes, got shape "
            f"{values.shape}"
        )
    if np.isnan(values).any():
        raise ValueError("expected thresholds without NaN; use inf to predict a class never")
    # Tuning can put a threshold a rounding step below a probability of 0.
    if not from_logits and (outside := np.isfinite(values) & (abs(values - 0.5) > 0.500001)).any():
        raise ValueError(
            f"expected thresholds in [0, 1], like the probabilities, got {values[outside][0]:g}; "
            "thresholds that were tuned on logits must be applied to logits"
        )
    if from_logits and isinstance(threshold, float) and 0 < threshold < 1:
        warnings.warn(
            f"threshold={threshold:g} is a logit, like the scores, and stands for a probability of "
            f"{1 / (1 + math.exp(-threshold)):.3f}. For a probability of {threshold:g}, pass "
            f"torch.tensor({threshold:g}).logit(); if the logit is meant, pass it as a tensor",
            stacklevel=3,
        )
    return np.full(num_classes, values)


def above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Compare in the scores' own precision, as `scores > 0.3` does in PyTorch."""
    with np.errstate(over="ignore"):
        return scores > thresholds.astype(scores.dtype)


def among_top(scores: np.ndarray, k: int) -> np.ndarray:
    """Mark each row's k highest scores. Of tied ones, the earlier classes go first."""
    if k >= scores.shape[1]:
        return np.ones(scores.shape, bool)
    last = np.partition(scores, -k, axis=1)[:, -k, None]
    higher, tied = scores > last, scores == last
    places_left = k - higher.sum(1, keepdims=True)
    return higher | (tied & (tied.cumsum(1) <= places_left))
