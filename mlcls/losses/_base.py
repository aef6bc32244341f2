"""What the losses share: the rule for targets, and the reductions."""

from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from mlcls._checks import check_choice, check_shape
from mlcls._precision import at_least_float32
from mlcls._targets import check_ignore_index, split_targets

Reduction = Literal["batchmean", "mean", "sum", "none"]

_TARGET_HINT = "pass a 0 or 1 for each logit; mlcls.labels.multi_hot makes them from lists of tags"


class Loss(nn.Module):
    """A loss whose buffers follow a model to its device, but not into half precision."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Loss":
        # Half precision would overflow a large weight, and round away a moving average's steps.
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, buffer in list(self.named_buffers(recurse=False)):
            if buffer.dtype != before[name].dtype:
                setattr(self, name, before[name].to(buffer.device, torch.float32))
        return self


class TargetLoss(Loss):
    """A loss against (B, K) targets that lie in [0, 1] or equal `ignore_index`."""

    def __init__(self, ignore_index: int | None) -> None:
        super().__init__()
        check_ignore_index(ignore_index)
        self.ignore_index = ignore_index

    def _read_target(self, target: Tensor, like: Tensor) -> tuple[Tensor, Tensor | None]:
        """The targets in the dtype of `like`, with 0 where ignored, and the mask of those."""
        check_shape("target", target, *like.shape[:2], hint=_TARGET_HINT)
        if target.dtype == torch.bool:  # It cannot break the rule, so no operator checks it.
            return target.to(like.dtype), None
        return split_targets(target.to(like.dtype), self.ignore_index)

    def _read_sides(self, target: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
        """How much each label counts as present and as absent. An ignored one is neither."""
        present, ignored = self._read_target(target, like)
        return present, 1 - present if ignored is None else (1 - present).masked_fill(ignored, 0)


class PerLabelLoss(TargetLoss):
    """A loss with one term for each label of each image."""

    def __init__(self, ignore_index: int | None, reduction: Reduction) -> None:
        super().__init__(ignore_index)
        self.reduction = checked_reduction(reduction)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = checked_logits(logits)
        target, ignored = self._read_target(target, logits)
        terms = self._terms(logits, target)
        if ignored is not None:
            terms = terms.masked_fill(ignored, 0)
            if self.reduction == "mean":
                return terms.sum() / (~ignored).sum().clamp_min(1)
        return reduce(terms, self.reduction)

    def _terms(self, logits: Tensor, target: Tensor) -> Tensor:
        """The loss of every label."""
        raise NotImplementedError


def checked_logits(logits: Tensor) -> Tensor:
    if isinstance(logits, tuple):
        raise TypeError(f"expected a tensor, got {type(logits).__name__}; pass its .logits")
    check_shape("logits", logits, "B", "K")
    return at_least_float32(logits)


def checked_reduction(reduction: Reduction) -> Reduction:
    check_choice("reduction", reduction, get_args(Reduction))
    return reduction


def reduce(terms: Tensor, reduction: Reduction) -> Tensor:
    """Reduce batch-first terms. An empty batch gives 0."""
    if reduction == "none":
        return terms
    count = {"batchmean": terms.shape[0], "mean": terms.numel(), "sum": 1}[reduction]
    return terms.sum() / max(count, 1)
