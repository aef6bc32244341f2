"""From photos to the boxes of their labels."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torchvision.ops import box_area
from torchvision.transforms import Compose

from mlcls import localize
from mlcls._checks import check_sizes
from mlcls.backbone.probing import evaluating
from mlcls.localize.maps import to_unit_range
from mlcls.metrics.regions import check_threshold, require_scipy
from mlcls.model._predicting import decide, prepared_batches
from mlcls.photos import Photo

# Refining leaves specks along edges. A box below this share of the input's area is one.
_SPECK = 0.005


class _Framed(NamedTuple):
    """A model's input, with the (height, width) of its photo before and after the resizing."""

    image: Tensor
    size: tuple[int, int]
    resized: tuple[int, int]


def locate(
    model: Any,
    photos: Iterable[Photo],
    threshold: float,
    views: dict[str, Any],
    refine: bool,
    top_k: int | None,
    batch_size: int,
    progress: bool,
) -> list[dict[str, Any]]:
    check_threshold(threshold)
    require_scipy()
    if top_k is not None:
        check_sizes(top_k=top_k)
    names = model._checked_names(model.class_names)
    prepare = partial(_prepare, model.transform().transforms)
    classify, weight, detections = model.logits_only(), next(model.parameters()), []
    with evaluating(model), torch.no_grad():
        for batch in prepared_batches(prepare, photos, batch_size, progress):
            images = torch.stack([photo.image for photo in batch]).to(weight)
            decisions = decide(model, classify(images), top_k)
            maps = localize.class_maps(model, images, classes=_padded_classes(decisions), **views)
            for photo, labels, photo_maps in zip(batch, decisions, maps, strict=True):
                found = _boxes(photo, photo_maps[: len(labels)], labels, threshold, refine)
                found["names"] = [names[k] if names else str(k) for k in found["labels"].tolist()]
                detections.append(found)
    return detections


def _prepare(steps: list[Callable[[Any], Any]], photo: Photo) -> _Framed:
    read, resize, *rest = steps
    upright = read(photo)
    resized = resize(upright)
    return _Framed(Compose(rest)(resized), upright.size[::-1], resized.size[::-1])


def _padded_classes(decisions: list[list[tuple[int, float]]]) -> Tensor:
    """(B, C): each photo's classes, followed by zeros."""
    most = max(map(len, decisions))
    rows = [[k for k, _ in labels] + [0] * (most - len(labels)) for labels in decisions]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def _boxes(
    photo: _Framed, maps: Tensor, labels: list[tuple[int, float]], threshold: float, refine: bool
) -> dict[str, Any]:
    """The boxes of one photo's (C, H, W) maps, in its own pixels."""
    (rows, top), (columns, left) = map(_shown_part, photo.resized, maps.shape[1:])
    maps = to_unit_range(maps[None, :, rows, columns])
    if refine:
        maps = localize.refine(maps, photo.image[None, :, rows, columns])
    classes = [k for k, _ in labels]
    (found,) = localize.boxes(
        maps.cpu(), threshold=threshold, image_size=maps.shape[2:], classes=classes
    )
    found = _without_specks(found, _SPECK * maps.shape[2] * maps.shape[3])
    corners, scores, probability = found["boxes"].double(), found["scores"], dict(labels)
    corners += corners.new_tensor([left, top] * 2)
    corners *= corners.new_tensor(photo.size[::-1] * 2)
    corners /= corners.new_tensor(photo.resized[::-1] * 2)
    scores *= scores.new_tensor([probability[k] for k in found["labels"].tolist()])
    order = scores.argsort(descending=True, stable=True)
    return {key: value[order] for key, value in (found | {"boxes": corners.float()}).items()}


def _without_specks(found: dict[str, Tensor], least_area: float) -> dict[str, Tensor]:
    """Each label's best box, however small, and its other boxes of at least this area."""
    labels, keep = found["labels"].tolist(), box_area(found["boxes"]) >= least_area
    keep[[labels.index(label) for label in set(labels)]] = True
    return {key: value[keep] for key, value in found.items()}


def _shown_part(resized: int, side: int) -> tuple[slice, int]:
    """Along one axis: the input's pixels that are no padding, and how many the crop cut before."""
    if resized >= side:
        return slice(None), round((resized - side) / 2)
    padding = (side - resized) // 2
    return slice(padding, padding + resized), 0
