"""Targets from the forms in which data sets store their labels."""

import warnings
from collections.abc import Iterable, Mapping
from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import also_spelled, checked_class_names
from mlcls._precision import at_least_float32
from mlcls._targets import check_ignore_index
from mlcls.labels._names import nearest_name


@also_spelled(names="class_names")
def multi_hot(label_lists: Iterable[Iterable[str | int]], class_names: Iterable[str]) -> Tensor:
    """Turn each image's list of labels into a row of zeros and ones.

    Args:
        label_lists: For each of N images, its labels as exact names or as indices into
            `class_names`. A list may be empty, and may repeat a label.
        class_names: The K class names, in column order.

    Returns:
        Float32 targets of shape (N, K).

    Warns:
        UserWarning: If the indices look like rows of 0 and 1, or like names that are numbers.

    Examples:
        >>> from mlcls.labels import multi_hot
        >>> multi_hot([["cat", "sofa"], [1], []], ["cat", "dog", "sofa"])
        tensor([[1., 0., 1.],
                [0., 1., 0.],
                [0., 0., 0.]])
    """
    class_names = checked_class_names(class_names, to_look_up=True)
    columns = {name: column for column, name in enumerate(class_names)}
    rows: list[list[int]] = []
    indices: set[int] = set()
    for row, given in enumerate(label_lists):
        labels = _listed(given, row)
        rows.append([_column_of(label, row, columns) for label in labels])
        indices.update(int(label) for label in labels if not isinstance(label, str))
    if (index := _misplaced_number(indices, class_names)) is not None:
        warnings.warn(
            f"the class names are numbers in another order, so the index {index} marks the class "
            f"{class_names[index]!r}; if the labels are names, convert them with str",
            stacklevel=3,
        )
    if _look_multi_hot(rows, len(columns)):
        warnings.warn(
            "every row holds a 0 or 1 for each class, and these were read as indices; rows that "
            "are multi-hot already need only torch.as_tensor",
            stacklevel=3,
        )
    targets = np.zeros((len(rows), len(columns)), dtype=np.float32)
    for target, present in zip(targets, rows, strict=True):
        target[present] = 1
    return torch.from_numpy(targets)


def _look_multi_hot(rows: list[list[int]], num_classes: int) -> bool:
    """As indices, such rows would repeat the first two classes and never name another."""
    return all(len(row) == num_classes and max(row) <= 1 for row in rows) and any(
        len(set(row)) < len(row) for row in rows
    )


def _misplaced_number(indices: set[int], class_names: list[str]) -> int | None:
    """If all the indices could as well be names, the first that would then mark another class."""
    numbers = [int(name) if name.strip().isdecimal() else None for name in class_names]
    if not indices <= set(numbers):
        return None
    return min((index for index in indices if numbers[index] != index), default=None)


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
        if label in columns:
            return columns[label]
        if not label.strip():
            fix = "drop empty tags after splitting"
        elif label.strip().isdecimal():
            fix = f"the nearest is {nearest_name(label, columns)!r}, and an index must be an int"
        else:
            fix = f"the nearest is {nearest_name(label, columns)!r}"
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
        raise TypeError(
            "expected ignore_index to be an integer, got None; "
            "to count difficult labels as absent, use from_signed(signed).clamp(min=0)"
        )
    check_ignore_index(ignore_index)
    signed = at_least_float32(torch.as_tensor(signed))
    invalid = (signed != 0) & (signed.abs() != 1)
    if invalid.any():
        raise ValueError(
            "expected signed labels of 1 (present), -1 (absent) or 0 (difficult), got "
            f"{signed[invalid][0].item():g} at {tuple(invalid.nonzero()[0].tolist())}"
        )
    return signed.clamp(min=0).masked_fill(signed == 0, ignore_index)
