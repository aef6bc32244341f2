"""From photos to their logits, and to the names of their labels."""

import torch
from torch import Tensor, nn

from mlcls._precision import at_least_float32
from mlcls.inference._batches import Batches
from mlcls.inference._decisions import Decisions

Labels = list[tuple[str, float]]


def predict(
    classify: nn.Module, decisions: Decisions, batches: Batches, top_k: int | None
) -> list[Labels | None]:
    def name(images: Tensor, _: object) -> list[Labels]:
        rows = decisions.labels(classify(images), top_k)
        return [[(decisions.name(k), probability) for k, probability in row] for row in rows]

    return batches.run(classify, name)


def predict_logits(classify: nn.Module, batches: Batches, num_classes: int | None) -> Tensor:
    rows = batches.run(classify, lambda images, _: at_least_float32(classify(images)).cpu())
    empty = torch.empty(num_classes or 0, device="cpu")
    skipped = torch.full_like(next((row for row in rows if row is not None), empty), torch.nan)
    return (
        torch.stack([skipped if row is None else row for row in rows]) if rows else empty[None][:0]
    )
