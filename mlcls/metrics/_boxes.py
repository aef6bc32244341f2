"""What the measures of localisation share: counts that add up, and checks of maps and boxes."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._distributed import gather_items
from mlcls.metrics._rows import Array, check_scores, class_indices, to_host, to_tensor

ImageSize = Sequence[int] | Sequence[Sequence[int]] | Array
Classes = Sequence[int] | Sequence[Sequence[int]] | Array | None


def classes_of_maps(classes: Classes, num_images: int, num_maps: int) -> np.ndarray:
    """(B, C): the class of each map, which by default is its position."""
    if classes is None:
        return np.broadcast_to(np.arange(num_maps), (num_images, num_maps))
    given = np.asarray(classes.cpu() if isinstance(classes, Tensor) else classes)
    if given.shape not in ((num_maps,), (num_images, num_maps)):
        raise ValueError(
            f"expected classes of shape ({num_maps},) or ({num_images}, {num_maps}), one for each "
            f"map, got {given.shape}; pass what class_maps was given"
        )
    if given.size and (given.dtype.kind not in "iu" or given.min() < 0):
        raise ValueError(
            f"expected classes to be indices from 0, got {min(given.ravel().tolist())!r} among "
            "them; pass what class_maps was given"
        )
    return np.broadcast_to(given.astype(np.int64), (num_images, num_maps))


def true_boxes(
    boxes: Sequence[Array], labels: Sequence[Array], sizes: np.ndarray, num_classes: int | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Each image's (n, 4) corners and (n,) classes. Without `num_classes`, any index will do."""
    if not len(boxes) == len(labels) == len(sizes):
        raise ValueError(
            f"expected boxes and labels for each of {len(sizes)} images, got {len(boxes)} and "
            f"{len(labels)}; pass lists with one tensor per image"
        )
    truth = [(np.empty((0, 4)), np.empty(0, np.int64))] * len(sizes)
    for image, size in enumerate(sizes):
        if len(boxes[image]) or len(labels[image]):
            corners = checked_corners(f"boxes[{image}]", boxes[image], size)
            name = f"labels[{image}]"
            box_labels = to_tensor(name, labels[image])
            check_shape(name, box_labels, len(corners), hint="pass one class per box")
            count = num_classes or max(0, int(box_labels.max())) + 1
            truth[image] = corners, class_indices(name, to_host(box_labels), count)
    return truth


def image_sizes(image_size: object, num_images: int) -> np.ndarray:
    """(B, 2) heights and widths."""
    sizes = np.asarray(to_host(image_size) if isinstance(image_size, Tensor) else image_size, float)
    if sizes.shape not in ((2,), (num_images, 2)) or not (sizes > 0).all():
        raise ValueError(
            f"expected image_size to be a positive (height, width), or one for each of "
            f"{num_images} images, got {image_size}"
        )
    return np.broadcast_to(sizes, (num_images, 2))


def in_pixels(corners: np.ndarray, grid: Sequence[int], size: np.ndarray) -> Tensor:
    """Corners on a map of `grid` cells, moved to an image of this height and width."""
    return torch.from_numpy(corners * np.tile(size[::-1], 2) / np.tile(grid[::-1], 2))


def checked_corners(name: str, boxes: Array, size: Sequence[int] | np.ndarray) -> np.ndarray:
    """Refuse boxes in another format, which would give a plausible but wrong score."""
    boxes = to_tensor(name, boxes)
    check_shape(name, boxes, "n", 4, hint="pass corners x1, y1, x2, y2")
    corners = to_host(boxes).astype(float)
    ordered = (corners[:, :2] <= corners[:, 2:]).all(1)
    # A pixel of slack admits rounding, and corners that are counted from 1.
    inside = ((corners >= -1) & (corners <= np.tile(size[::-1], 2) + 1)).all(1)
    if not ordered.all():
        raise ValueError(
            f"expected {name} as x1, y1, x2, y2, got {corners[~ordered][0].tolist()}; convert "
            "other formats with torchvision.ops.box_convert"
        )
    if not inside.all():
        raise ValueError(
            f"expected {name} within an image of height {size[0]:g} and width {size[1]:g}, got "
            f"{corners[~inside][0].tolist()}; pass the (height, width) in which the boxes were "
            "measured, and clip them after a crop"
        )
    if min(size) > 1 and (corners <= 1).all() and (corners % 1).any():
        raise ValueError(
            f"expected {name} in pixels, got {corners[0].tolist()}; for fractions of the image, "
            "pass image_size=(1, 1)"
        )
    return corners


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
