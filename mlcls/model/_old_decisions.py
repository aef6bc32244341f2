"""Whether the decisions in a folder or a pickle of release 0.3 hold, as that release judged it."""

from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlcls.backbone import probing, trial_image
from mlcls.inference import Fingerprint
from mlcls.model._wrappers import LogitsOnly, eager_twin


class Mark(NamedTuple):
    """The model that 0.3 tuned something on.

    Attributes:
        inputs: The size, mean and std of its images, or nothing if the trunk stated none.
        weights: A sample of them. It is of other tensors after a class was added or peft merged.
        logits: Those of one fixed image, or nothing. NaN stands for a class that came later.
        tolerance: The error of those logits, as a share of the largest.
    """

    inputs: list[float]
    weights: Tensor
    logits: Tensor
    tolerance: float


def judged_as_before(marks: Mapping[str, Mark], model: nn.Module) -> list[str]:
    """The names of the marks that describe this model."""
    return [name for name, mark in marks.items() if _describes(mark, model)]


def _describes(mark: Mark, model: nn.Module) -> bool:
    now = Fingerprint.of(model)
    stated, trunk = now.preprocessing, model.get_submodule("backbone")
    if mark.inputs not in ([], stated and [*stated.input_size, *stated.mean, *stated.std]):
        return False
    if now._replace(weights=mark.weights).fits(now):
        return True
    logits, before = torch.empty(0), mark.logits.cpu()
    with suppress(RuntimeError, ValueError), probing(model), torch.no_grad():
        if (image := trial_image(trunk)) is not None:
            logits = LogitsOnly(eager_twin(model))(image)[0].float().cpu()
    if logits.shape != before.shape or not (known := ~before.isnan()).any():
        return False
    errors = (
        {torch.bfloat16: 0.1, torch.float16: 0.01}.get(p.dtype, 0) for p in model.parameters()
    )
    tolerance = 1e-4 if mark.weights.shape == now.weights.shape else max([mark.tolerance, *errors])
    return bool((logits - before)[known].abs().max() <= tolerance * max(1, *before[known].abs()))
