"""From photos to the names of their labels."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from operator import length_hint
from typing import Any, TypeVar

import torch
from PIL import Image
from timm.data import create_transform
from torch import Tensor
from torchvision.transforms import Compose
from tqdm.auto import tqdm

from mlcls._checks import check_sizes
from mlcls._precision import at_least_float32
from mlcls.backbone import inner_backbone
from mlcls.backbone.probing import evaluating
from mlcls.metrics import Calibration
from mlcls.metrics.cuts import above, among_top
from mlcls.metrics.rows import check_scores
from mlcls.model._config import describe_preprocessing
from mlcls.photos import Photo, ReadPhoto

T = TypeVar("T")
# For each photo, its classes with their probabilities, the likeliest first.
Decisions = list[list[tuple[int, float]]]


def transform(model: Any) -> Callable[[Photo], Tensor]:
    preprocessing = describe_preprocessing(model.backbone)
    if preprocessing is None:
        raise ValueError(
            f"expected a backbone that says how to prepare a photo, got a "
            f"{type(model.backbone).__name__}; set its input_size=(C, H, W), mean and std"
        )
    for concern in size_concerns(model):
        warnings.warn(concern, stacklevel=3)
    read = ReadPhoto(preprocessing["input_size"][0])
    return Compose([read, *create_transform(**preprocessing).transforms])


def size_concerns(model: Any) -> list[str]:
    backbone = inner_backbone(model.backbone)
    if backbone is None:
        return []
    channels, height, width = backbone.input_size
    if not (used := backbone._sizes_seen.instead_of((height, width))):
        return []
    return [
        f"the backbone has run on images of size {', '.join(map(str, used[-3:]))}, but its "
        f"input_size, to which photos will be resized, is {(height, width)}. Give create_model "
        f"an img_size, or set model.backbone.input_size = {(channels, *used[-1])}"
    ]


def checked_calibration(model: Any) -> Calibration | None:
    calibration, count = model.calibration, model._count_classes()
    if not isinstance(calibration, Calibration | None):
        raise TypeError(
            "expected calibration to be what mlcls.metrics.calibrate returns, got "
            f"{type(calibration).__name__}"
        )
    if calibration is not None and count not in (None, len(calibration.scale)):
        raise ValueError(f"expected a calibration of {count} classes, got {len(calibration.scale)}")
    return calibration


def predict(
    model: Any, photos: Iterable[Photo], top_k: int | None, batch_size: int, progress: bool
) -> list[list[tuple[str, float]]]:
    if top_k is not None:
        check_sizes(top_k=top_k)
    names = model._checked_names(model.class_names)
    classify, weight, labels = model.logits_only(), next(model.parameters()), []
    with evaluating(model), torch.no_grad():
        for batch in prepared_batches(model.transform(), photos, batch_size, progress):
            images = torch.stack(batch).to(weight)
            for row in decide(model, classify(images), top_k):
                labels.append([(names[k] if names else str(k), p) for k, p in row])
    return labels


def prepared_batches(
    prepare: Callable[[Photo], T], photos: Iterable[Photo], batch_size: int, progress: bool
) -> Iterator[list[T]]:
    """The prepared photos, a batch at a time. The next is read while the model runs."""
    check_sizes(batch_size=batch_size)
    if isinstance(photos, str | os.PathLike | Image.Image):
        raise TypeError(
            "expected a list of photos, got a single one or a folder; pass [photo], or "
            "sorted(Path(folder).glob('*.jpg'))"
        )
    bar = tqdm(total=length_hint(photos) or None, unit=" photos", disable=not progress)
    remaining = iter(photos)

    def start_batch() -> Iterator[T]:
        # Taken here, since a generator may hold a connection, or close a file once it moves on.
        batch = islice(remaining, batch_size)
        return readers.map(prepare, [_detached(photo) for photo in batch])

    with bar, ThreadPoolExecutor(min(4, torch.get_num_threads())) as readers:
        reading = start_batch()
        while prepared := list(reading):
            reading = start_batch()
            yield prepared
            bar.update(len(prepared))


def _detached(photo: Photo) -> Photo:
    """A PIL image reads its file lazily, which two threads must not do at once."""
    return ReadPhoto()(photo) if isinstance(photo, Image.Image) else photo


def decide(model: Any, logits: Tensor, top_k: int | None) -> Decisions:
    """Exactly the decisions that `multilabel_metrics` judges at the model's thresholds."""
    logits, calibration = at_least_float32(logits).cpu(), checked_calibration(model)
    check_scores(logits.numpy(), name="logits")
    calibrated = (logits if calibration is None else calibration(logits)).double()
    if model.single_label:
        if model.thresholds is not None or calibration is not None:
            raise ValueError(
                "expected neither thresholds nor a calibration on a single-label model, since they "
                "judge each class alone; set them to None, or single_label to False"
            )
        probabilities, chosen = calibrated.softmax(dim=1), among_top(logits.numpy(), top_k or 1)
    else:
        probabilities, chosen = calibrated.sigmoid(), (calibrated > 0).numpy()
        if model.thresholds is not None:
            chosen = above(logits.numpy(), model.thresholds.numpy())
        if top_k is not None:
            chosen &= among_top(logits.numpy(), top_k)
    decisions = []
    for row, scores, mask in zip(probabilities, calibrated, torch.from_numpy(chosen), strict=True):
        classes = mask.nonzero()[:, 0]
        classes = classes[scores[classes].argsort(descending=True, stable=True)]
        decisions.append(list(zip(classes.tolist(), row[classes].tolist(), strict=True)))
    return decisions
