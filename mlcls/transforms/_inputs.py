"""What the transforms take in: batches of images, ranges of values and random draws."""

import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import to_device


def check_images(images: Tensor) -> None:
    """Require a batch that can be interpolated."""
    check_shape("images", images, "B", "C", "H", "W", hint="pass a batch, such as image[None]")
    if not images.is_floating_point():
        raise TypeError(
            f"expected floating-point images, got {images.dtype}; convert and normalise them first"
        )


def as_range(value: float | tuple[float, float]) -> tuple[float, ...]:
    """A number is the range that holds nothing else."""
    return tuple(value) if isinstance(value, (tuple, list)) else (value, value)


def uniform(low: float, high: float, batch: Tensor, generator: torch.Generator | None) -> Tensor:
    """One float32 draw per image, on the batch's device wherever the generator lives."""
    shape = batch.shape[:1]
    if low == high:
        return batch.new_full(shape, low, dtype=torch.float32)
    device = batch.device if generator is None else generator.device
    draws = torch.empty(shape, dtype=torch.float32, device=device)
    return to_device(draws.uniform_(low, high, generator=generator), batch.device)
