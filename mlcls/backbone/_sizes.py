"""Image sizes: the one that a backbone was built for, and those that it has really been given."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch

from mlcls._checks import check_sizes

Size = tuple[int, int]


def height_and_width(img_size: int | Size) -> Size:
    sides = img_size if isinstance(img_size, tuple | list) else (img_size, img_size)
    if len(sides) != 2:
        raise ValueError(f"expected img_size to be a side or (height, width), got {img_size!r}")
    for side in sides:
        check_sizes(img_size=side)
    return int(sides[0]), int(sides[1])


class SizesSeen:
    """A CNN takes any size without a word, so only this tells that `input_size` is out of date.

    Args:
        chosen: Whether `input_size` is the user's choice, and not just the model's default.
    """

    def __init__(self, chosen: bool) -> None:
        self.chosen = chosen
        self.eager: set[tuple[bool, Size]] = set()
        self.compiled: tuple[bool, Size] | None = None

    def add(self, height: int, width: int, training: bool) -> None:
        if torch.compiler.is_dynamo_compiling():  # Hashing a size would tie the graph to it.
            if training:
                self.compiled = training, (height, width)
        elif not torch.compiler.is_exporting() and type(height) is type(width) is int:  # no tracer
            self.eager.add((training, (height, width)))

    def instead_of(self, size: Size) -> list[Size]:
        """The sizes in use, if this one is not among them."""
        seen = self.eager | ({self.compiled} if self.compiled else set())
        sizes = {size for _, size in seen}
        if not self.chosen:  # one look at the default size does not make it the right one
            sizes = {size for training, size in seen if training} or sizes
        return [] if size in sizes else sorted(sizes)

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        before = deepcopy(vars(self))
        try:
            yield
        finally:
            vars(self).update(before)
