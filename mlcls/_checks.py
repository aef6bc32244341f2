"""Checks of shapes and options. Errors say what was expected, what came and the likely fix."""

import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from os import PathLike

import numpy as np
from torch import Tensor


def check_shape(name: str, tensor: Tensor, *shape: int | str, hint: str = "") -> None:
    """Require a tensor of this shape, in which a string stands for an axis of any size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(
            f"expected {name} to be a tensor, got {type(tensor).__name__}{_to_tensor_hint(tensor)}"
        )
    if tensor.ndim != len(shape) or any(
        not isinstance(wanted, str) and wanted != size
        for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        expected = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
        raise ValueError(
            f"expected {name} of shape ({expected}), got {tuple(tensor.shape)}"
            + (f"; {hint}" if hint else "")
        )


def _to_tensor_hint(value: object) -> str:
    if fields := getattr(value, "_fields", None):
        return f"; pass one of its fields: {', '.join(fields)}"
    return "; convert it with torch.from_numpy" if isinstance(value, np.ndarray) else ""


def check_features(features: Tensor, channels: int) -> None:
    """Require a (B, channels, H, W) map, and recognise what backbones often give instead."""
    hint = "pass one feature map"
    if isinstance(features, Tensor):
        if features.ndim == 2:
            hint = "these look pooled; pass the map before the pooling"
        elif features.ndim == 3:
            hint = "add the batch axis or, for tokens, let mlcls.Backbone put them on their grid"
        elif features.ndim == 4 and features.shape[1] != channels:
            last = features.shape[-1] == channels
            hint = "this looks channels-last" if last else "build it with the backbone's width"
    check_shape("features", features, "B", channels, "H", "W", hint=hint)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Require one of the named choices, and suggest the nearest."""
    if value not in choices:
        spellings = {choice.lower(): choice for choice in choices}
        nearest = get_close_matches(str(value).lower(), spellings, n=1)
        raise ValueError(
            f"expected {name} to be one of {', '.join(map(repr, choices))}, got {value!r}"
            + (f"; did you mean {spellings[nearest[0]]!r}?" if nearest else "")
        )


def check_sizes(**sizes: int) -> None:
    """Require widths and counts to be positive integers."""
    for name, size in sizes.items():
        if isinstance(size, bool) or not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"expected {name} to be a positive integer, got {size!r}")


def nfc(text: str) -> str:
    """The one spelling in which names are kept: macOS writes "é" as two code points, others one."""
    return unicodedata.normalize("NFC", text)


def checked_class_names(
    class_names: Iterable[object],
    num_classes: int | None = None,
    *,
    to_show: bool = False,
    to_look_up: bool = False,
) -> list[str]:
    """Require strings in a definite order, one for each class if their number is known.

    They come back in NFC. Names `to_show` may be anything that prints. Names `to_look_up` must be
    distinct and not blank.
    """
    unordered = str | bytes | PathLike | set | frozenset | Mapping
    if isinstance(class_names, unordered) or not isinstance(class_names, Iterable):
        raise TypeError(
            "expected class_names to be a list of strings in class order, got "
            f"{type(class_names).__name__}"
        )
    given = list(class_names)
    if not to_show and (others := [name for name in given if not isinstance(name, str)]):
        raise TypeError(
            f"expected class_names to be a list of strings, got {others[0]!r} among them; "
            "convert them with str"
        )
    names = [nfc(str(name)) for name in given]  # NumPy's strings would print as np.str_('cat').
    if num_classes not in (None, len(names)):
        raise ValueError(f"expected {num_classes} class_names, one per class, got {len(names)}")
    if to_look_up:
        if not names:
            raise ValueError("expected at least one name, got none")
        if blank := [name for name in names if not name.strip()]:
            raise ValueError(f"expected names to hold text, got {blank[0]!r}; drop the blank ones")
        if repeats := repeated(names):
            raise ValueError(f"expected distinct names, got {repeats} more than once")
    return names


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]
