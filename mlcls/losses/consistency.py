"""The attention consistency loss."""

import torch
from torch import Tensor, nn

from mlcls._checks import check_choice, check_shape
from mlcls._targets import TARGET_RULE, check_ignore_index
from mlcls.transforms.base import ViewTransform, check_transform


class AttentionConsistencyLoss(nn.Module):
    """Make the maps of a transformed image equal the transformed maps of the image.

    Guo et al., "Visual Attention Consistency Under Image Transforms for Multi-Label Image
    Classification", CVPR 2019.

        L_T = mean over (b,k,h,w) of (T(M(I)) − M(T(I)))²
        L   = L_cls + λ·L_T

    Cells without a counterpart are left out, and maps may differ in size. Gradients reach both
    views. To keep them from the classifier's weights, as the authors do, make the maps with
    `detach_weight=True`.

    The default reduction is the paper's mean, so its λ = 1 holds as printed beside a classification
    loss that is *summed* over classes, as those of `mlcls.losses` are by default. Beside a mean
    over classes, the same balance is λ/K.

    Args:
        transform: T, the transform that made the second view.
        reduction: `"mean"` over the maps that count, their `"sum"`, that sum over the number of
            images (`"batchmean"`), or `"none"` for `(B, K)`. Each map is averaged over its cells.
        ignore_index: The target that marks an unknown label, which does not count as positive.

    Example:
        >>> import torch
        >>> from mlcls.losses.consistency import AttentionConsistencyLoss
        >>> from mlcls.transforms import HorizontalFlip
        >>> criterion = AttentionConsistencyLoss(HorizontalFlip())
        >>> maps = torch.tensor([[[[0.0, 3.0]], [[1.0, 1.0]]]])
        >>> criterion(maps, maps.flip(-1)), criterion(maps, maps)
        (tensor(0.), tensor(4.5000))
        >>> criterion(maps, maps, torch.tensor([[1, 0]]))  # the positive labels only
        tensor(9.)
    """

    def __init__(
        self, transform: ViewTransform, *, reduction: str = "mean", ignore_index: int | None = None
    ) -> None:
        super().__init__()
        check_transform(transform)
        check_choice("reduction", reduction, ("mean", "batchmean", "sum", "none"))
        check_ignore_index(ignore_index)
        self.transform = transform
        self.reduction = reduction
        self.ignore_index = ignore_index

    def forward(
        self, maps: Tensor, transformed_maps: Tensor, target: Tensor | None = None
    ) -> Tensor:
        """Compare the maps of two views.

        Args:
            maps: M(I), of shape `(B, K, H, W)`.
            transformed_maps: M(T(I)), of shape `(B, K, H′, W′)`.
            target: `(B, K)`. If given, only the positive labels count, each weighted by its target.
        """
        error = self.transform.squared_error(maps, transformed_maps)
        weight = torch.ones_like(error) if target is None else self._positives(target, error)
        loss = weight * error
        if self.reduction == "mean":
            count = weight.sum()
            return loss.sum() / torch.where(count > 0, count, 1)
        if self.reduction == "batchmean":
            return loss.sum() / loss.shape[0]
        return loss.sum() if self.reduction == "sum" else loss

    def _positives(self, target: Tensor, error: Tensor) -> Tensor:
        check_shape("target", target, *error.shape, hint="pass one multi-hot row per image")
        weight = target.to(error.dtype)
        if self.ignore_index is not None:
            weight = weight.masked_fill(weight == self.ignore_index, 0)
        torch._assert_async(((weight >= 0) & (weight <= 1)).all(), TARGET_RULE)
        return weight
