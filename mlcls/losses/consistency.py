"""The attention consistency loss."""

from typing import Literal, get_args

import torch
from torch import Tensor

from mlcls._checks import check_choice
from mlcls.losses._base import Reduction, TargetLoss, checked_reduction, reduce
from mlcls.transforms.base import ViewTransform, aligned_maps, area_mean, check_transform

Distance = Literal["squared", "absolute"]

_SMALLEST_PEAK = 1e-5


class AttentionConsistencyLoss(TargetLoss):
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
        transform: T, the transform that made the second view. For an augmentation of your own,
            describe its draw as an `AffineWarp`.
        distance: `"squared"`, as above, or `"absolute"`, the L1 distance.
        normalize: Compare ReLU(M) / max M in place of M, so that shrinking the maps gains nothing.
            Each view takes its maximum, of at least 1e-5, over the area that both show.
        reduction: `"mean"` over the maps that count, their `"sum"`, that sum over the number of
            images (`"batchmean"`), or `"none"` for `(B, K)`. Each map is averaged over its cells.
        ignore_index: The target that marks an unknown label, which does not count as positive.

    Examples:
        >>> import torch
        >>> from mlcls.losses import AttentionConsistencyLoss
        >>> from mlcls.transforms import HorizontalFlip
        >>> criterion = AttentionConsistencyLoss(HorizontalFlip())
        >>> maps = torch.tensor([[[[0.0, 3.0]], [[1.0, 1.0]]]])
        >>> criterion(maps, maps.flip(-1)), criterion(maps, maps)
        (tensor(0.), tensor(4.5000))
        >>> criterion(maps, maps, torch.tensor([[1, 0]]))  # the positive labels only
        tensor(9.)
    """

    def __init__(
        self,
        transform: ViewTransform,
        *,
        distance: Distance = "squared",
        normalize: bool = False,
        reduction: Reduction = "mean",
        ignore_index: int | None = None,
    ) -> None:
        super().__init__(ignore_index)
        check_transform(transform)
        check_choice("distance", distance, get_args(Distance))
        self.transform = transform
        self.distance = distance
        self.normalize = normalize
        self.reduction = checked_reduction(reduction)

    def forward(
        self, maps: Tensor, transformed_maps: Tensor, target: Tensor | None = None
    ) -> Tensor:
        """Compare the maps of two views.

        Args:
            maps: M(I), of shape `(B, K, H, W)`.
            transformed_maps: M(T(I)), of shape `(B, K, H′, W′)`, or those of all tiles.
            target: `(B, K)`. If given, only the positive labels count, each weighted by its target.
        """
        error = self._error(maps, transformed_maps)
        if target is None:
            return reduce(error, self.reduction)
        positive, _ = self._read_target(target, error)
        if self.reduction != "mean":
            return reduce(positive * error, self.reduction)
        count = positive.sum()
        return (positive * error).sum() / torch.where(count > 0, count, 1)

    def _error(self, maps: Tensor, transformed_maps: Tensor) -> Tensor:
        """The mean distance of each pair of maps, as (B, K)."""
        if self.distance == "squared" and not self.normalize:
            return self.transform.squared_error(maps, transformed_maps)  # which it may override
        expected, observed, share = aligned_maps(self.transform, maps, transformed_maps)
        if self.normalize:
            expected, observed = _normalized(expected, share), _normalized(observed, share)
        gap = expected - observed
        return area_mean(gap.square() if self.distance == "squared" else gap.abs(), share)


def _normalized(maps: Tensor, share: Tensor | None) -> Tensor:
    shown = maps.relu() if share is None else maps.relu() * (share > 0)
    return shown / shown.amax(2, keepdim=True).clamp_min(_SMALLEST_PEAK)
