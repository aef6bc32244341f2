"""Snapping maps to the edges of their images."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls._precision import at_least_float32, autocast_off
from mlcls.localize.fusion import extremes, resized, to_unit_range

MAX_COLOURS = 4


@torch.no_grad()
def refine(
    maps: Tensor,
    images: Tensor,
    *,
    iterations: int = 10,
    dilations: Sequence[int] = (1, 2, 4, 8, 12, 24),
) -> Tensor:
    """Spread each map among neighbouring pixels of like colour, so that it ends at edges.

    Araslanov and Roth, "Single-Stage Semantic Segmentation from Image Labels", CVPR 2020 (PAMR).

        α[i,j] = softmax_j(−mean_c |I[c,i] − I[c,j]| / (0.1·σ[c,i]))
        M[i]  ← Σ_j α[i,j]·M[j]

    j runs over pixel i's 8 neighbours at each dilation, and σ is the image's standard deviation
    over those 3×3 windows. Beyond the border, the border repeats. There is nothing to train, and
    the result is the same however the images are normalised.

    Averaging lowers peaks, most of all those of small objects. So, unlike in the paper, each map is
    then stretched back to the range that it had, and a threshold keeps its meaning.

    Args:
        maps: (B, K, h, w), such as those of `class_maps`. They are first resized to the images.
        images: (B, C, H, W), with any number of channels, as floats or bytes.
        iterations: How often to average.
        dilations: How far away the neighbours are, in pixels. The default suits images of a few
            hundred pixels.

    Returns:
        (B, K, H, W), on the maps' device and in at least float32.

    Examples:
        >>> import torch
        >>> image = torch.zeros(1, 3, 32, 32)
        >>> image[..., 8:24, 8:24] = 1
        >>> blob = torch.tensor([0.0, 1, 1, 0]).outer(torch.tensor([0.0, 1, 1, 0]))
        >>> torch.equal(refine(blob[None, None], image) > 0.5, image[:, :1] == 1)
        True
    """
    check_shape("maps", maps, "B", "K", "h", "w", hint="pass one map per image and class")
    check_shape("images", images, len(maps), "C", "H", "W", hint="pass the maps' own images")
    if images.shape[3] == 3 < images.shape[2] and images.shape[1] > MAX_COLOURS:
        raise ValueError(
            f"expected images of shape (B, C, H, W), got {tuple(images.shape)}; this looks "
            "channels-last"
        )
    check_sizes(iterations=iterations)
    if not isinstance(dilations, Iterable) or not (dilations := list(dilations)):
        raise ValueError(f"expected a list of dilations, such as (1, 2, 4), got {dilations!r}")
    for dilation in dilations:
        check_sizes(dilation=dilation)
    with autocast_off(maps):
        maps = resized(at_least_float32(maps), images.shape[2:])
        if maps.numel() == 0:
            return maps
        low, high = extremes(maps)
        weights = _affinities(images.to(maps).contiguous(), dilations)
        for _ in range(iterations):
            mean = torch.zeros_like(maps)
            for weight, neighbour in zip(weights, _neighbours(maps, dilations), strict=True):
                mean.addcmul_(weight, neighbour)
            maps = mean
        return low.lerp(high, to_unit_range(maps))


def _affinities(images: Tensor, dilations: Sequence[int]) -> Tensor:
    """α, as (neighbours, B, 1, H, W)."""
    neighbours = list(_neighbours(images, dilations))
    total, squares = torch.zeros_like(images), torch.zeros_like(images)
    for neighbour in neighbours:
        # Differences from the centre have the same deviation, and do not cancel in rounding.
        difference = neighbour - images
        total += difference
        squares.addcmul_(difference, difference)
    count = 9 * len(dilations)
    deviation = ((squares - total**2 / count) / (count - 1)).sqrt()
    scale = (0.1 * deviation).where(deviation > 0, 1)
    distances = [((other - images).abs() / scale).mean(1, keepdim=True) for other in neighbours]
    return torch.stack(distances).neg_().softmax(0)


def _neighbours(values: Tensor, dilations: Sequence[int]) -> Iterator[Tensor]:
    """Views of the values, shifted to each neighbour in turn."""
    height, width = values.shape[2:]
    reach = min(max(dilations), max(height, width))  # further out there is only more border
    padded = F.pad(values, [reach] * 4, mode="replicate")
    for dilation, down, right in product(dilations, (-1, 0, 1), (-1, 0, 1)):
        if down or right:
            top, left = (reach + step * min(dilation, reach) for step in (down, right))
            yield padded[..., top : top + height, left : left + width]
