"""Do maps and masks cover the pixels of their objects?"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls.metrics._boxes import Classes, Tally, classes_of_maps, unit_maps
from mlcls.metrics._rows import Array, to_tensor

BACKGROUND = -1
LEVELS = 2**16


class PixelAP(Tally):
    """Average precision over pixels (PxAP), which needs no threshold.

    Choe et al., "Evaluating Weakly Supervised Object Localization Methods Right", CVPR 2020.

    The pixels of all (image, present class) pairs are ranked together by their maps' values, which
    are rounded to 16 bits. A pixel is positive if it belongs to its map's class.

    Args:
        ignore_index: The value of the true masks' unlabelled pixels, which are left out.

    Examples:
        >>> import torch
        >>> maps = torch.tensor([[[[0.9, 0.8], [0.4, 0.1]]]])
        >>> ap = PixelAP()
        >>> ap.update(maps, torch.tensor([[[0, -1], [-1, 0]]]))
        >>> ap.compute()
        {'PxAP': 0.75}
    """

    def __init__(self, *, ignore_index: int | None = None) -> None:
        super().__init__(2, LEVELS)
        self.ignore_index = _checked_ignore_index(ignore_index)

    def update(self, maps: Array, target: Array, *, classes: Classes = None) -> None:
        """Count one batch, on the CPU.

        Args:
            maps: (B, K, H, W) in [0, 1].
            target: (B, H, W), each pixel's true class index, or −1 for the background. Where
                classes overlap, pass (B, K, H, W) of 0 and 1, one mask for each map.
            classes: The class of each map, if `class_maps` was given some. Others are left out.
        """
        values = unit_maps(maps)
        num_images, num_maps, *size = values.shape
        mapped = classes_of_maps(classes, num_images, num_maps)
        if getattr(target, "ndim", None) == 4:
            truth = _read_masks("target", target, *values.shape)
            _check_values("target", truth, 0, 1, self.ignore_index)
            mapped = np.ones_like(mapped)
        else:
            truth = _read_masks("target", target, num_images, *size)
            last = num_maps - 1 if classes is None else np.inf
            _check_values("target", truth, BACKGROUND, last, self.ignore_index)
            truth = np.broadcast_to(truth[:, None], values.shape)
        for pair in np.ndindex(num_images, num_maps):
            known = truth[pair] != self.ignore_index
            positive = truth[pair][known] == mapped[pair]
            if positive.any():
                level = np.rint(values[pair][known].clip(0, 1) * (LEVELS - 1)).astype(np.int64)
                np.add.at(self._counts.reshape(-1), positive * LEVELS + level, 1)

    def compute(self, *, all_ranks: bool = True) -> dict[str, float]:
        """`"PxAP"` in [0, 1], over all ranks, which must all call this, or over this one."""
        negatives, positives = self._total(all_ranks)[:, ::-1]
        if not positives.any():
            raise ValueError("expected at least one pixel of a class, got none; call update first")
        precision = positives.cumsum() / (positives + negatives).cumsum().clip(min=1)
        return {"PxAP": float(positives @ precision / positives.sum())}


class MaskIoU(Tally):
    """Each class's intersection over union, over all pixels of the data set, and their mean.

    The background counts as a class, as in PASCAL VOC. A class that is neither true nor predicted
    anywhere has an IoU of NaN, and is left out of the mean.

    Args:
        num_classes: K, without the background.
        ignore_index: The value of the true masks' unlabelled pixels, which are left out.

    Examples:
        >>> import torch
        >>> iou = MaskIoU(2)
        >>> iou.update(torch.tensor([[[0, 0], [-1, -1]]]), torch.tensor([[[0, -1], [-1, -1]]]))
        >>> result = iou.compute()
        >>> result["IoU"], round(result["background"], 3), round(result["mIoU"], 3)
        (tensor([0.5000,    nan], dtype=torch.float64), 0.667, 0.583)
    """

    def __init__(self, num_classes: int, *, ignore_index: int | None = None) -> None:
        check_sizes(num_classes=num_classes)
        super().__init__(3, 1 + num_classes)
        self.num_classes = num_classes
        self.ignore_index = _checked_ignore_index(ignore_index)

    def update(self, masks: Array, target: Array) -> None:
        """Count one batch, on the CPU.

        Args:
            masks: (B, H, W), each pixel's predicted class index, or −1 for the background.
            target: (B, H, W), the true ones.
        """
        masks = _read_masks("masks", masks, "B", "H", "W")
        target = _read_masks("target", target, *masks.shape)
        _check_values("masks", masks, BACKGROUND, self.num_classes - 1, None)
        _check_values("target", target, BACKGROUND, self.num_classes - 1, self.ignore_index)
        known = target != self.ignore_index
        predicted, true = masks[known] - BACKGROUND, target[known] - BACKGROUND
        pixels = predicted, true, true[predicted == true]
        self._counts += [np.bincount(some, minlength=1 + self.num_classes) for some in pixels]

    def compute(self, *, all_ranks: bool = True) -> dict[str, Any]:
        """`"mIoU"`, the classes' (K,) `"IoU"` and the `"background"`, as in `PixelAP`."""
        predicted, true, both = torch.from_numpy(self._total(all_ranks)).double()
        if not true.any():
            raise ValueError("expected at least one labelled pixel, got none; call update first")
        iou = both / (predicted + true - both)
        return {"mIoU": iou.nanmean().item(), "IoU": iou[1:], "background": iou[0].item()}


def _checked_ignore_index(ignore_index: int | None) -> int | None:
    if ignore_index == BACKGROUND:
        raise ValueError(
            "expected an ignore_index other than -1, which is the background in masks; mark "
            "unlabelled pixels with another value, such as 255"
        )
    return ignore_index


def _read_masks(name: str, masks: Array, *shape: int | str) -> np.ndarray:
    tensor: Tensor = to_tensor(name, masks)
    check_shape(name, tensor, *shape, hint='resize masks with mode="nearest-exact"')
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bool and tensor.ndim == 3:  # False would pass as class 0
        raise ValueError(
            f"expected {name} to hold class indices, got booleans; for one class, pass "
            "mask.long() - 1"
        )
    if tensor.is_floating_point() and not torch.equal(tensor, tensor.round()):
        raise ValueError(
            f"expected {name} to hold whole numbers, got fractions or NaN; resize masks with "
            'mode="nearest-exact", and do not divide them by 255'
        )
    return tensor.long().numpy()


def _check_values(name: str, masks: np.ndarray, low: int, high: float, ignored: int | None) -> None:
    wrong = ((masks < low) | (masks > high)) & (masks != ignored)
    if wrong.any():
        raise ValueError(
            f"expected {name} from {low} to {high}, got {masks[wrong][0]}; in masks of class "
            "indices the background is -1, and true masks' unlabelled pixels need ignore_index"
        )
