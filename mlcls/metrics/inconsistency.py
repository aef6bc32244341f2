"""How far a model's maps are from following a transform of the image."""

from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from mlcls.metrics._rows import Array, to_tensor


@runtime_checkable
class _ViewTransform(Protocol):
    def squared_error(self, maps: Tensor, transformed_maps: Tensor) -> Tensor: ...


@torch.no_grad()
def attention_inconsistency(
    maps: Array, transformed_maps: Array, transform: _ViewTransform
) -> Tensor:
    """The attention inconsistency of each image and class. Lower is better.

    Guo et al., "Visual Attention Consistency Under Image Transforms for Multi-Label Image
    Classification", CVPR 2019. The mean over a test set is the figure of their table 2.

        inconsistency[b,k] = mean over (h,w) of (T(M(I)) − M(T(I)))²

    Its unit is the squared logit, so it also falls when the maps merely shrink: report it beside
    the accuracy.

    Args:
        maps: M(I), of shape `(B, K, H, W)`.
        transformed_maps: M(T(I)), of shape `(B, K, H′, W′)`.
        transform: T, the `mlcls.transforms.ViewTransform` that made the second view.

    Returns:
        `(B, K)`, without gradient. Concatenate the batches and take the mean, of everything or
        of the positive labels.

    Examples:
        >>> import torch
        >>> from mlcls.metrics import attention_inconsistency
        >>> from mlcls.transforms import HorizontalFlip
        >>> maps = torch.tensor([[[[0.0, 3.0]], [[1.0, 1.0]]]])
        >>> attention_inconsistency(maps, maps, HorizontalFlip())
        tensor([[9., 0.]])
    """
    if isinstance(transform, type) or not isinstance(transform, _ViewTransform):
        raise TypeError(
            f"expected a ViewTransform as the third argument, got {type(transform).__name__}; "
            "pass the one that made the second view, such as HorizontalFlip() or a drawn warp"
        )
    return transform.squared_error(
        to_tensor("maps", maps), to_tensor("transformed_maps", transformed_maps)
    )
