"""The connected regions of a map above a threshold."""

from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

# A few roundings of float32, such as resizing leaves on a constant.
FLAT = 2e-6

Extreme = TypeVar("Extreme", Tensor, np.floating)


class Regions(NamedTuple):
    corners: np.ndarray  # (n, 4): x1, y1, x2, y2
    values: np.ndarray  # the part of the map that holds all regions
    numbers: np.ndarray  # for each pixel of that part its region, counted from 1, or else 0


def check_threshold(threshold: float) -> None:
    if not (hasattr(threshold, "__float__") and 0 <= threshold < 1):
        raise ValueError(
            f"expected a threshold of at least 0 and below 1, such as 0.3, got {threshold!r}; "
            "it applies to maps in [0, 1]"
        )


def is_flat(low: Extreme, high: Extreme) -> Any:
    """Whether a map with this minimum and maximum points nowhere."""
    return high - low <= FLAT * abs(high)


def require_scipy() -> ModuleType:
    try:
        import scipy.ndimage
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'boxes need SciPy; install the localize extra: pip install "mlcls[localize]"',
            name=error.name,
        ) from error
    return scipy


def regions(values: np.ndarray, thresholds: np.ndarray) -> Iterator[Regions]:
    """The 8-connected regions of an (H, W) map above each rising threshold, while there are any."""
    if values.size == 0 or is_flat(values.min(), values.max()):
        return
    ndimage, origin = require_scipy().ndimage, np.zeros(2, np.int64)
    for threshold in thresholds.astype(values.dtype):
        numbers, count = ndimage.label(values > threshold, np.ones((3, 3)))
        if count == 0:
            return
        spans = ndimage.find_objects(numbers, count)
        corners = np.array([(x.start, y.start, x.stop, y.stop) for y, x in spans])
        yield Regions(corners + np.tile(origin, 2), values, numbers)
        # The regions of a higher threshold lie within these.
        (left, top), (right, bottom) = corners[:, :2].min(0), corners[:, 2:].max(0)
        values, origin = values[top:bottom, left:right], origin + np.array([left, top])
