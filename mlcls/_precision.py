"""Arithmetic that half precision would overflow or round away."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def at_least_float32(tensor: Tensor) -> Tensor:
    """Widen half-precision and integer tensors, and leave float64 as it is."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def autocast_off(like: Tensor) -> AbstractContextManager[object]:
    """Suspend autocast on this tensor's device, since it narrows even float32 products."""
    device = like.device.type
    if device != "meta" and torch.is_autocast_enabled(device):
        return torch.autocast(device, enabled=False)
    return nullcontext()
