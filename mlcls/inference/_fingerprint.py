"""Telling whether a model is still the one on which something was tuned."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlcls.backbone.probing import probing
from mlcls.backbone.trunks import preprocessing_of, trial_image

# How many values of each tensor are kept. A change to a head may touch a few classes only.
_SAMPLES_OF_HEAD, _SAMPLES_OF_OTHERS = 4096, 32
_SAME_ARITHMETIC = 1e-4


class Fingerprint(NamedTuple):
    """A model's weights, by a sample, and its function, by the logits of a trial image.

    The sample shows training however slight, and tells it exactly from a cast to half precision.
    The logits show that other tensors, such as merged adapters, compute the same.

    Attributes:
        inputs: The size, mean and std of its images, or nothing if the trunk states none.
        weights: Evenly spaced values of every tensor.
        logits: Those of the trial image, or nothing. NaN stands for a class that came later.
        tolerance: The error of those logits, as a share of the largest.
    """

    inputs: list[float]
    weights: Tensor
    logits: Tensor
    tolerance: float

    @classmethod
    def of(cls, classify: nn.Module, trunk: nn.Module) -> "Fingerprint":
        state = classify.state_dict()
        return cls(_inputs(trunk), _sample(state), _trial(classify, trunk), _tolerance(state))

    def recognise(self, classify: nn.Module, trunk: nn.Module) -> "Fingerprint | None":
        """None for another model. Otherwise a fingerprint that knows it without a trial image."""
        if self.inputs and self.inputs != _inputs(trunk):
            return None
        state = classify.state_dict()
        weights, tolerance = _sample(state), max(self.tolerance, _tolerance(state))
        if weights.shape == self.weights.shape:
            half, brain = self.weights.half(), self.weights.bfloat16()
            casts = torch.stack([self.weights, half, brain, half.bfloat16(), brain.half()])
            if (casts == weights).any(dim=0).all():
                return self
            tolerance = _SAME_ARITHMETIC
        known, logits = ~self.logits.isnan(), _trial(classify, trunk)
        if not known.any() or logits.shape != self.logits.shape:
            return None
        error, scale = (logits - self.logits)[known].abs().max(), self.logits[known].abs().max()
        return self._replace(weights=weights) if error <= tolerance * scale.clamp(min=1) else None

    def for_classes(self, rows: Sequence[int | None]) -> "Fingerprint":
        """For a head that is rebuilt with these of the classes, where only the logits can tell."""
        by_row: dict[int | None, float] = dict(enumerate(self.logits.tolist()))
        logits = self.logits.new_tensor([by_row.get(row, torch.nan) for row in rows])
        return self._replace(weights=self.weights[:0], logits=logits)


def _inputs(trunk: nn.Module) -> list[float]:
    stated = preprocessing_of(trunk)
    return [] if stated is None else [*stated.input_size, *stated.mean, *stated.std]


def _sample(state: Mapping[str, object]) -> Tensor:
    samples = []
    for name, value in state.items():
        tensor = value.to_local() if hasattr(value, "to_local") else value  # FSDP's shard
        if type(tensor) is Tensor and tensor.is_floating_point() and not tensor.is_meta:
            most = _SAMPLES_OF_HEAD if "head" in name.split(".")[:2] else _SAMPLES_OF_OTHERS
            count = min(most, tensor.numel())
            places = torch.arange(count, device=tensor.device) * (tensor.numel() - 1)
            samples.append(tensor.take(places // max(1, count - 1)).float())
    if not samples:
        return torch.empty(0, device="cpu")
    return torch.cat([sample.to(samples[0].device) for sample in samples]).cpu().nan_to_num()


def _trial(classify: nn.Module, trunk: nn.Module) -> Tensor:
    # A sharded model would wait for the other ranks.
    sharded = any(hasattr(weight, "to_local") for weight in classify.parameters())
    if not sharded and (image := trial_image(trunk)) is not None:
        with (
            suppress(RuntimeError, ValueError),  # as when its parts need autocast to meet
            probing(classify),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager"),
        ):
            return classify(image)[0].float().cpu()
    return torch.empty(0, device="cpu")


def _tolerance(state: Mapping[str, object]) -> float:
    def error(tensor: object) -> float:
        if type(tensor) is not Tensor or tensor.is_quantized or tensor.dtype == torch.bfloat16:
            return 1e-1
        # A GPU's convolutions use TF32, which is as coarse as float16.
        return _SAME_ARITHMETIC if tensor.is_cpu and tensor.dtype != torch.float16 else 1e-2

    return max(map(error, state.values()), default=_SAME_ARITHMETIC)
