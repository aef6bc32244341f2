"""Make logits mean what they say: of the labels given 0.7, seven in ten are present."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32, to_device
from mlcls.metrics._platt import concatenated, grouped, plain_fit, shrunk_fit
from mlcls.metrics._rows import Array, by_class, to_tensor
from mlcls.metrics._validation import as_logits, validation_blocks, warn_of_classes
from mlcls.metrics.ranking import curve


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
        # Copies, since the caller may change its tensors, or have them mapped to a file.
        with torch.inference_mode(False):
            self.scale, self.bias = scale.detach().clone(), bias.detach().clone()

    def __call__(self, logits: Array) -> Tensor:
        logits = to_tensor("logits", logits)
        leading = getattr(logits, "shape", ())[:-1]
        check_shape("logits", logits, *leading, len(self.scale), hint="the classes come last")
        logits = at_least_float32(logits)
        scale, bias = (to_device(v, logits.device, logits.dtype) for v in (self.scale, self.bias))
        return scale * logits + bias

    def __repr__(self) -> str:
        return f"Calibration(scale={self.scale}, bias={self.bias})"


def calibrate(
    scores: Array,
    target: Array,
    *,
    per_class: bool = True,
    shrink: bool = True,
    ignore_index: int | None = None,
    from_logits: bool | None = None,
    class_names: Sequence[str] | None = None,
) -> Calibration:
    """Fit a scale and a bias for each class, so that its probabilities match its frequencies.

    Platt, "Probabilistic Outputs for Support Vector Machines and Comparisons to Regularized
    Likelihood Methods", 1999. `σ(scale · logit + bias)` is fitted by likelihood to the targets

        (n₊ + 1) / (n₊ + 2) for a positive,    1 / (n₋ + 2) for a negative,

    which keep it finite on separable data. The scale stays above 0. Each class departs from the
    fit of all classes only as far as its own labels justify, and logits that are calibrated
    already hardly change. Fit on validation data, never on the training or the test split.

    Args:
        scores: (N, K) logits. Infinite ones stay so under any fit, and have no say in it.
        per_class: `False` fits one scale and one bias on all classes together.
        shrink: `False` fits each class alone, which needs hundreds of positives per class. One
            without positives or without negatives draws a warning, and gets the fit of all.
        from_logits: `False` declares that the scores are probabilities. The result still takes
            logits. Scores that all lie in [0, 1] are refused unless this is given.

    Returns:
        A callable from logits to calibrated logits.

    Examples:
        >>> import torch
        >>> logits = torch.tensor([[9.0], [9.0], [1.0], [1.0]])
        >>> calibration = calibrate(logits, torch.tensor([[1], [1], [0], [0]]), shrink=False)
        >>> calibration(logits).sigmoid().flatten()
        tensor([0.7500, 0.7500, 0.2500, 0.2500])
    """
    blocks, names = validation_blocks(scores, target, ignore_index, from_logits, class_names)
    blocks = as_logits(blocks) if from_logits is False else blocks
    num_classes = blocks[0].scores.shape[1]
    if per_class and shrink:
        groups = [grouped(curve(column), k) for k, column in enumerate(by_class(blocks))]
        scale, bias = shrunk_fit(groups)
    else:
        fits = [plain_fit(concatenated([grouped(curve(block)) for block in blocks]))] * num_classes
        lacking = np.zeros(num_classes, bool)
        for k, own in enumerate(map(grouped, map(curve, by_class(blocks))) if per_class else []):
            lacking[k] = not own.has_both_sides
            fits[k] = fits[k] if lacking[k] else plain_fit(own)
        problem = "no positives or no negatives to calibrate on"
        warn_of_classes(lacking, names, problem, "the fit of all classes stands in")
        scale, bias = map(torch.stack, zip(*fits, strict=True))
    dtype = torch.from_numpy(blocks[0].scores).dtype
    return Calibration(scale.to(dtype), bias.to(dtype))
