"""From photos to their logits, and to the names of their labels."""

import math
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from mlcls._checks import check_sizes
from mlcls._precision import at_least_float32
from mlcls.inference._batches import Batches
from mlcls.inference._decisions import Decisions

T = TypeVar("T")


class Prediction(NamedTuple):
    """What `Classifier.predict_stream` gives for one image.

    Attributes:
        labels: `(name, probability)` of each class that is named, the likeliest first.
        probabilities: `(K,)` on the CPU, of all classes.
    """

    labels: list[tuple[str, float]]
    probabilities: Tensor


def predict_stream(
    classify: nn.Module, decisions: Decisions, batches: Batches, top_k: int | None
) -> Generator[Prediction | None, None, None]:
    if top_k is not None:
        check_sizes(top_k=top_k)

    def decide(logits: Tensor) -> Iterable[Prediction]:
        rows = decisions.labels(logits, top_k)
        labels = [[(decisions.name(k), probability) for k, probability in row] for row in rows]
        return map(Prediction, labels, decisions.probabilities(logits))

    return _scored(classify, batches, decide)


def predict_logits(classify: nn.Module, batches: Batches, num_classes: int | None) -> Tensor:
    rows = list(_scored(classify, batches, torch.clone))  # The clone is not in pinned memory.
    empty = torch.empty(num_classes or 0, device="cpu")
    skipped = torch.full_like(next((row for row in rows if row is not None), empty), torch.nan)
    return (
        torch.stack([skipped if row is None else row for row in rows]) if rows else empty[None][:0]
    )


def pool_tiles(logits: Tensor) -> Tensor:
    """From the `(B, 1 + n, K)` logits of the whole image and of n windows to `(B, K)`."""
    whole, windows = logits[:, 0], logits[:, 1:]
    if not windows.shape[1]:
        return whole
    return (whole + windows.logsumexp(dim=1) - math.log(windows.shape[1])) / 2


def _scored(
    classify: nn.Module, batches: Batches, then: Callable[[Tensor], Iterable[T]]
) -> Generator[T | None, None, None]:
    """What `then` makes of each batch's `(B, K)` logits on the CPU, photo by photo."""
    passes = batches.passes(classify)

    def work(views: Tensor, _: object) -> Callable[[], Iterable[T]]:
        wait = passes.start(lambda x: [at_least_float32(classify(x))], views.flatten(0, 1))
        return lambda: then(pool_tiles(wait()[0].unflatten(0, views.shape[:2])))

    return batches.run(passes, work)
