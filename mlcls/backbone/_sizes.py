"""Image sizes: the one that a backbone was built for, and those that it has really been given."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import has_static_value

from mlcls._checks import check_sizes

Size = tuple[int, int]

_only_looking = ContextVar("only_looking", default=False)


def height_and_width(img_size: int | Size) -> Size:
    sides = img_size if isinstance(img_size, tuple | list) else (img_size, img_size)
    if len(sides) != 2:
        raise ValueError(f"expected img_size to be a side or (height, width), got {img_size!r}")
    for side in sides:
        check_sizes(img_size=side)
    return int(sides[0]), int(sides[1])


class SizesSeen:
    """A CNN takes any size without a word, so only this tells at which one it was trained.

    Args:
        chosen: Whether the user has stated a size, which then holds whatever is seen.
    """

    def __init__(self, chosen: bool) -> None:
        self.chosen = chosen
        self.eager: set[tuple[bool, Size]] = set()

    def add(self, height: int, width: int, training: bool) -> None:
        if torch.compiler.is_exporting():
            return
        if torch.compiler.is_dynamo_compiling():
            if training:  # Reading a set would tie the graph to it, so each graph has an attribute.
                static = has_static_value(height) and has_static_value(width)
                name = f"compiled_{height}_{width}" if static else "compiled"
                setattr(self, name, (True, (height, width)))
        elif type(height) is type(width) is int:  # and not a tracer's
            caches_features = not (torch.is_grad_enabled() or _only_looking.get())
            if training or caches_features:
                self.eager.add((training, (height, width)))

    def in_use(self, default: Size) -> list[Size]:
        """The sizes of training or, failing that, those at which features were taken for it."""
        compiled = [v for name, v in list(vars(self).items()) if name.startswith("compiled") and v]
        seen = [] if self.chosen else [*self.eager, *compiled]
        if trained := {size for training, size in seen if training}:
            return sorted(trained)
        cached = {size for _, size in seen}
        return sorted(cached) if cached and default not in cached else [default]


@contextmanager
def only_looking() -> Iterator[None]:
    """This thread's passes in eval mode say nothing of the size at which a model should predict."""
    token = _only_looking.set(True)
    try:
        yield
    finally:
        _only_looking.reset(token)


def features_for_head(trunk: nn.Module, images: Tensor, head_trains: bool) -> Tensor | list[Tensor]:
    """Run a trunk. Whether that is training or evaluation, only the head's mode tells."""
    if head_trains and isinstance(sizes := getattr(trunk, "_sizes_seen", None), SizesSeen):
        features = trunk(images)
        sizes.add(images.shape[2], images.shape[3], training=True)
        return features
    if head_trains or torch.compiler.is_compiling():
        return trunk(images)
    with only_looking():
        return trunk(images)
