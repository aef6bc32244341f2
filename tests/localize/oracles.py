"""Regions and overlaps by plain loops."""

from itertools import product

from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

# Few values make ties, plateaus and values equal to a threshold.
small_maps = arrays(
    "float32",
    st.tuples(st.integers(1, 7), st.integers(1, 7)),
    elements=st.sampled_from([0, 0.125, 0.25, 0.5, 0.75, 1]),
    fill=st.nothing(),
)


def flood_fill(values, threshold):
    """`(x1, y1, x2, y2, peak)` of each region, highest first; ties go in reading order."""
    if values.min() == values.max():
        return []
    left = {cell for cell in product(*map(range, values.shape)) if values[cell] > threshold}
    found = []
    while left:
        region = [min(left, key=lambda cell: (-values[cell], cell))]
        left.remove(region[0])
        for y, x in region:
            touching = left & set(product(range(y - 1, y + 2), range(x - 1, x + 2)))
            left -= touching
            region.extend(touching)
        rows, columns = zip(*region, strict=True)
        found.append((min(columns), min(rows), max(columns) + 1, max(rows) + 1, values[region[0]]))
    return found


def iou(first, second):
    """Of two boxes with whole corners, by counting their pixels."""
    a, b = (set(product(range(x1, x2), range(y1, y2))) for x1, y1, x2, y2 in (first, second))
    return len(a & b) / len(a | b)
