"""Cut a different box out of every image and resize it, without reading the boxes on the host."""

import torch
from torch import Tensor

from mlcls._precision import at_least_float32


def resized_crops(images: Tensor, boxes: Tensor) -> Tensor:
    """Each box, enlarged to the image's size as bilinear `F.interpolate` would."""
    left, top, right, bottom = boxes.unbind(1)
    crops = at_least_float32(images)
    for axis, start, stop in ((2, top, bottom), (3, left, right)):
        shape = (-1, 1, images.shape[2], 1) if axis == 2 else (-1, 1, 1, images.shape[3])
        before, after, weight = (t.view(shape) for t in _taps(start, stop, crops, axis))
        first, second = (crops.gather(axis, i.expand_as(crops)) for i in (before, after))
        crops = first.lerp_(second, weight)
    return torch.empty_like(images).copy_(crops)


def _taps(start: Tensor, stop: Tensor, images: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """The two pixels that each output pixel lies between, and the second's weight: (B, size)."""
    size = images.shape[axis]
    start, length = start[:, None], (stop - start)[:, None]
    # Positions are integers in units of 1/(2·size) pixels, so a full box copies the image exactly.
    centres = 2 * torch.arange(size, device=images.device) + 1
    position = (centres * length - size).clamp_min(0)
    before = position // (2 * size)
    after = torch.minimum(before + 1, length - 1)
    return start + before, start + after, (position % (2 * size)).to(images.dtype) / (2 * size)
