"""A loss for tag sets in which most positives were never named."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import assert_on_device
from mlcls.losses._base import Reduction, TargetLoss, checked_logits, checked_reduction, reduce


class LargeLossRejection(TargetLoss):
    """Call unknown labels absent, but leave out those that the model is surest of.

    Kim et al., "Large Loss Matters in Weakly Supervised Multi-Label Classification", CVPR 2022.

        L = −y·log p − (1 − y)·log(1 − p)       with y = 0 for an unknown label,
            less the ⌈B·K·share⌉ largest terms of unknown labels in the batch

    A model learns the true negatives before it memorises the false ones, so a large loss marks a
    missing positive. Known labels, present or absent, always count.

    Args:
        ignore_index: The target value that marks an unknown label.
        reduction: `"batchmean"` sums over classes and averages over images, `"mean"` divides by
            B·K; also `"sum"` and `"none"`. A rejected label costs 0.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> criterion = LargeLossRejection(ignore_index=-1, reduction="none")
        >>> criterion(torch.tensor([[0.0, 5.0, 0.0]]), torch.tensor([[1, -1, -1]]), share=0.1)
        tensor([[0.6931, 0.0000, 0.6931]])
    """

    def __init__(
        self, *, ignore_index: int | None = None, reduction: Reduction = "batchmean"
    ) -> None:
        super().__init__(ignore_index)
        self.reduction = checked_reduction(reduction)

    def forward(self, logits: Tensor, target: Tensor, share: float | Tensor = 0.0) -> Tensor:
        """The loss of a batch.

        Args:
            logits: `(B, K)`.
            target: `(B, K)`.
            share: The share of all B·K labels to reject. Start at 0, and raise it as training goes
                on. As a scalar tensor it can change without a new `torch.compile`.
        """
        _check_share(share)
        logits = checked_logits(logits)
        target, unknown = self._read_target(target, logits)
        terms = F.binary_cross_entropy_with_logits(logits, target, reduction="none")
        if unknown is not None:
            terms = terms.masked_fill(_largest(terms.detach(), unknown, share), 0)
        elif self.ignore_index is None and (isinstance(share, Tensor) or share):
            raise ValueError(
                "expected unknown labels to reject, got ignore_index=None; pass ignore_index=-1 "
                "and mark them, as with targets.where(targets > 0, -1)"
            )
        return reduce(terms, self.reduction)


def _check_share(share: float | Tensor) -> None:
    rule = "expected share in [0, 1]"
    if isinstance(share, Tensor):
        check_shape("share", share, hint="pass one number")
        assert_on_device((share >= 0) & (share <= 1), rule)
    elif not 0 <= share <= 1:
        raise ValueError(f"{rule}, got {share!r}; it is a fraction of all labels, such as 0.02")


def _largest(terms: Tensor, among: Tensor, share: float | Tensor) -> Tensor:
    """Which terms are the ⌈B·K·share⌉ largest of those in the mask. The first wins a tie."""
    order = terms.masked_fill(~among, -1).flatten().argsort(descending=True, stable=True)
    rank = torch.arange(order.shape[0], device=order.device)
    count = share * (order.shape[0] * (1 - 1e-6))  # 0.07 * 100 is a little over 7
    return among & torch.zeros_like(among).flatten().scatter(0, order, rank < count).view_as(among)
