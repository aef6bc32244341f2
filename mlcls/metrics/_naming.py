"""Warnings that say which classes they are about."""

import warnings
from collections.abc import Sequence

import numpy as np

MOST_NAMED = 20


def warn_of_classes(
    concerned: np.ndarray, class_names: Sequence[str] | None, problem: str, outcome: str
) -> None:
    """Warn the caller of a public function about the classes marked in a (K,) mask, if any."""
    classes = np.flatnonzero(concerned)
    if len(classes) == 0:
        return
    named = [
        f"{k}" if class_names is None else f"{k} ({class_names[k]!r})" for k in classes[:MOST_NAMED]
    ]
    rest = f" and {len(classes) - MOST_NAMED:,} more" if len(classes) > MOST_NAMED else ""
    noun = "class" if len(classes) == 1 else "classes"
    warnings.warn(f"{problem} for {noun} {', '.join(named)}{rest}; {outcome}", stacklevel=3)
