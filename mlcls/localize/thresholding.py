"""Boxes and masks: what is left of maps above a threshold."""

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import assert_on_device, at_least_float32, to_device
from mlcls.metrics import (
    Classes,
    ImageSize,
    check_scores,
    check_threshold,
    classes_of_maps,
    image_sizes,
    in_pixels,
    regions,
    require_scipy,
)
from mlcls.metrics.mask_accuracy import BACKGROUND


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
    sizes, mapped = image_sizes(image_size, len(maps)), classes_of_maps(classes, *maps.shape[:2])
    detections = []
    for image_maps, size, labels in zip(maps.detach(), sizes, mapped, strict=True):
        values = at_least_float32(image_maps.cpu()).numpy()
        check_scores(values, name="maps")
        rows = [_rows(*pair, float(threshold)) for pair in zip(values, labels, strict=True)]
        table = np.concatenate([np.empty((0, 6)), *rows])
        table = table[np.argsort(-table[:, 4], kind="stable")]
        found = {
            "boxes": in_pixels(table[:, :4], maps.shape[2:], size).float(),
            "labels": torch.from_numpy(table[:, 5]).long(),
            "scores": torch.from_numpy(table[:, 4]).float(),
        }
        detections.append({key: value.to(maps.device) for key, value in found.items()})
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


def _rows(values: np.ndarray, label: int, threshold: float) -> np.ndarray:
    """`x1, y1, x2, y2`, the peak and the label of each region, in the peaks' reading order."""
    for found in regions(values, np.array([threshold])):
        inside = found.numbers > 0
        pixels, owners = found.values[inside], found.numbers[inside] - 1
        peaks = np.zeros(len(found.corners))
        np.maximum.at(peaks, owners, pixels)
        order = list(dict.fromkeys(owners[pixels == peaks[owners]].tolist()))
        return np.c_[found.corners, peaks, np.full(len(peaks), label)][order]
    return np.empty((0, 6))
