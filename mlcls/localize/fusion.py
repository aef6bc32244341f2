"""Class maps, fused over scales and flips, and brought to one size and range."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import AveragedModel

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32
from mlcls.backbone import at_size, evaluating, inner_backbone
from mlcls.cam import CAM, class_indices
from mlcls.metrics import is_flat

Classes = Sequence[int] | Tensor | None
MAX_SCALE = 8
WRAPPERS = nn.DataParallel, DistributedDataParallel, AveragedModel, ModelEmaV2, ModelEmaV3


@torch.no_grad()
def class_maps(
    model: nn.Module,
    images: Tensor,
    *,
    classes: Classes = None,
    scales: Sequence[float] = (1.0, 1.5),
    flip: bool = True,
) -> Tensor:
    """Each class's map at the images' size, fused over views and scaled to [0, 1].

        F = Σ_views ReLU(the view's map, resized to the image and mirrored back)
        M = (F − min F) / (max F − min F)

    A map that is flat, or nowhere positive, becomes 0. Every other map peaks at 1, even that of an
    absent class, so choose the classes by their logits or by the known labels. If the head's
    `maps_have_offset` is true, as for `add_gcn`, each view's minimum is taken off before the ReLU.

    The model runs in eval mode, one view at a time, and is left in the mode it was in. Only the
    chosen classes' maps are enlarged.

    Args:
        model: A module whose output has `maps`, such as a `Classifier` or a `CAM`, or a
            `Classifier` whose head has `attention_maps`. It may be compiled, or wrapped for
            several GPUs or for a moving average.
        images: (B, 3, H, W), normalised as the model expects.
        classes: The indices of the classes to map, in order: a list, a tensor, or a (B, C) tensor
            that gives each image its own. By default, all.
        scales: The sizes of the views, as multiples of the images' size, up to 8. At any scale
            but 1, sides are rounded to a whole number of the model's cells or patches. A scale at
            which a model of one fixed size cannot run is left out.
        flip: Also look at each view's mirror image.

    Returns:
        (B, C, H, W), with C = K by default, on the images' device and in at least float32.

    Examples:
        >>> import torch, mlcls
        >>> model = mlcls.create_model("resnet10t", num_classes=20)
        >>> class_maps(model, torch.randn(2, 3, 64, 96), classes=[7, 11]).shape
        torch.Size([2, 2, 64, 96])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a model and then its images, got {type(model).__name__} first")
    check_shape("images", images, "B", "C", "H", "W", hint="pass a batch, such as image[None]")
    if not images.is_floating_point():
        raise TypeError(f"expected float images, got {images.dtype}; normalise them as in training")
    model, scales = _unwrapped(model), _checked_scales(scales)
    if isinstance(classes, Sequence) and not classes:  # which torch would read as floats
        classes = torch.zeros(0, dtype=torch.int64)
    backbone, fused = inner_backbone(model), None
    has_offset = any(getattr(module, "maps_have_offset", False) for module in model.modules())
    with evaluating(model):
        stride = backbone.stride if backbone else _measured_stride(model, images, scales)
        for scale in scales:
            view = images if scale == 1 else _rescaled(images, scale, stride)
            viewer = model if scale == 1 else at_size(model, (view.shape[2], view.shape[3]))
            if viewer is None:
                continue
            for mirrored in (False, True) if flip else (False,):
                maps = _maps(viewer, view.flip(-1) if mirrored else view, classes)
                maps = at_least_float32(maps.flip(-1) if mirrored else maps)
                if has_offset:
                    maps = maps - maps.amin((2, 3), keepdim=True)
                maps = resized(maps, images.shape[2:]).relu()
                fused = maps if fused is None else fused.add_(maps)
    if fused is None:
        raise ValueError(f"expected a scale at which the model runs, got {scales}; pass scales=[1]")
    return to_unit_range(fused)


def _unwrapped(model: nn.Module) -> nn.Module:
    """The model inside any wrappers that only pass its calls on, and would hide its head."""
    if isinstance(model, WRAPPERS):
        return _unwrapped(model.module)
    return _unwrapped(model.get_submodule("_orig_mod")) if hasattr(model, "_orig_mod") else model


def _checked_scales(scales: Sequence[float]) -> list[float]:
    given = [float(scale) for scale in scales] if isinstance(scales, Iterable) else []
    if not given or not all(0 < scale <= MAX_SCALE for scale in given):
        raise ValueError(
            f"expected scales to be a list of factors above 0 and up to {MAX_SCALE}, such as "
            f"(1, 1.5), got {scales!r}; divide sizes in pixels by the images' size"
        )
    return given


def _measured_stride(model: nn.Module, images: Tensor, scales: list[float]) -> int:
    """The side of a cell in pixels, as one image shows it, or 1 if there is none to round to."""
    if set(scales) == {1}:
        return 1
    rows, columns = _maps(model, images[:1], [0]).shape[2:]
    stride = images.shape[2] // rows
    return stride if (rows * stride, columns * stride) == images.shape[2:] else 1


def _rescaled(images: Tensor, scale: float, stride: int) -> Tensor:
    size = [max(1, round(side * scale / stride)) * stride for side in images.shape[2:]]
    view = F.interpolate(at_least_float32(images), size, mode="bilinear", antialias=True)
    return view.to(images.dtype)


def _maps(model: nn.Module, images: Tensor, classes: Classes) -> Tensor:
    """The chosen classes' maps, on the model's own grid."""
    if isinstance(model, CAM):
        return model(images, classes).maps
    if attention_maps := getattr(getattr(model, "head", None), "attention_maps", None):
        maps = attention_maps(model.get_submodule("backbone")(images))
    else:
        output = model(images)
        if not hasattr(output, "maps"):
            raise TypeError(
                f"expected a model whose output has class maps, got {type(output).__name__}; "
                'choose a head that has them, such as "avg_pool", pass the Classifier itself, or '
                "wrap a timm classifier in mlcls.CAM"
            )
        maps = output.maps
    check_shape("the model's maps", maps, len(images), "K", "h", "w")
    if classes is None:
        return maps
    chosen = class_indices(classes, images, maps.shape[1]).expand(len(images), -1)
    return maps[torch.arange(len(images), device=maps.device)[:, None], chosen]


def resized(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Bilinear resizing, which also takes maps for no class."""
    if maps.numel() == 0:
        return maps.new_zeros(*maps.shape[:2], *size)
    return F.interpolate(maps, tuple(size), mode="bilinear")


def extremes(maps: Tensor) -> tuple[Tensor, Tensor]:
    return maps.amin((-2, -1), keepdim=True), maps.amax((-2, -1), keepdim=True)


def to_unit_range(maps: Tensor, like: Tensor | None = None) -> Tensor:
    """Stretch each map in place, so that it, or `like`, runs from 0 to 1. A flat one becomes 0."""
    low, high = extremes(maps if like is None else like)
    return maps.sub_(low).div_((high - low).masked_fill(is_flat(low, high), math.inf))
