"""Empty figures, and label names as plain text."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Without these, matplotlib reads "$5 or $10" as a formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> Figure:
    """A figure of this size in inches, of which pyplot knows nothing."""
    from mlcls.plot._figure import NotebookFigure

    return NotebookFigure(figsize=(width, height), layout="constrained")


def class_names(names: Sequence[str] | None, count: int) -> list[str]:
    """One name per class, by default its index."""
    if names is None:
        return [f"class {index}" for index in range(count)]
    if isinstance(names, str | Set | Mapping):
        raise TypeError(
            f"expected names to be a list of strings in class order, got {type(names).__name__}"
        )
    if len(names) != count:
        raise ValueError(f"expected {count} names, one per class in order, got {len(names)}")
    return [str(name) for name in names]


def shortened(name: str, length: int) -> str:
    """One line that keeps both ends of a long name, since similar names differ at either."""
    name = " ".join(name.split())
    half = length // 2
    return name if len(name) <= length else f"{name[:half]}…{name[1 - half :]}"
