"""Users' tensors and NumPy arrays, which every metric takes alike."""

from typing import cast

import numpy as np
import torch
from torch import Tensor

from mlcls._precision import at_least_float32

Array = Tensor | np.ndarray


def to_tensor(name: str, values: object) -> Tensor:
    """An array as a tensor. Anything else passes as it is, for `check_shape` to judge."""
    if isinstance(values, Tensor) or not hasattr(values, "__array__"):
        return cast(Tensor, values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"expected {name} without masked values, got some; mark unknown labels with "
            "target.astype(float).filled(-1) and pass ignore_index=-1"
        )
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"expected {name} to hold numbers, got an array of dtype {array.dtype}; leave out any "
            "column of text, and convert with .astype(float)"
        )
    # A copy, since torch cannot share an array that is reversed, read-only or big-endian.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def to_host(tensor: Tensor) -> np.ndarray:
    """The values of any tensor in float32 or float64, for reading only."""
    return at_least_float32(tensor.detach().cpu()).numpy()
