"""Views guided by attention, from WS-DAN (Hu et al. 2019) and CAL (Rao et al., ICCV 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls.transforms._inputs import as_range, check_images, uniform

Threshold = float | tuple[float, float]


def attention_crop(
    images: Tensor,
    attention: Tensor,
    *,
    threshold: Threshold = (0.4, 0.6),
    padding: float = 0.1,
    generator: Generator | None = None,
    return_boxes: bool = False,
) -> Any:
    """Zoom in on one attended part of each image.

    For each image, one map is drawn with probability ∝ sqrt(Σ_n A[m,n]) and enlarged bilinearly
    to the image. The box of {map ≥ θ·max} is padded, cut out and resized to the image's size.
    An image whose attention is empty or not finite comes back unchanged.

    Args:
        images: `(B, C, H, W)`.
        attention: `(B, M, h, w)`. Negative values count as zero.
        threshold: The range from which each image draws θ, or one value.
        padding: The margin on each side of the box, as a fraction of the image's side.
        generator: The source of randomness, on any device. By default, torch's own.
        return_boxes: Also return the boxes, as `(B, 4)` integer pixels: left, top, right and
            bottom, the last two exclusive.

    Returns:
        The crops, `(B, C, H, W)`, without gradient.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import attention_crop
        >>> images, attention = torch.rand(1, 3, 40, 40), torch.zeros(1, 1, 4, 4)
        >>> attention[0, 0, 1, 2] = 1
        >>> crops, boxes = attention_crop(images, attention, threshold=0.5, return_boxes=True)
        >>> crops.shape, boxes
        (torch.Size([1, 3, 40, 40]), tensor([[16,  6, 34, 24]]))
    """
    if not 0 <= padding <= 1:
        raise ValueError(
            f"expected padding in [0, 1], got {padding!r}; it is a fraction of the image's side"
        )
    heat, theta = _draw(images, attention, threshold, generator)
    left, right = _extent(heat.amax(1), theta, padding)
    top, bottom = _extent(heat.amax(2), theta, padding)
    boxes = torch.stack([left, top, right, bottom], dim=1)
    crops = _resized_crops(images.detach(), boxes)
    return (crops, boxes) if return_boxes else crops


def mean_attention_crop(
    images: Tensor, attention: Tensor, *, threshold: float = 0.1, padding: float = 0.05
) -> Tensor:
    """The crop for test time: the whole object, from the mean of the maps, with nothing drawn.

    Average the predictions for the image and for this crop. The arguments and the result are those
    of `attention_crop`.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import mean_attention_crop
        >>> mean_attention_crop(torch.rand(2, 3, 64, 96), torch.rand(2, 32, 4, 6)).shape
        torch.Size([2, 3, 64, 96])
    """
    _check(images, attention)
    mean = at_least_float32(attention).clamp_min(0).mean(1, keepdim=True)
    return attention_crop(images, mean, threshold=threshold, padding=padding)


def attention_erase(
    images: Tensor,
    attention: Tensor,
    *,
    threshold: Threshold = (0.2, 0.5),
    generator: Generator | None = None,
    return_masks: bool = False,
) -> Any:
    """Hide one attended part of each image, so that the network has to find others.

    A map is drawn and enlarged as in `attention_crop`, and the image is set to zero where
    map ≥ θ·max. An image whose attention is empty or not finite comes back unchanged. The other
    arguments are those of `attention_crop` too.

    Args:
        images: `(B, C, H, W)`. If they are normalised, zero is the mean colour.
        return_masks: Also return `(B, 1, H, W)` booleans, true where pixels were erased.

    Returns:
        The erased images, `(B, C, H, W)`, without gradient.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import attention_erase
        >>> attention_erase(torch.ones(1, 1, 1, 4), torch.tensor([[[[0.0, 9.0, 1.0, 0.0]]]]))
        tensor([[[[1., 0., 1., 1.]]]])
    """
    heat, theta = _draw(images, attention, threshold, generator)
    peak = heat.amax((1, 2))
    level = torch.where(peak > 0, theta * peak, torch.inf)
    kept = heat.lt_(level[:, None, None])[:, None]  # as floats, which multiply fastest
    erased = images.detach() * kept.to(images.dtype)
    return (erased, kept == 0) if return_masks else erased


def _check(images: Tensor, attention: Tensor) -> None:
    check_images(images)
    hint = "pass the head's `attention` for these images"
    check_shape("attention", attention, images.shape[0], "M", "h", "w", hint=hint)


def _draw(
    images: Tensor, attention: Tensor, threshold: Threshold, generator: Generator | None
) -> tuple[Tensor, Tensor]:
    """For each image, one map at the image's size, (B, H, W), and its θ, (B,)."""
    _check(images, attention)
    bounds = as_range(threshold)
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] <= 1:
        raise ValueError(
            f"expected threshold in [0, 1], or a range (low, high) within it, got {threshold!r}; "
            "it is a fraction of the map's maximum"
        )
    maps = at_least_float32(attention.detach()).clamp_min(0)
    # An overflow under a gradient scaler must not stop the run: such an image is left alone.
    maps = torch.where(maps.sum((1, 2, 3), keepdim=True).isfinite(), maps, 0)
    if maps.shape[1] > 1:
        # By the inverse distribution function, since torch.multinomial refuses all-zero weights.
        cumulative = maps.sum((2, 3)).sqrt().cumsum(1)
        point = uniform(0, 1, images, generator)[:, None] * cumulative[:, -1:]
        chosen = (cumulative[:, :-1] <= point).sum(1)
        maps = maps.gather(1, chosen[:, None, None, None].expand(-1, 1, *maps.shape[2:]))
    heat = F.interpolate(maps, images.shape[2:], mode="bilinear")[:, 0]
    return heat, uniform(bounds[0], bounds[1], images, generator)


def _extent(profile: Tensor, theta: Tensor, padding: float) -> tuple[Tensor, Tensor]:
    """The padded span in which a map's maxima along one axis, (B, size), reach θ·max."""
    size = profile.shape[1]
    inside = profile >= theta[:, None] * profile.amax(1, keepdim=True)
    position = torch.arange(size, device=profile.device)
    start = torch.where(inside, position, size).amin(1)
    stop = torch.where(inside, position + 1, 0).amax(1)
    margin = round(padding * size)
    return (start - margin).clamp_min(0), (stop + margin).clamp_max(size)


def _resized_crops(images: Tensor, boxes: Tensor) -> Tensor:
    """Each box, enlarged to the image's size as `F.interpolate` would, all on the device."""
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
