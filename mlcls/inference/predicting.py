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
    """From the `(B, 1 + tiles², K)` logits of the whole image and of its windows to `(B, K)`.

    The log-mean-exp of the four best windows keeps a logit of 0 a good threshold, which their
    maximum does not. The whole image has half of the say at two tiles and a quarter at three. From
    four on it cannot see what the windows are there to find, and is one more window.
    """
    whole, windows = logits[:, 0], logits[:, 1:]
    if not windows.shape[1]:
        return whole
    say = 1 - math.isqrt(windows.shape[1]) / 4
    best = (windows if say > 0 else logits).topk(4, dim=1).values.logsumexp(dim=1) - math.log(4)
    return say * whole + (1 - say) * best if say > 0 else best


def _scored(
    classify: nn.Module, batches: Batches, then: Callable[[Tensor], Iterable[T]]
) -> Generator[T | None, None, None]:
    """What `then` makes of each batch's `(B, K)` logits on the CPU, photo by photo."""
    passes = batches.passes(classify)

    def work(views: Tensor, _: object) -> Callable[[], Iterable[T]]:
        wait = passes.start(lambda x: [at_least_float32(classify(x))], views.flatten(0, 1))
        return lambda: then(pool_tiles(wait()[0].unflatten(0, views.shape[:2])))

    return batches.run(passes, work)
