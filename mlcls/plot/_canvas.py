"""Empty figures, and label names as plain text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mlcls._checks import checked_class_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Without these, matplotlib reads "$5 or $10" as a formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> Figure:
    """A figure of this size in inches, of which pyplot knows nothing."""
    from mlcls.plot._figure import NotebookFigure

    return NotebookFigure(figsize=(width, height), layout="constrained")


def names_or_numbers(class_names: Sequence[str] | None, count: int) -> list[str]:
    """One name per class, by default its index."""
    names = None if class_names is None else checked_class_names(class_names, count, to_show=True)
    return names_of(range(count), names)


def names_of(classes: Sequence[int], class_names: Sequence[str] | None) -> list[str]:
    """The names of some classes, by default their indices."""
    if class_names is None:
        return [f"class {k}" for k in classes]
    names = checked_class_names(class_names, to_show=True)
    if (last := max(classes, default=-1)) >= len(names):
        raise ValueError(f"expected a name for class {last}, got {len(names)} class_names")
    return [names[k] for k in classes]


def shortened(name: str, length: int) -> str:
    """One line that keeps both ends of a long name, since similar names differ at either."""
    name = " ".join(name.split())
    half = length // 2
    return name if len(name) <= length else f"{name[:half]}…{name[1 - half :]}"
