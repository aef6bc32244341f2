"""Do the peak and the regions of a class's map lie on an object of that class?"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from mlcls._checks import check_shape
from mlcls.metrics._boxes import (
    Classes,
    ImageSize,
    Tally,
    classes_of_maps,
    image_sizes,
    in_pixels,
    true_boxes,
    unit_maps,
)
from mlcls.metrics._regions import check_threshold, regions, require_scipy
from mlcls.metrics._rows import Array, check_scores, to_host, to_tensor

THRESHOLDS = np.arange(100) / 100


class _BoxAccuracy(Tally):
    """Counts the misses and hits among (image, present class) pairs, by IoU and threshold."""

    def __init__(self, thresholds: np.ndarray, ious: Sequence[float], *, peak_only: bool) -> None:
        require_scipy()
        super().__init__(2, len(ious), len(thresholds))
        self._thresholds, self._ious, self._peak_only = thresholds, np.array(ious), peak_only

    def update(
        self,
        maps: Array,
        boxes: Sequence[Array],
        labels: Sequence[Array],
        *,
        image_size: ImageSize,
        classes: Classes = None,
    ) -> None:
        """Count one batch, on the CPU.

        Args:
            maps: (B, K, H, W) in [0, 1]. Each covers its whole image, at any resolution.
            boxes: For each image, (n, 4) true corners `x1, y1, x2, y2` in its pixels; n may be 0.
            labels: For each image, the (n,) class indices of its boxes.
            image_size: `(height, width)` of the images in which the boxes were measured, or
                (B, 2) if they differ.
            classes: The class of each map, if `class_maps` was given some. A present class that
                has no map is a miss.
        """
        values = unit_maps(maps)
        num_images, num_maps = values.shape[:2]
        sizes = image_sizes(image_size, num_images)
        mapped = classes_of_maps(classes, num_images, num_maps)
        truth = true_boxes(boxes, labels, sizes, num_maps if classes is None else None)
        for image, (corners, box_classes) in enumerate(truth):
            for k in np.unique(box_classes):
                overlap = np.zeros(len(self._thresholds))
                for index in np.flatnonzero(mapped[image] == k)[:1]:
                    if found := self._boxes(values[image, index]):
                        levels = np.repeat(range(len(found)), [len(each) for each in found])
                        ours = in_pixels(np.concatenate(found), values.shape[2:], sizes[image])
                        iou = box_iou(ours, torch.from_numpy(corners[box_classes == k]))
                        np.maximum.at(overlap, levels, iou.numpy().max(1))
                hit = overlap >= self._ious[:, None]
                self._counts += np.stack([~hit, hit])

    def _boxes(self, values: np.ndarray) -> list[np.ndarray]:
        """For each threshold that leaves a region, the corners that may match."""
        return [
            found.corners[[found.numbers.flat[found.values.argmax()] - 1]]
            if self._peak_only
            else found.corners
            for found in regions(values, self._thresholds)
        ]

    def _best(self, all_ranks: bool) -> tuple[list[float], list[float], int]:
        """For each IoU the best accuracy and its threshold, and the number of pairs."""
        misses, hits = self._total(all_ranks)
        pairs = int(misses[0, 0] + hits[0, 0])
        if pairs == 0:
            raise ValueError("expected at least one true box, got none; call update first")
        return (hits.max(1) / pairs).tolist(), self._thresholds[hits.argmax(1)].tolist(), pairs


class CorLoc(_BoxAccuracy):
    """The share of (image, present class) pairs whose top box overlaps a true box of that class.

    The top box is that of the connected region which holds the map's peak: the first that
    `mlcls.localize.boxes` gives for the class. A map without a box misses.

    Args:
        threshold: The value that a region's pixels exceed. With `None`, the best of 0, 0.01, …,
            0.99 is found and reported: do that on validation data, and pass it here for the test.
        iou: The least intersection over union that is a hit.

    Examples:
        >>> import torch
        >>> maps = torch.zeros(1, 2, 4, 4)
        >>> maps[0, :, :2, :2] = 1  # both classes mark the top left quarter
        >>> boxes = torch.tensor([[0, 0, 50, 40], [50, 50, 100, 100]])
        >>> corloc = CorLoc(threshold=0.5)
        >>> corloc.update(maps, [boxes], [torch.tensor([0, 1])], image_size=(100, 100))
        >>> corloc.compute()
        {'CorLoc': 0.5, 'threshold': 0.5, 'pairs': 2}
    """

    def __init__(self, *, threshold: float | None = None, iou: float = 0.5) -> None:
        if threshold is not None:
            check_threshold(threshold)
        if not 0 < iou <= 1:
            raise ValueError(f"expected iou above 0 and up to 1, such as 0.5, got {iou}")
        thresholds = THRESHOLDS if threshold is None else np.array([float(threshold)])
        super().__init__(thresholds, [iou], peak_only=True)

    def compute(self, *, all_ranks: bool = True) -> dict[str, float]:
        """`"CorLoc"` in [0, 1], its `"threshold"` and the `"pairs"`, over all ranks or this one."""
        (accuracy,), (threshold,), pairs = self._best(all_ranks)
        return {"CorLoc": accuracy, "threshold": threshold, "pairs": pairs}


class MaxBoxAccV2(_BoxAccuracy):
    """Box accuracy at the best threshold, averaged over several IoUs.

    Choe et al., "Evaluating Weakly Supervised Object Localization Methods Right", CVPR 2020.

    An (image, present class) pair is a hit if the box of *any* region of its map overlaps a true
    box of the class. For each IoU of 0.3, 0.5 and 0.7, one threshold out of 0, 0.01, …, 0.99 is
    chosen for the whole data set. The manual's page on boxes says how this differs from the
    authors' code.

    Examples:
        >>> import torch
        >>> maps = torch.zeros(1, 1, 10, 10)
        >>> maps[..., :6, :] = 1  # an IoU of 0.6 with the whole image
        >>> boxes = torch.tensor([[0, 0, 10, 10]])
        >>> accuracy = MaxBoxAccV2()
        >>> accuracy.update(maps, [boxes], [torch.tensor([0])], image_size=(10, 10))
        >>> result = accuracy.compute()
        >>> round(result["MaxBoxAccV2"], 3), result["BoxAcc@0.5"], result["BoxAcc@0.7"]
        (0.667, 1.0, 0.0)
    """

    def __init__(self) -> None:
        super().__init__(THRESHOLDS, [0.3, 0.5, 0.7], peak_only=False)

    def compute(self, *, all_ranks: bool = True) -> dict[str, float]:
        """`"MaxBoxAccV2"`, `"pairs"`, `"BoxAcc@0.5"`, `"threshold@0.5"`, …, as in `CorLoc`."""
        accuracies, thresholds, pairs = self._best(all_ranks)
        result = {"MaxBoxAccV2": sum(accuracies) / len(accuracies), "pairs": pairs}
        for iou, accuracy, threshold in zip(self._ious, accuracies, thresholds, strict=True):
            result |= {f"BoxAcc@{iou}": accuracy, f"threshold@{iou}": threshold}
        return result


def pointing_game(
    maps: Array,
    boxes: Sequence[Array],
    labels: Sequence[Array],
    *,
    image_size: ImageSize,
    tolerance: float = 0.0,
) -> Tensor:
    """Whether each class's map has its peak in a true box of that class.

    Zhang et al., "Top-down Neural Attention by Excitation Backprop", ECCV 2016.

    A map covers its whole image, and points at the centre of its highest cell. Tied cells share
    the point, so one of two earns 0.5. A constant map points nowhere and misses.

    Args:
        maps: (B, K, H, W), of any resolution.
        boxes: For each image, (n, 4) corners `x1, y1, x2, y2` in its pixels; n may be 0.
        labels: For each image, the (n,) class indices of its boxes.
        image_size: `(height, width)` of the images in which the boxes were measured, or (B, 2)
            if they differ.
        tolerance: How many pixels outside a box still count as a hit.

    Returns:
        (B, K) hits in [0, 1], float64 on the CPU, and NaN where the image has no box of the class.
        Concatenate those of all batches; `hits.nanmean(0).nanmean()` is the mean over classes.

    Examples:
        >>> import torch
        >>> maps = torch.zeros(1, 3, 2, 4)
        >>> maps[0, :, 0, 3] = 1  # every class points at x = 175, y = 25
        >>> boxes = torch.tensor([[150, 0, 200, 40], [0, 0, 100, 100]])
        >>> pointing_game(maps, [boxes], [torch.tensor([0, 1])], image_size=(100, 200))
        tensor([[1., 0., nan]], dtype=torch.float64)
    """
    maps = to_tensor("maps", maps)
    check_shape("maps", maps, "B", "K", "H", "W", hint="pass one map per image and class")
    num_images, num_classes, height, width = maps.shape
    if not tolerance >= 0:
        raise ValueError(f"expected a tolerance of at least 0 pixels, got {tolerance}")
    sizes, values = image_sizes(image_size, num_images), to_host(maps)
    check_scores(values, name="maps")

    hits = np.full((num_images, num_classes), np.nan)
    for image, (corners, classes) in enumerate(true_boxes(boxes, labels, sizes, num_classes)):
        size, (x1, y1, x2, y2) = sizes[image], corners.T[..., None, None]
        y = (np.arange(height)[:, None] + 0.5) * size[0] / height
        x = (np.arange(width) + 0.5) * size[1] / width
        near_box = np.hypot(x - x.clip(x1, x2), y - y.clip(y1, y2)) <= tolerance
        for k in np.unique(classes):
            peaks = values[image, k] == values[image, k].max()
            hits[image, k] = 0 if peaks.all() else near_box[classes == k].any(0)[peaks].mean()
    return torch.from_numpy(hits)
