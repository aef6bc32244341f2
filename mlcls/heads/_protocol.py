"""What the rest of the package may assume of a head, for type checkers."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

# A map (B, D, H, W), an embedding (B, E), or several stages from shallow to deep.
Features = Tensor | Sequence[Tensor]


class HeadOutput(Protocol):
    """A named tuple of batch-first tensors, of which the first is `logits`, of shape (B, K)."""

    @property
    def logits(self) -> Tensor: ...


class Head(Protocol):
    """A module from a backbone's features to logits. `check_head` tests the rest of its duties."""

    training: bool

    def __call__(self, features: Features, /) -> HeadOutput: ...
