"""From photos to the boxes of their labels."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torchvision.ops import box_area

from mlcls import localize
from mlcls.inference._batches import Batches
from mlcls.inference._decisions import Decisions
from mlcls.localize.fusion import to_unit_range
from mlcls.metrics import check_threshold, require_scipy
from mlcls.photos import Framed

# Refining leaves specks along edges. A box below this share of the input's area is one.
_SPECK = 0.005

Detections = dict[str, Any]


def locate(
    model: nn.Module,
    classify: nn.Module,
    decisions: Decisions,
    batches: Batches,
    *,
    threshold: float,
    scales: Sequence[float],
    flip: bool,
    refine: bool,
    top_k: int | None,
) -> list[Detections | None]:
    check_threshold(threshold)
    require_scipy()
    batches.refuse_tiles("locate", "boxes come from the maps of the whole image")
    passes = batches.passes(model)

    def maps_of(images: Tensor, classes: Tensor) -> list[Tensor]:
        return [localize.class_maps(model, images, classes=classes, scales=scales, flip=flip)]

    def detect(pixels: Tensor, photos: list[Framed]) -> Iterator[Detections]:
        [logits] = passes.start(lambda images: [classify(images)], pixels)()
        chosen = decisions.labels(logits, top_k)
        [maps] = passes.start(maps_of, pixels, _padded_classes(chosen), to_host=False)()
        rows = zip(photos, passes.images(pixels), chosen, maps, strict=True)
        for photo, image, labels, own_maps in rows:
            found = _boxes(photo, image, own_maps[: len(labels)], labels, threshold, refine)
            yield found | {"names": [*map(decisions.name, found["labels"].tolist())]}

    return list(batches.run(passes, lambda views, photos: partial(detect, views[:, 0], photos)))


def _padded_classes(decisions: list[list[tuple[int, float]]]) -> Tensor:
    """(B, C): each photo's classes, followed by zeros."""
    most = max(map(len, decisions))
    rows = [[k for k, _ in labels] + [0] * (most - len(labels)) for labels in decisions]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def _boxes(
    photo: Framed,
    image: Tensor,
    maps: Tensor,
    labels: list[tuple[int, float]],
    threshold: float,
    refine: bool,
) -> Detections:
    """The boxes of one photo's (C, H, W) maps, in its own pixels."""
    (rows, top), (columns, left) = map(_shown_part, photo.resized, maps.shape[1:])
    maps = to_unit_range(maps[None, :, rows, columns])
    if refine:
        maps = localize.refine(maps, image[None, :, rows, columns])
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
