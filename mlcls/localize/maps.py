"""The size and the range of maps."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from mlcls.metrics.regions import is_flat


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear resizing, which also takes maps for no class."""
    if maps.numel() == 0:
        return maps.new_zeros(*maps.shape[:2], *size)
    return F.interpolate(maps, tuple(size), mode="bilinear")


def extremes(maps: Tensor) -> tuple[Tensor, Tensor]:
    return maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)


def to_unit_range(maps: Tensor, like: Tensor | None = None) -> Tensor:
    """Stretch each map in place, so that it, or `like`, runs from 0 to 1. A flat one becomes 0."""
    low, high = extremes(maps if like is None else like)
    return maps.sub_(low).div_((high - low).masked_fill(is_flat(low, high), math.inf))
