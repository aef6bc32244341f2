"""Losses that push every positive above every negative."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls.losses._base import Reduction, TargetLoss, checked_logits, checked_reduction, reduce

# Stands in for log 0: its exponential is 0, and unlike −∞ it leaves gradients finite.
_EXCLUDED = -1e30


class ZLPRLoss(TargetLoss):
    """A softmax-like loss that ranks positives above zero and negatives below it.

    Su et al., "ZLPR: A Novel Loss for Multi-label Classification", 2022. Per image:

        L = log(1 + Σ_k y[k]·exp(−z[k])) + log(1 + Σ_k (1 − y[k])·exp(z[k]))

    Args:
        ignore_index: The target value that marks an unknown label.
        reduction: `"batchmean"` or `"mean"` average over images; also `"sum"` and `"none"`.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B,) with `"none"`

    Examples:
        >>> import torch
        >>> ZLPRLoss()(torch.zeros(1, 3), torch.tensor([[1, 0, 0]]))
        tensor(1.7918)
    """

    def __init__(
        self, *, ignore_index: int | None = None, reduction: Reduction = "batchmean"
    ) -> None:
        super().__init__(ignore_index)
        self.reduction = checked_reduction(reduction)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = checked_logits(logits)
        present, absent = self._read_sides(target, logits)
        low_positives = _weigh(-logits, present).logsumexp(dim=1)
        high_negatives = _weigh(logits, absent).logsumexp(dim=1)
        return reduce(_softplus(low_positives) + _softplus(high_negatives), self.reduction)


class TwoWayLoss(TargetLoss):
    """Rank the labels within each image, and the images of the batch within each class.

    Kobayashi, "Two-Way Multi-Label Loss", CVPR 2023. For a row or a column with a positive:

        ℓ = softplus(T_n·log Σ (1 − y)·exp(z/T_n) + T_p·log Σ y·exp(−z/T_p))
        L = the mean of ℓ over those rows + its mean over those columns

    Adding a constant to all logits changes nothing, so tune thresholds before deciding on labels.

    Args:
        positive_temperature: T_p.
        negative_temperature: T_n.
        ignore_index: The target value that marks an unknown label.

    Shapes:
        logits (B, K), target (B, K) → a scalar

    Examples:
        >>> import torch
        >>> TwoWayLoss()(torch.zeros(2, 2), torch.eye(2))
        tensor(1.3863)
    """

    def __init__(
        self,
        *,
        positive_temperature: float = 4.0,
        negative_temperature: float = 1.0,
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(ignore_index)
        for temperature in (positive_temperature, negative_temperature):
            if not 0 < temperature < torch.inf:
                raise ValueError(f"expected a finite temperature above 0, got {temperature}")
        self.positive_temperature = positive_temperature
        self.negative_temperature = negative_temperature

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        logits = checked_logits(logits)
        present, absent = self._read_sides(target, logits)
        positives = _weigh(-logits / self.positive_temperature, present)
        negatives = _weigh(logits / self.negative_temperature, absent)

        def ranking_loss(dim: int) -> Tensor:
            low_positive = self.positive_temperature * positives.logsumexp(dim)
            high_negative = self.negative_temperature * negatives.logsumexp(dim)
            with_positive = (present > 0).any(dim).sum()
            return _softplus(low_positive + high_negative).sum() / with_positive.clamp_min(1)

        return ranking_loss(dim=1) + ranking_loss(dim=0)


def _weigh(exponents: Tensor, weights: Tensor) -> Tensor:
    """The logarithm of weights·exp(exponents)."""
    counts = weights > 0
    return torch.where(counts, exponents + torch.where(counts, weights, 1.0).log(), _EXCLUDED)


def _softplus(values: Tensor) -> Tensor:
    """Exact, whereas `F.softplus` turns linear above 20."""
    return -F.logsigmoid(-values)
