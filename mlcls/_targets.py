"""The one rule for targets: they lie in [0, 1], or equal `ignore_index`."""

import math

import torch
from torch import Tensor

from mlcls._precision import assert_on_device

# Each is under the 250 bytes that `assert_on_device` can take.
TARGET_RULE = (
    "expected targets in [0, 1] or equal to ignore_index. If -1 means unknown, pass "
    "ignore_index=-1; if -1 means absent (VOC, WIDER), use mlcls.labels.from_signed. If these are "
    "logits, swap the arguments: targets come second"
)
_NAN_FIX = (
    "If NaN means unknown, use targets.nan_to_num(-1) and pass ignore_index=-1; if it means "
    "absent, use targets.nan_to_num(0)"
)
NAN_RULE = f"expected targets in [0, 1] or equal to ignore_index, got NaN. {_NAN_FIX}"


def invalid_target_message(value: float) -> str:
    """What to say about a target that breaks the rule, where its value is at hand."""
    return NAN_RULE if math.isnan(value) else f"got a target of {value:g}; {TARGET_RULE}"


def check_ignore_index(ignore_index: int | None) -> None:
    """Refuse a marker for unknown labels that is also a valid label, or that equals nothing."""
    if ignore_index is None:
        return
    if math.isnan(ignore_index):
        raise ValueError(
            f"expected ignore_index to be a number, got NaN, which equals no target. {_NAN_FIX}"
        )
    if 0 <= ignore_index <= 1:
        raise ValueError(
            f"expected ignore_index outside [0, 1], got {ignore_index}; if 0 marks difficult "
            "labels (VOC, WIDER), convert with mlcls.labels.from_signed and pass ignore_index=-1"
        )


def split_targets(targets: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor | None]:
    """Floating-point targets with 0 where ignored, and the mask of those. Reads nothing back."""
    ignored = None
    if ignore_index is not None:
        ignored = targets == ignore_index
        targets = targets.masked_fill(ignored, 0)
    if targets.numel():
        lowest, highest = torch.aminmax(targets.detach())
        assert_on_device(highest == highest, NAN_RULE)  # Only NaN differs from itself.
        # NaN passes here, since a GPU may report either check first.
        assert_on_device(~((lowest < 0) | (highest > 1)), TARGET_RULE)
    return targets, ignored
