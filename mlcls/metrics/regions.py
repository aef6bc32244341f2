"""The connected regions of a map above many thresholds at once.

Labelling the pixels once per threshold would spend most of its time inside regions. Here a node of
the graph is a run, a stretch of one row above one threshold, and one call of SciPy joins them all.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

RUNS_AT_ONCE = 2**20
# A few roundings of float32, such as resizing leaves on a constant.
FLAT = 2e-6

Extreme = TypeVar("Extreme", Tensor, np.floating)


class Regions(NamedTuple):
    level: np.ndarray  # the index of each region's threshold
    corners: np.ndarray  # its x1, y1, x2, y2
    has_peak: np.ndarray  # whether it holds the map's highest pixel
    run_regions: np.ndarray  # the region of each run, by threshold and then in reading order
    run_lengths: np.ndarray


def check_threshold(threshold: float) -> None:
    if not (hasattr(threshold, "__float__") and 0 <= threshold < 1):
        raise ValueError(
            f"expected a threshold of at least 0 and below 1, such as 0.3, got {threshold!r}; "
            "it applies to maps in [0, 1]"
        )


def is_flat(low: Extreme, high: Extreme) -> Any:
    """Whether a map with this minimum and maximum points nowhere."""
    return high - low <= FLAT * abs(high)


def require_scipy() -> Any:
    try:
        import scipy
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'boxes need SciPy; install the localize extra: pip install "mlcls[localize]"',
            name=error.name,
        ) from error
    return scipy


def regions(values: np.ndarray, thresholds: np.ndarray) -> Iterator[Regions]:
    """The 8-connected regions of an (H, W) map above each of up to 127 rising thresholds."""
    if values.size == 0 or is_flat(values.min(), values.max()):
        return
    # How many thresholds each pixel exceeds. A border of zeros ends the runs.
    heights = np.pad(np.searchsorted(thresholds.astype(values.dtype), values).astype(np.int8), 1)
    row, column = divmod(int(values.argmax()), values.shape[1])
    peak = (row + 1) * heights.shape[1] + column + 1
    num_runs = np.abs(np.diff(heights.ravel())).sum() // 2
    # A large, noisy map takes its thresholds in several lots, to bound the memory.
    num_lots = min(1 + num_runs // RUNS_AT_ONCE, len(thresholds))
    for levels in np.array_split(np.arange(len(thresholds)), num_lots):
        yield _join_runs(heights.clip(int(levels[0]), int(levels[-1]) + 1), peak)


def _join_runs(heights: np.ndarray, peak: int) -> Regions:
    sparse, width = require_scipy().sparse, heights.shape[1]
    starts, ends = _runs(heights.ravel())
    # The runs of the next row that touch a run, even at a corner, follow one another.
    first = np.searchsorted(ends, starts + width)
    counts = np.searchsorted(starts, ends + width, side="right") - first
    edges = np.ones(counts.sum()), _ranges(first, counts), np.r_[0, counts.cumsum()]
    graph = sparse.csr_matrix(edges, shape=(len(starts), len(starts)))
    num_regions, region = sparse.csgraph.connected_components(graph, directed=False)

    def over_runs(extreme: np.ufunc, values: np.ndarray) -> np.ndarray:
        result = np.empty(num_regions, values.dtype)
        result[region] = values
        extreme.at(result, region, values)
        return result

    level, first_pixel = np.divmod(over_runs(np.minimum, starts), heights.size)
    last_pixel = over_runs(np.maximum, starts) % heights.size
    column = starts % width
    left, right = over_runs(np.minimum, column), over_runs(np.maximum, column + ends - starts)
    corners = np.stack([left, first_pixel // width, right, last_pixel // width + 1], axis=1)
    # The peak exceeds every threshold that anything exceeds, so it is in a run at each level.
    has_peak = region[np.searchsorted(ends, level * heights.size + peak)] == np.arange(num_regions)
    return Regions(level, corners - 1, has_peak, region, ends - starts)  # less the border


def _runs(heights: np.ndarray) -> list[np.ndarray]:
    """Where runs start and end, as rising positions in a stack of one mask per threshold."""
    steps = np.diff(heights)
    sides = []
    for before in (np.flatnonzero(steps > 0), np.flatnonzero(steps < 0)):
        crossed = np.abs(steps[before]).astype(np.int64)
        levels = _ranges(np.minimum(heights[before], heights[before + 1]), crossed)
        sides.append(np.sort(levels * heights.size + np.repeat(before + 1, crossed)))
    return sides


def _ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`range(start, start + count)` for each pair, end to end."""
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
