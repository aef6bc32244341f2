"""The targets of a whole data set, checked and read a slice at a time."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._targets import check_ignore_index, invalid_target_message

# A mask or a wider copy of all the targets at once could outgrow the memory.
_CELLS_AT_ONCE = 1 << 22


def checked_targets(targets: Tensor | np.ndarray, ignore_index: int | None) -> Tensor:
    """Require a table of targets that is not empty. `slices` checks their values."""
    check_ignore_index(ignore_index)
    if isinstance(targets, np.ndarray) and min(targets.strides, default=0) < 0:
        targets = targets.copy()  # Torch cannot view a reversed array.
    targets = torch.as_tensor(targets).detach()
    check_shape("targets", targets, "N", "K", hint="mlcls.labels.multi_hot makes them from lists")
    if targets.numel() == 0:
        raise ValueError(f"expected at least one image and one class, got {tuple(targets.shape)}")
    return targets


def slices(targets: Tensor, ignore_index: int | None) -> Iterator[tuple[np.ndarray, ...]]:
    """For each slice: the row, the class and the value of each positive, and the known cells."""
    for rows in targets.split(max(1, _CELLS_AT_ONCE // targets.shape[1])):
        # NumPy scans several times as fast as torch, but has no bfloat16.
        cells = (rows.float() if rows.dtype == torch.bfloat16 else rows).cpu().numpy()
        known = np.full(cells.shape, True) if ignore_index is None else cells != ignore_index
        images, classes = np.divmod(np.flatnonzero((cells != 0) & known), cells.shape[1])
        values = cells[images, classes].astype(np.float64)
        if len(invalid := values[~((values > 0) & (values <= 1))]):
            raise ValueError(invalid_target_message(invalid[0]))
        yield images, classes, values, known
