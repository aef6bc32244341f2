"""The training steps for multi-label heads: plain, and with attention consistency."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mlcls import losses
from mlcls.transforms import HorizontalFlip, Scale

from .batches import Inputs

LOSSES = {
    "bce": losses.BCELoss,
    "weighted_bce": losses.WeightedBCELoss,
    "asymmetric": losses.AsymmetricLoss,
    "focal": losses.FocalLoss,
    "hill": losses.HillLoss,
    "zlpr": losses.ZLPRLoss,
    "two_way": losses.TwoWayLoss,
}
UNKNOWN = -1
FLIP = HorizontalFlip()
FLIP_LOSS = losses.AttentionConsistencyLoss(FLIP)
CORRELATION_LOSS = losses.LabelCorrelationLoss(ignore_index=UNKNOWN)


def create_loss(name: str, targets: Tensor) -> nn.Module:
    if name == "weighted_bce":
        positive_ratio = (targets == 1).sum(dim=0) / (targets != UNKNOWN).sum(dim=0).clamp(min=1)
        return losses.WeightedBCELoss(positive_ratio, ignore_index=UNKNOWN)
    return LOSSES[name](ignore_index=UNKNOWN)


def smaller_view(size: int | tuple[int, int], stride: int) -> Scale:
    """The paper's 192 px for 224, and 256 for 288: whole cells, and at least one fewer."""
    side = size if isinstance(size, int) else max(size)
    if side < 2 * stride:
        raise SystemExit(f"a smaller view needs a --size of at least {2 * stride}")
    return Scale(min(192 / 224, 1 - stride / side), multiple_of=stride)


@dataclass
class PlainStep:
    """The criterion, plus CADM's label correlation loss if it has a weight."""

    criterion: nn.Module
    correlation_weight: float = 0.0

    def __call__(self, model: nn.Module, inputs: Inputs, target: Tensor) -> Tensor:
        return self.loss(model(inputs), target)

    def loss(self, out: tuple, target: Tensor) -> Tensor:
        loss = self.criterion(out.logits, target)
        if self.correlation_weight:
            loss = loss + self.correlation_weight * CORRELATION_LOSS(out.label_vectors, target)
        return loss


@dataclass
class ConsistencyStep:
    """Classify two or four views, and make their maps agree. Weight 0 is plain augmentation."""

    plain: PlainStep
    weight: float
    flip: bool
    shrink: Scale | None

    def __call__(self, model: nn.Module, images: Tensor, target: Tensor) -> Tensor:
        sizes = [images, self.shrink(images)] if self.shrink else [images]
        outs = [model(torch.cat([batch, FLIP(batch)]) if self.flip else batch) for batch in sizes]
        if not hasattr(outs[0], "maps"):
            raise SystemExit("--consistency needs a head with class maps, such as avg_pool")
        target = target.repeat(2 if self.flip else 1, 1)
        loss = sum(self.plain.loss(out, target) for out in outs) / len(outs)
        if self.flip:
            loss = loss + self.weight * sum(FLIP_LOSS(*out.maps.chunk(2)) for out in outs)
        if self.shrink:
            shrunk = losses.AttentionConsistencyLoss(self.shrink)
            loss = loss + self.weight * shrunk(outs[0].maps, outs[1].maps)
        return loss
