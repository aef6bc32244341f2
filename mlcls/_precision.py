"""What differs between devices and precisions: arithmetic, checks of values, and copies."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

_MPS_CAN_ASSERT = torch.__version__ >= "2.13"


def at_least_float32(tensor: Tensor) -> Tensor:
    """Widen half-precision and integer tensors, and leave float64 as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast_off(like: Tensor) -> AbstractContextManager[object]:
    """Suspend autocast on this tensor's device, since it narrows even float32 products."""
    device = like.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()


def assert_on_device(condition: Tensor, message: str) -> None:
    """Require a one-element tensor to be true, without waiting for a GPU that can check it itself.

    Keep the message under 250 bytes, or a GPU raises whatever the condition.
    """
    if condition.device.type == "mps" and not _MPS_CAN_ASSERT:
        condition = condition.cpu()
    torch._assert_async(condition, message)


def to_device(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`tensor.to(device, dtype)`, which does not wait for the copy where that is safe.

    That is so towards CUDA alone. MPS may read freed memory, and the host would read too early.
    """
    return tensor.to(device, dtype, non_blocking=device.type == "cuda")
