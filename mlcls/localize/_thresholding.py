"""Boxes and masks: what is left of maps above a threshold."""

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import assert_on_device, at_least_float32, to_device
from mlcls.metrics.boxes import Classes, ImageSize, classes_of_maps, image_sizes
from mlcls.metrics.mask_accuracy import BACKGROUND
from mlcls.metrics.regions import check_threshold, is_flat, require_scipy
from mlcls.metrics.rows import check_scores


def boxes(
    maps: Tensor, *, threshold: float, image_size: ImageSize, classes: Classes = None
) -> list[dict[str, Tensor]]:
    """One box around each connected region of each map, in torchvision's detection form.

    A region's pixels exceed the threshold, and touch at a side or a corner. A flat map has none.
    Boxes follow the edges of the maps' cells, so enlarge coarse maps first, as `class_maps` does.

    Args:
        maps: (B, K, H, W), usually in [0, 1]. Each covers its whole image.
        threshold: From 0 up to, but not including, 1.
        image_size: The `(height, width)` in which to measure the boxes, or (B, 2) if they differ.
        classes: The class of each map, if `class_maps` was given some.

    Returns:
        For each image a dict of tensors on the maps' device, best box first: `"boxes"`, (n, 4)
        corners `x1, y1, x2, y2`; `"labels"`, (n,) class indices; and `"scores"`, (n,), each
        region's highest value.

    Examples:
        >>> import torch
        >>> maps = torch.zeros(1, 2, 4, 4)
        >>> maps[0, 1, 1:3, 2:] = 0.75
        >>> boxes(maps, threshold=0.5, image_size=(100, 200))
        [{'boxes': tensor([[100., 25., 200., 75.]]), 'labels': tensor([1]),
          'scores': tensor([0.7500])}]
    """
    _check(maps, threshold)
    require_scipy()
    num_images, num_maps, height, width = maps.shape
    sizes = image_sizes(image_size, num_images)
    mapped = classes_of_maps(classes, num_images, num_maps)
    detections = []
    for image_maps, size, labels in zip(maps.detach(), sizes, mapped, strict=True):
        values = at_least_float32(image_maps.cpu()).numpy()
        check_scores(values, name="maps")
        rows = [
            (*region, label)
            for one_map, label in zip(values, labels, strict=True)
            for region in _regions(one_map, float(threshold))
        ]
        table = torch.tensor(rows, dtype=torch.float64, device="cpu").reshape(-1, 6)
        table = table[table[:, 4].argsort(descending=True, stable=True)]
        corners = table[:, :4].numpy() * np.tile(size[::-1], 2) / np.tile([width, height], 2)
        detections.append(
            {
                "boxes": torch.from_numpy(corners).to(maps.device, torch.float32),
                "labels": table[:, 5].to(maps.device, torch.int64),
                "scores": table[:, 4].to(maps.device, torch.float32),
            }
        )
    return detections


@torch.no_grad()
def masks(maps: Tensor, *, threshold: float, classes: Classes = None) -> Tensor:
    """For each pixel, the class whose map is highest there, or −1 if none exceeds the threshold.

    Absent classes must not compete: map only the present ones, or multiply the others' maps by 0.

    Args:
        maps: (B, K, H, W), usually in [0, 1].
        threshold: The background's score, from 0 up to, but not including, 1.
        classes: The class of each map, if `class_maps` was given some.

    Returns:
        (B, H, W) of int64, on the maps' device. Of tied maps, the first wins.

    Examples:
        >>> import torch
        >>> maps = torch.tensor([[[[0.9, 0.4, 0.1]], [[0.2, 0.6, 0.1]]]])
        >>> masks(maps, threshold=0.15, classes=[7, 11])
        tensor([[[ 7, 11, -1]]])
    """
    _check(maps, threshold)
    num_images, num_maps, height, width = maps.shape
    if isinstance(classes, Tensor) and classes.device.type != "cpu":  # no reading back
        shape = [num_maps] if classes.ndim == 1 else [num_images, num_maps]
        check_shape("classes", classes, *shape, hint="pass what class_maps was given")
        labels = classes.long().expand(num_images, -1)
    else:
        labels = torch.from_numpy(classes_of_maps(classes, num_images, num_maps).copy())
    if num_maps == 0:
        return maps.new_full((num_images, height, width), BACKGROUND, dtype=torch.int64)
    best, winner = maps.max(dim=1)
    assert_on_device(~best.isnan().any(), "expected maps without NaN; the model has diverged")
    chosen = to_device(labels, maps.device).gather(1, winner.flatten(1))
    return chosen.view_as(winner).where(at_least_float32(best) > threshold, BACKGROUND)


def _check(maps: Tensor, threshold: float) -> None:
    check_shape("maps", maps, "B", "K", "H", "W", hint="pass one map per image and class")
    check_threshold(threshold)


def _regions(values: np.ndarray, threshold: float) -> list[tuple[float, ...]]:
    """`x1, y1, x2, y2` and the peak of each region, in the order of the peaks."""
    if values.size == 0 or values.max() <= threshold or is_flat(values.min(), values.max()):
        return []
    ndimage = require_scipy().ndimage
    inside = values > threshold
    region, _ = ndimage.label(inside, structure=np.ones((3, 3)))
    extents = ndimage.find_objects(region)
    pixels, owners = values[inside], region[inside] - 1
    peaks = np.zeros(len(extents), values.dtype)
    np.maximum.at(peaks, owners, pixels)
    in_order = dict.fromkeys(owners[pixels == peaks[owners]].tolist())
    return [
        (columns.start, rows.start, columns.stop, rows.stop, peaks[index])
        for index in in_order
        for rows, columns in [extents[index]]
    ]
