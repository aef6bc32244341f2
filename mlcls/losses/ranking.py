"""Losses that push every positive above every negative."""

from collections.abc import Sequence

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
        sides = _weigh([-logits, logits], self._read_sides(target, logits))
        return reduce(_softplus(sides.logsumexp(dim=-1)).sum(dim=0), self.reduction)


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
        t_p, t_n = self.positive_temperature, self.negative_temperature
        sides = _weigh([logits / -t_p, logits / t_n], [present, absent])

        def ranking_loss(dim: int) -> Tensor:
            low_positive, high_negative = sides.logsumexp(dim)
            terms = _softplus(torch.add(t_p * low_positive, high_negative, alpha=t_n))
            return terms.sum() / present.any(dim).sum().clamp_min(1)

        return ranking_loss(dim=-1) + ranking_loss(dim=-2)


def _weigh(exponents: Sequence[Tensor], weights: Sequence[Tensor]) -> Tensor:
    """log(weights·exp(exponents)) for the positives and for the negatives, as one (2, B, K)."""
    # relu keeps the slope of log 0 from targets that have a gradient.
    shares = torch.stack([*weights]).relu()
    return (torch.stack([*exponents]) + shares.log()).masked_fill(shares == 0, _EXCLUDED)


def _softplus(values: Tensor) -> Tensor:
    return F.softplus(values, threshold=50)  # Linear from 20, it would be 2e-9 off.
