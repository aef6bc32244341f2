"""Losses that turn down the labels a model already gets right."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls.losses._base import PerLabelLoss, Reduction


class AsymmetricLoss(PerLabelLoss):
    """Focus on hard negatives, and drop the easiest ones altogether.

    Ridnik et al., "Asymmetric Loss for Multi-Label Classification", ICCV 2021.

        p_m = max(p − margin, 0)
        L   = −y·(1 − p)^γ₊·log p − (1 − y)·p_m^γ₋·log(1 − p_m)

    Nothing is clamped inside a logarithm, so a badly wrong positive keeps its full gradient.

    Args:
        gamma_pos: γ₊. The default is the paper's; timm has 1.
        gamma_neg: γ₋.
        margin: Negatives with a lower probability cost nothing.
        detach_focus: Treat the weights (1 − p)^γ₊ and p_m^γ₋ as constants, as the authors' training
            code does. The value is the same, and the gradient on negatives several times smaller.
        ignore_index: The target value that marks an unknown label.
        reduction: As for `BCELoss`.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> AsymmetricLoss()(torch.tensor([[0.0, -4.0]]), torch.tensor([[1, 0]]))
        tensor(0.6931)
    """

    def __init__(
        self,
        *,
        gamma_pos: float = 0.0,
        gamma_neg: float = 4.0,
        margin: float = 0.05,
        detach_focus: bool = False,
        ignore_index: int | None = None,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__(ignore_index, reduction)
        for gamma in (gamma_pos, gamma_neg):
            if not 0 <= gamma < torch.inf:
                raise ValueError(f"expected a finite gamma of at least 0, got {gamma}")
        # float32 would round a smaller margin away, and leave log 0.
        if not (margin == 0 or 1e-6 <= margin < 1):
            raise ValueError(f"expected a margin of 0, or from 1e-6 to below 1, got {margin}")
        self.gamma_pos = gamma_pos
        self.gamma_neg = gamma_neg
        self.margin = margin
        self.detach_focus = detach_focus

    def _terms(self, logits: Tensor, target: Tensor) -> Tensor:
        positive = log_p = F.logsigmoid(logits)
        if self.gamma_pos or not self.margin:
            log_not_p = F.logsigmoid(-logits)
        if self.gamma_pos:
            positive = (self.gamma_pos * self._focus(log_not_p)).exp() * log_p
        if self.margin:
            shifted = F.relu(logits.sigmoid() - self.margin)
            negative = _power(self._focus(shifted), self.gamma_neg) * (-shifted).log1p()
        else:
            negative = (self.gamma_neg * self._focus(log_p)).exp() * log_not_p
        return (target - 1) * negative - target * positive

    def _focus(self, values: Tensor) -> Tensor:
        return values.detach() if self.detach_focus else values


class FocalLoss(AsymmetricLoss):
    """Focus on hard labels, positive and negative alike.

    Lin et al., "Focal Loss for Dense Object Detection", ICCV 2017, without its α.

        L = −y·(1 − p)^γ·log p − (1 − y)·p^γ·log(1 − p)

    Args:
        gamma: γ. With 0 this is binary cross-entropy.
        ignore_index: The target value that marks an unknown label.
        reduction: As for `BCELoss`.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> FocalLoss()(torch.zeros(1, 1), torch.ones(1, 1))
        tensor(0.1733)
    """

    def __init__(
        self,
        *,
        gamma: float = 2.0,
        ignore_index: int | None = None,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__(
            gamma_pos=gamma,
            gamma_neg=gamma,
            margin=0,
            ignore_index=ignore_index,
            reduction=reduction,
        )


class HillLoss(PerLabelLoss):
    """For data with missing positives: a negative that scores very high gets little gradient.

    Zhang et al., "Simple and Robust Loss Design for Multi-Label Learning with Missing Labels",
    2021.

        p̃ = σ(z − 1)
        L = −y·(1 − p̃)²·log p̃ + (1 − y)·(1.5 − p)·p²

    Args:
        ignore_index: The target value that marks an unknown label.
        reduction: As for `BCELoss`.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> HillLoss()(torch.zeros(1, 1), torch.zeros(1, 1))
        tensor(0.2500)
    """

    def __init__(
        self, *, ignore_index: int | None = None, reduction: Reduction = "batchmean"
    ) -> None:
        super().__init__(ignore_index, reduction)

    def _terms(self, logits: Tensor, target: Tensor) -> Tensor:
        probability, lowered = logits.sigmoid(), logits - 1
        positive = (-lowered).sigmoid().square() * F.logsigmoid(lowered)
        return (1 - target) * (1.5 - probability) * probability.square() - target * positive


def _power(base: Tensor, exponent: float) -> Tensor:
    if 0 < exponent < 1:
        base = base.clamp_min(torch.finfo(base.dtype).tiny)  # The slope at 0 is infinite.
    return base**exponent
