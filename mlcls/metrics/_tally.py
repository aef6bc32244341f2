"""What the measures of localisation share: counts that add up, and the reading of maps."""

import numpy as np

from mlcls._checks import check_shape
from mlcls._distributed import gather_items
from mlcls.metrics._arrays import Array, to_host, to_tensor
from mlcls.metrics.rows import check_scores

# Sums of floats can overshoot [0, 1] by a rounding.
SLACK = 1e-5


class Tally:
    """A measure that keeps a fixed array of counts, however much data it has seen."""

    def __init__(self, *shape: int) -> None:
        self._counts = np.zeros(shape, np.int64)

    def reset(self) -> None:
        """Forget every batch."""
        self._counts[:] = 0

    def _total(self, all_ranks: bool) -> np.ndarray:
        parts = gather_items([self._counts]) if all_ranks else [self._counts]
        if len(shapes := {part.shape for part in parts}) > 1:
            raise ValueError(
                f"expected the same options on every rank, got counts of shapes {sorted(shapes)}"
            )
        return np.sum(parts, axis=0)


def unit_maps(maps: Array) -> np.ndarray:
    """Require (B, K, H, W) maps in [0, 1], and bring them to the host."""
    maps = to_tensor("maps", maps)
    check_shape("maps", maps, "B", "K", "H", "W", hint="pass one map per image and class")
    values = to_host(maps)
    check_scores(values, name="maps")
    if values.size and not -SLACK <= values.min() <= values.max() <= 1 + SLACK:
        raise ValueError(
            f"expected maps in [0, 1], got values from {values.min():g} to {values.max():g}; "
            "mlcls.localize.class_maps scales them"
        )
    return values
