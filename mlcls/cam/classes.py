"""The classes whose maps a caller asks for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import assert_on_device, to_device


def class_indices(classes: Sequence[int] | Tensor, images: Tensor, count: int) -> Tensor:
    """Class indices on the images' device. Only those that come as a tensor are checked there."""
    rule = f"expected classes to be indices from 0 to {count - 1}"
    if not isinstance(classes, Tensor):
        if isinstance(classes, (int, str)) or not all(k in range(count) for k in classes):
            raise ValueError(f"{rule}, in a list or a tensor, got {classes!r}")
        classes = torch.tensor(classes, device="cpu")
    if classes.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{rule}, got {classes.dtype}; for a mask, pass mask.nonzero()[:, 0]")
    if classes.ndim != 1:
        check_shape("classes", classes, images.shape[0], "C", hint="or (C,) for all images alike")
    assert_on_device(((classes >= 0) & (classes < count)).all(), rule)
    return to_device(classes, images.device)
