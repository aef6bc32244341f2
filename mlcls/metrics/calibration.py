"""Make logits mean what they say: of the labels given 0.7, seven in ten are present."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, checked_class_names
from mlcls._precision import at_least_float32
from mlcls.metrics._arrays import Array, to_tensor
from mlcls.metrics._naming import warn_of_classes
from mlcls.metrics.rows import (
    POSITIVE,
    UNKNOWN,
    Block,
    by_class,
    check_any_image,
    checked_pair,
    pooled,
    to_blocks,
)

# In logits per deviation of the scores: flat enough to say nothing, steep enough to keep an order.
LEAST_SLOPE = 0.01
ROUNDING = 1e-5  # Logits that vary by less than this share are constant, but for noise.
NEWTON_STEPS, TOLERANCE = 100, 1e-14


class Calibration:
    """`scale · logits + bias` for each class, as `calibrate` fits it. Call it on logits.

    It takes `(..., K)` logits on any device and returns logits there, in at least float32.
    Thresholds are logits too, so `calibration(thresholds)` moves them along.

    Args:
        scale: (K,), above 0, so that no class's ranking is reversed.
        bias: (K,).

    Examples:
        >>> import torch
        >>> calibration = Calibration(torch.tensor([2.0, 1.0]), torch.tensor([0.0, -3.0]))
        >>> calibration(torch.tensor([[1.0, 1.0]]))
        tensor([[ 2., -2.]])
    """

    def __init__(self, scale: Array, bias: Array) -> None:
        scale, bias = to_tensor("scale", scale), to_tensor("bias", bias)
        check_shape("scale", scale, "K", hint="pass one value per class")
        check_shape("bias", bias, len(scale), hint="pass one value per class")
        valid = (scale > 0) & scale.isfinite() & bias.isfinite()
        if not valid.all():
            k = int(valid.int().argmin())
            raise ValueError(
                f"expected a finite scale above 0 and a finite bias, got {scale[k]:g} and "
                f"{bias[k]:g} for class {k}; fit them with mlcls.metrics.calibrate"
            )
        self.scale, self.bias = scale, bias

    def __call__(self, logits: Array) -> Tensor:
        logits = to_tensor("logits", logits)
        leading = getattr(logits, "shape", ())[:-1]
        check_shape("logits", logits, *leading, len(self.scale), hint="the classes come last")
        logits = at_least_float32(logits)
        scale, bias = (v.to(logits, non_blocking=logits.is_cuda) for v in (self.scale, self.bias))
        return scale * logits + bias

    def __repr__(self) -> str:
        return f"Calibration(scale={self.scale}, bias={self.bias})"


def calibrate(
    scores: Array,
    target: Array,
    *,
    per_class: bool = True,
    ignore_index: int | None = None,
    class_names: Sequence[str] | None = None,
) -> Calibration:
    """Fit a scale and a bias for each class, so that its probabilities match its frequencies.

    Platt, "Probabilistic Outputs for Support Vector Machines and Comparisons to Regularized
    Likelihood Methods", 1999. `σ(scale · logit + bias)` is fitted by likelihood to the targets

        (n₊ + 1) / (n₊ + 2) for a positive,    1 / (n₋ + 2) for a negative,

    which keep it finite on a rare or separable class. The scale stays above 0. A class without
    positives or without negatives draws a warning, and gets the fit that all classes share.
    Fit on validation data, never on the training or the test split.

    Args:
        scores: (N, K) logits. Infinite ones stay so under any fit, and have no say in it.
        target: (N, K) in [0, 1]. A soft target counts as positive from 0.5 up.
        per_class: `False` fits one scale and one bias on all classes together.
        ignore_index: The target value that marks an unknown label, which is left out.
        class_names: The K names in class order, for the warning.

    Returns:
        A callable from logits to calibrated logits.

    Examples:
        >>> import torch
        >>> logits = torch.tensor([[9.0], [9.0], [1.0], [1.0]])
        >>> calibration = calibrate(logits, torch.tensor([[1], [1], [0], [0]]))
        >>> calibration(logits).sigmoid().flatten()
        tensor([0.7500, 0.7500, 0.2500, 0.2500])
    """
    scores, target = checked_pair(scores, target)
    if class_names is not None:
        class_names = checked_class_names(class_names, scores.shape[1], to_show=True)
    blocks = to_blocks(scores, target, ignore_index)
    check_any_image(len(scores))

    fits = np.full((scores.shape[1], 2), np.nan)
    if per_class:
        fits[:] = [_platt(column) for column in by_class(blocks)]
    unfitted = np.isnan(fits[:, 0])
    if unfitted.any():
        shared, problem = _platt(pooled(blocks)), "no positives or no negatives to calibrate on"
        if np.isnan(shared[0]):
            shared = 1, 0
            warn_of_classes(unfitted, class_names, problem, "the logits stay as they are")
        elif per_class:
            warn_of_classes(unfitted, class_names, problem, "the fit of all classes stands in")
        fits[unfitted] = shared
    scale, bias = (torch.from_numpy(values.astype(blocks[0].scores.dtype)) for values in fits.T)
    return Calibration(scale, bias)


def _platt(column: Block) -> tuple[float, float]:
    """The scale and the bias, or NaN for a column that lacks either side."""
    usable = (column.labels != UNKNOWN) & np.isfinite(column.scores)
    scores, positive = column.scores[usable].astype(float), column.labels[usable] == POSITIVE
    positives, negatives = positive.sum(), (~positive).sum()
    if positives == 0 or negatives == 0:
        return np.nan, np.nan
    target = np.where(positive, (positives + 1) / (positives + 2), 1 / (negatives + 2))

    centre = np.median(scores)
    deviation = np.abs(scores - centre).mean()
    if deviation < ROUNDING * max(1, abs(centre)):
        return 1, np.log(target.sum() / (1 - target).sum()) - centre
    standard, ones = (scores - centre) / deviation, np.ones_like(scores)
    slope, intercept = _logistic_regression(np.stack([standard, ones]), target)
    if slope < LEAST_SLOPE:  # The loss is convex, so the best allowed slope is the bound itself.
        slope = LEAST_SLOPE
        (intercept,) = _logistic_regression(ones[None], target, offset=slope * standard)
    scale = slope / deviation
    return scale, intercept - scale * centre


def _logistic_regression(
    features: np.ndarray, target: np.ndarray, offset: np.ndarray | float = 0.0
) -> np.ndarray:
    """The likeliest weights for `σ(weights @ features + offset)`, by Newton's method."""

    def evaluate(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = weights @ features + offset
        softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
        return (softplus - target * logits).mean(), np.exp(logits - softplus)

    weights = np.zeros(len(features))
    loss, probability = evaluate(weights)
    for _ in range(NEWTON_STEPS):
        gradient = features @ (probability - target) / len(target)
        hessian = features * (probability * (1 - probability)) @ features.T / len(target)
        step = np.linalg.lstsq(hessian, gradient, rcond=None)[0]
        if gradient @ step < TOLERANCE:
            return weights - step
        while (trial := evaluate(weights - step))[0] > loss:  # far from the optimum, it overshoots
            step /= 2
        weights, (loss, probability) = weights - step, trial
    return weights
