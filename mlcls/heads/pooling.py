"""The baselines: a linear classifier on pooled features."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features
from mlcls.heads.registry import register_head
from mlcls.layers import ClassActivationMap
from mlcls.layers.classifier import Prior, prior_bias
from mlcls.layers.maps import max_positions, mean_positions

_CLASS_AXES = {"class_maps.weight": 0, "bias": 0}


class PoolingOutput(NamedTuple):
    """What a pooling head returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the classifier's weights applied at every position, without the bias.
    """

    logits: Tensor
    maps: Tensor


class _PoolingHead(nn.Module):
    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        dropout: float = 0.0,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.class_maps = ClassActivationMap(in_channels, num_classes, detach_weight=detach_weight)
        self.bias = prior_bias(prior, num_classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> PoolingOutput:
        check_features(features, self.class_maps.channels)
        maps = self.class_maps(features, with_maps=with_maps)
        logits = F.linear(self.dropout(self._pool(features)), self.class_maps.weight, self.bias)
        return PoolingOutput(logits, maps)

    def _pool(self, features: Tensor) -> Tensor:
        raise NotImplementedError


@register_head("avg_pool", class_axes=_CLASS_AXES)
class AvgPoolHead(_PoolingHead):
    """`avg_pool`: a linear classifier on the mean feature.

        z[k] = w[k]·mean_n x[n] + b[k]

    Args:
        dropout: On the pooled features.
        prior: The share of images with a label, as one number or one per class. The bias starts at
            its logit.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        features (B, D, H, W) → `PoolingOutput`

    Examples:
        >>> import torch
        >>> AvgPoolHead(64, 5)(torch.randn(2, 64, 7, 7)).logits.shape
        torch.Size([2, 5])
    """

    independent_classes = True

    def _pool(self, features: Tensor) -> Tensor:
        return mean_positions(features)


@register_head("max_pool", class_axes=_CLASS_AXES)
class MaxPoolHead(_PoolingHead):
    """`max_pool`: a linear classifier on each channel's maximum.

        z[k] = w[k]·max_n x[n] + b[k]

    It has the arguments and shapes of `AvgPoolHead`.

    Examples:
        >>> import torch
        >>> MaxPoolHead(64, 5)(torch.randn(2, 64, 7, 7)).maps.shape
        torch.Size([2, 5, 7, 7])
    """

    independent_classes = True

    def _pool(self, features: Tensor) -> Tensor:
        return max_positions(features)
