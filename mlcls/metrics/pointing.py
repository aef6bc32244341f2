"""The pointing game: does a class's map peak on an object of that class?"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls.metrics._arrays import Array, to_host, to_tensor
from mlcls.metrics.boxes import ImageSize, image_sizes, true_boxes
from mlcls.metrics.rows import check_scores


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
