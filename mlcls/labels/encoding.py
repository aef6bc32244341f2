"""The targets of a whole data set: made from the forms in which labels are stored, and read."""

from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, checked_class_names, nfc
from mlcls._precision import at_least_float32
from mlcls._targets import check_ignore_index, invalid_target_message
from mlcls.labels._names import nearest_name

# A mask or a wider copy of all the targets at once could outgrow the memory.
_CELLS_AT_ONCE = 1 << 22


def multi_hot(label_lists: Iterable[Iterable[str | int]], class_names: Iterable[str]) -> Tensor:
    """Turn each image's list of labels into a row of zeros and ones.

    Args:
        label_lists: For each of N images, its labels as exact names or as indices into
            `class_names`. A list may be empty, and may repeat a label.
        class_names: The K class names, in column order.

    Returns:
        Float32 targets of shape (N, K).

    Raises:
        ValueError: If the indices could as well be rows of 0 and 1, or names that are numbers.

    Examples:
        >>> from mlcls.labels import multi_hot
        >>> multi_hot([["cat", "sofa"], [1], []], ["cat", "dog", "sofa"])
        tensor([[1., 0., 1.],
                [0., 1., 0.],
                [0., 0., 0.]])
    """
    class_names = checked_class_names(class_names, to_look_up=True)
    columns = {name: column for column, name in enumerate(class_names)}
    lists = [_listed(labels, row) for row, labels in enumerate(label_lists)]
    rows = [[_column_of(label, row, columns) for label in lists[row]] for row in range(len(lists))]
    indices = {int(label) for labels in lists for label in labels if not isinstance(label, str)}
    numbers = [int(name) if name.strip().isdecimal() else None for name in class_names]
    if indices <= set(numbers) and (odd := [i for i in sorted(indices) if numbers[i] != i]):
        raise ValueError(
            f"expected labels that are clearly indices or names, got {odd[0]}, which as an index "
            f"marks the class {class_names[odd[0]]!r}; pass names: str(label) or class_names[label]"
        )
    are_full = all(len(row) == len(columns) and max(row) <= 1 for row in rows)
    if indices and are_full and any(row != [0, 1][: len(row)] for row in rows):
        raise ValueError(
            "expected each image's labels, got a 0 or 1 for each class; such rows are multi-hot "
            "already and need only torch.as_tensor. If they are indices, pass names instead"
        )
    targets = np.zeros((len(rows), len(columns)), dtype=np.float32)
    for target, present in zip(targets, rows, strict=True):
        target[present] = 1
    return torch.from_numpy(targets)


def _listed(labels: Iterable[str | int], row: int) -> list[str | int]:
    if isinstance(labels, Tensor | np.ndarray):
        labels = labels.tolist()
    if isinstance(labels, str | bytes | Mapping) or not isinstance(labels, Iterable):
        raise TypeError(
            f"expected a list of labels in row {row}, got {labels!r}; split a string of tags, "
            "put a single label in a list, and give [] for an image without labels"
        )
    return list(labels)


def _column_of(label: object, row: int, columns: dict[str, int]) -> int:
    if isinstance(label, str):
        if (column := columns.get(nfc(label))) is not None:
            return column
        fix = f"the nearest is {nearest_name(label, columns)!r}"
        fix += ", and an index must be an int" * label.strip().isdecimal()
        fix = fix if label.strip() else "drop empty tags after splitting"
        raise ValueError(f"expected a known name in row {row}, got {str(label)!r}; {fix}")
    if isinstance(label, Tensor):
        label = label.tolist()
    if isinstance(label, bool) or not isinstance(label, Integral):
        raise TypeError(
            f"expected a name or an integer index in row {row}, got {label!r}; "
            "rows that are multi-hot already need only torch.as_tensor"
        )
    if not 0 <= int(label) < len(columns):
        raise ValueError(
            f"expected an index from 0 to {len(columns) - 1} in row {row}, got {label}; "
            "indices are positions in class_names, not category ids"
        )
    return int(label)


def from_signed(signed: Tensor | np.ndarray, *, ignore_index: int = -1) -> Tensor:
    """Convert the signed labels of PASCAL VOC and WIDER Attribute to targets.

    ```text
    signed   meaning                     target
       1     present                     1
      -1     absent                      0
       0     difficult or unspecified    ignore_index
    ```

    Args:
        signed: Values of 1, -1 and 0, in any shape.
        ignore_index: The marker for unknown labels. Give the same one to the loss, the metrics
            and `cooccurrence_graph`.

    Returns:
        New floating-point targets of the same shape.

    Examples:
        >>> import torch
        >>> from mlcls.labels import from_signed
        >>> from_signed(torch.tensor([[1, -1, 0]]))
        tensor([[ 1.,  0., -1.]])
    """
    if ignore_index is None:
        fix = "to count difficult labels as absent, use from_signed(signed).clamp(min=0)"
        raise TypeError(f"expected ignore_index to be an integer, got None; {fix}")
    check_ignore_index(ignore_index)
    signed = at_least_float32(torch.as_tensor(signed))
    invalid = (signed != 0) & (signed.abs() != 1)
    if invalid.any():
        raise ValueError(
            "expected signed labels of 1 (present), -1 (absent) or 0 (difficult), got "
            f"{signed[invalid][0].item():g} at {tuple(invalid.nonzero()[0].tolist())}"
        )
    return signed.clamp(min=0).masked_fill(signed == 0, ignore_index)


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
