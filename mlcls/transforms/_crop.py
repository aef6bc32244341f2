"""Cut a different box out of every image and resize it, without reading the boxes on the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._precision import at_least_float32


def resized_crops(images: Tensor, boxes: Tensor) -> Tensor:
    """Each box, enlarged to the image's size as bilinear `F.interpolate` would."""
    wide = at_least_float32(images)
    height, width = images.shape[2:]
    left, top, right, bottom = boxes.to(wide.dtype).unbind(1)
    x, y = _positions(left, right, width)[:, None], _positions(top, bottom, height)[:, :, None]
    grid = torch.stack(torch.broadcast_tensors(x, y), dim=-1)
    crops = F.grid_sample(wide, grid, align_corners=False)
    # Sampling rounds the positions, but a box around the whole image must give it back exactly.
    whole = (right - left == width) & (bottom - top == height)
    crops.lerp_(wide, whole.to(wide.dtype)[:, None, None, None])
    if images.is_contiguous(memory_format=torch.channels_last):
        return crops.to(images.dtype, memory_format=torch.channels_last)
    return crops.to(images.dtype)


def _positions(start: Tensor, stop: Tensor, size: int) -> Tensor:
    """Where each of `size` output pixels samples its box, from −1 to 1 across the image."""
    start, stop = start[:, None], stop[:, None]
    centres = (torch.arange(size, dtype=start.dtype, device=start.device) + 0.5) / size
    pixels = (start + centres * (stop - start)).clamp(start + 0.5, stop - 0.5)
    return 2 * pixels / size - 1
