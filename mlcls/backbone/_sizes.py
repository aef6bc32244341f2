"""Image sizes, and the note of the size at which a backbone last trained.

A CNN takes any size without a word, so only this note tells that it would predict at a wrong one.
It is a buffer of three integers: the height, the width, and their distance from the backbone's own.
Some averages of weights take in the buffers too. Sides could then blend into the right ones, but a
distance stays zero only if every pass had the right size.
"""

import torch
from torch import Tensor

from mlcls._checks import check_sizes

Size = tuple[int, int]

SIZE_NOTE = "training_size"
# Fine enough to keep a small share in an average, while compiled code can count in 32 bits.
_PIXEL = 2**17


def height_and_width(img_size: int | Size) -> Size:
    sides = img_size if isinstance(img_size, tuple | list) else (img_size, img_size)
    if len(sides) != 2:
        raise ValueError(f"expected img_size to be a side or (height, width), got {img_size!r}")
    for side in sides:
        check_sizes(img_size=side)
    return int(sides[0]), int(sides[1])


def new_note(own: Size, device: torch.device | None = None) -> Tensor:
    return torch.tensor([own[0] * _PIXEL, own[1] * _PIXEL, 0], device=device)


def write_note(note: Tensor, size: Size, own: Size) -> None:
    distance = abs(size[0] - own[0]) + abs(size[1] - own[1])
    for place, pixels in enumerate((*size, distance)):
        note[place].fill_(pixels * _PIXEL)  # A copy from the host would wait for the GPU.


def other_size(note: Tensor, own: Size) -> Size | None:
    """The noted size, unless it is the backbone's own. That of an average can be a blend."""
    if note.is_meta:
        return None
    height, width, distance = note.tolist()
    size = round(height / _PIXEL), round(width / _PIXEL)
    # Rounding makes an average of equal sides drift a little.
    is_own = all(abs(noted - side) <= side / 100 for noted, side in zip(size, own, strict=True))
    return None if is_own and not distance else size


def is_traced() -> bool:
    """Whether this pass becomes a function without state, in which nothing can be noted."""
    # In torch 2.11 and before, `is_exporting` also holds under `torch.compile`.
    exports = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
    return exports or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
