"""Binary cross-entropy, plain and weighted by how common each label is."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import to_device
from mlcls.losses._base import PerLabelLoss, Reduction


class BCELoss(PerLabelLoss):
    """Binary cross-entropy on logits.

        y′ = (1 − ε)·y + ε/2
        L  = −pos_weight·y′·log p − (1 − y′)·log(1 − p)

    Args:
        label_smoothing: ε.
        pos_weight: The weight of positives, as one number or one per class.
        ignore_index: The target value that marks an unknown label.
        reduction: `"batchmean"` sums over classes and averages over images, `"mean"` averages
            over the known labels; also `"sum"` and `"none"`.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> BCELoss(ignore_index=-1)(torch.zeros(1, 3), torch.tensor([[1, 0, -1]]))
        tensor(1.3863)
    """

    pos_weight: Tensor | None

    def __init__(
        self,
        *,
        label_smoothing: float = 0.0,
        pos_weight: float | Sequence[float] | Tensor | None = None,
        ignore_index: int | None = None,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__(ignore_index, reduction)
        if not 0 <= label_smoothing <= 1:
            raise ValueError(f"expected label_smoothing in [0, 1], got {label_smoothing}")
        self.label_smoothing = label_smoothing
        if pos_weight is not None:
            pos_weight = _per_class("pos_weight", pos_weight, highest=torch.inf)
        self.register_buffer("pos_weight", pos_weight)

    def _terms(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.label_smoothing:
            target = target * (1 - self.label_smoothing) + self.label_smoothing / 2
        pos_weight = self.pos_weight
        if pos_weight is not None:
            pos_weight = _matched("pos_weight", pos_weight, logits)
        return F.binary_cross_entropy_with_logits(
            logits, target, pos_weight=pos_weight, reduction="none"
        )


class WeightedBCELoss(PerLabelLoss):
    """Binary cross-entropy that weighs the rarer side of each label more.

    Used by Guo et al., "Visual Attention Consistency Under Image Transforms for Multi-Label Image
    Classification", CVPR 2019.

        L = −exp(1 − ρ)·y·log p − exp(ρ)·(1 − y)·log(1 − p)

    Args:
        positive_ratio: ρ, the share of training images that have each label.
        ignore_index: The target value that marks an unknown label.
        reduction: As for `BCELoss`.

    Shapes:
        logits (B, K), target (B, K) → a scalar, or (B, K) with `"none"`

    Examples:
        >>> import torch
        >>> WeightedBCELoss([0.0, 1.0])(torch.zeros(1, 2), torch.tensor([[0, 1]]))
        tensor(1.3863)
    """

    positive_ratio: Tensor

    def __init__(
        self,
        positive_ratio: float | Sequence[float] | Tensor,
        *,
        ignore_index: int | None = None,
        reduction: Reduction = "batchmean",
    ) -> None:
        super().__init__(ignore_index, reduction)
        self.register_buffer("positive_ratio", _per_class("positive_ratio", positive_ratio, 1))

    def _terms(self, logits: Tensor, target: Tensor) -> Tensor:
        ratio = _matched("positive_ratio", self.positive_ratio, logits)
        # `weight` acts on both sides, so positives get exp(ρ)·exp(1 − 2ρ).
        return F.binary_cross_entropy_with_logits(
            logits, target, weight=ratio.exp(), pos_weight=(1 - 2 * ratio).exp(), reduction="none"
        )


def _per_class(name: str, values: float | Sequence[float] | Tensor, highest: float) -> Tensor:
    # Plain numbers would take torch's default dtype, which may be half precision.
    wide = torch.promote_types(torch.get_default_dtype(), torch.float32)
    values = torch.as_tensor(values, dtype=None if hasattr(values, "dtype") else wide)
    values = values.detach().clone()
    if values.ndim:
        check_shape(name, values, "K", hint="pass one number, or one per class")
    invalid = ~(values.isfinite() & (values >= 0) & (values <= highest))
    if invalid.any():
        raise ValueError(
            f"expected finite {name} from 0 to {highest}, got {values[invalid][0]:g} "
            f"for class {int(invalid.flatten().nonzero()[0])}"
        )
    return values


def _matched(name: str, values: Tensor, logits: Tensor) -> Tensor:
    if values.ndim:
        check_shape(name, values, logits.shape[1], hint="it needs one value per class")
    # Values left on the CPU must not make every step wait for the GPU.
    return to_device(values, logits.device, logits.dtype)
