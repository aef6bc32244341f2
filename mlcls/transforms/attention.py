"""Views guided by attention, from WS-DAN (Hu et al. 2019) and CAL (Rao et al., ICCV 2021)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls.transforms.base import as_range, centres, check_images, uniform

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
        attention: `(B, M, h, w)`, which may be class maps. Negative values count as zero. Where an
            image's maps have no positive value at all, each is measured from its own minimum.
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
    heat = _drawn_map(images, attention, generator)
    crops, box = _crop(images, heat, _drawn_threshold(threshold, images, generator), padding)
    return (crops, torch.cat(box, dim=1)) if return_boxes else crops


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
    maps = at_least_float32(attention.detach())
    mean = torch.where(_has_positive(maps), maps.relu(), maps).mean(1, keepdim=True)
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
    heat = _drawn_map(images, attention, generator)
    erased, kept = _erase(images, heat, _drawn_threshold(threshold, images, generator))
    return (erased, kept == 0) if return_masks else erased


def attention_crop_and_erase(
    images: Tensor,
    attention: Tensor,
    *,
    crop_threshold: Threshold = (0.4, 0.6),
    erase_threshold: Threshold = (0.2, 0.5),
    padding: float = 0.1,
    generator: Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """Both views of one drawn map, as the interventional paper has them: a part, and the rest.

    Calling `attention_crop` and `attention_erase` draws a map for each, as WS-DAN and CAL do. The
    arguments are theirs.

    Returns:
        The crops and the erased images, each `(B, C, H, W)`, without gradient.

    Examples:
        >>> import torch
        >>> from mlcls.transforms import attention_crop_and_erase
        >>> images, attention = torch.rand(2, 3, 64, 64), torch.rand(2, 32, 4, 4)
        >>> torch.cat(attention_crop_and_erase(images, attention)).shape
        torch.Size([4, 3, 64, 64])
    """
    heat = _drawn_map(images, attention, generator)
    crops, _ = _crop(images, heat, _drawn_threshold(crop_threshold, images, generator), padding)
    erased, _ = _erase(images, heat, _drawn_threshold(erase_threshold, images, generator))
    return crops, erased


def _check(images: Tensor, attention: Tensor) -> None:
    check_images(images)
    hint = "pass the head's `attention` or `maps` for these images"
    check_shape("attention", attention, images.shape[0], "M", "h", "w", hint=hint)


def _has_positive(maps: Tensor) -> Tensor:
    return maps.amax((1, 2, 3), keepdim=True) > 0


def _drawn_map(images: Tensor, attention: Tensor, generator: Generator | None) -> Tensor:
    """One map for each image, at its size and nowhere negative: (B, H, W)."""
    _check(images, attention)
    maps = at_least_float32(attention.detach())
    maps = (maps - maps.amin((2, 3), keepdim=True).masked_fill_(_has_positive(maps), 0)).relu_()
    cumulative = maps.sum((2, 3)).sqrt().cumsum(1)
    total = cumulative[:, -1:]
    if maps.shape[1] > 1:
        # By the inverse distribution function, since torch.multinomial refuses all-zero weights.
        chosen = (cumulative[:, :-1] <= uniform(0, 1, images, generator)[:, None] * total).sum(1)
        maps = maps.gather(1, chosen[:, None, None, None].expand(-1, 1, *maps.shape[2:]))
    # An overflow under a gradient scaler must not stop the run: such an image is left alone.
    maps = torch.where(total[..., None, None] < torch.inf, maps, 0)
    return F.interpolate(maps, images.shape[2:], mode="bilinear")[:, 0]


def _drawn_threshold(threshold: Threshold, images: Tensor, generator: Generator | None) -> Tensor:
    """Each image's θ, as (B, 1)."""
    bounds = as_range(threshold)
    if len(bounds) != 2 or not 0 <= bounds[0] <= bounds[1] <= 1:
        raise ValueError(
            f"expected threshold in [0, 1], or a range (low, high) within it, got {threshold!r}; "
            "it is a fraction of the map's maximum"
        )
    return uniform(bounds[0], bounds[1], images, generator)[:, None]


def _erase(images: Tensor, heat: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
    """The erased images, and 1 where a pixel is kept. This uses up `heat`."""
    peak = heat.amax((1, 2))[:, None]
    level = (theta * peak).masked_fill_(peak == 0, torch.inf)
    kept = heat.lt_(level[..., None])[:, None]  # as floats, which multiply fastest
    return images.detach() * kept.to(images.dtype), kept


def _crop(
    images: Tensor, heat: Tensor, theta: Tensor, padding: float
) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Each box, enlarged as `F.interpolate` would, and its four sides, each (B, 1)."""
    if not 0 <= padding <= 1:
        raise ValueError(
            f"expected padding in [0, 1], got {padding!r}; it is a fraction of the image's side"
        )
    wide = at_least_float32(images.detach())
    left, right = _extent(heat.amax(1), theta, padding)
    top, bottom = _extent(heat.amax(2), theta, padding)
    width, height = right - left, bottom - top
    x = _positions(left, width, centres(images.shape[3], wide))
    y = _positions(top, height, centres(images.shape[2], wide))
    grid = torch.stack(torch.broadcast_tensors(x[:, None], y[:, :, None]), dim=-1)
    crops = F.grid_sample(wide, grid, align_corners=False).to(images.dtype)
    # Sampling rounds the positions, but a box around the whole image must give it back exactly.
    # This also restores the images' memory format.
    whole = width * height == images.shape[2] * images.shape[3]
    return torch.where(whole[..., None, None], images.detach(), crops), (left, top, right, bottom)


def _extent(profile: Tensor, theta: Tensor, padding: float) -> tuple[Tensor, Tensor]:
    """The padded span in which a map's maxima along one axis, (B, size), reach θ·max."""
    size = profile.shape[1]
    peak, at_peak = profile.max(1, keepdim=True)
    inside = torch.arange(size, device=profile.device).where(profile >= theta * peak, at_peak)
    first, last = inside.aminmax(dim=1, keepdim=True)
    margin = round(padding * size)
    return (first - margin).clamp_min(0), (last + (margin + 1)).clamp_max(size)


def _positions(start: Tensor, length: Tensor, pixels: Tensor) -> Tensor:
    """Where each output pixel samples its box. Both run from −1 to 1 across their image."""
    in_box = (pixels * length).clamp(1 - length, length - 1)  # no further than its outer pixels
    return (in_box + length).add(start, alpha=2) / pixels.shape[0] - 1
