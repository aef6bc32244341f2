"""CSRA: average pooling plus class-specific residual attention."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls._precision import at_least_float32
from mlcls.heads.registry import register_head
from mlcls.layers.classifier import Prior, prior_bias, small_weight
from mlcls.layers.maps import mean_positions, output_maps, score_positions

_TEMPERATURES = {
    1: (1,),
    2: (1, math.inf),
    4: (1, 2, 4, math.inf),
    6: (1, 2, 3, 4, 5, math.inf),
    8: (1, 2, 3, 4, 5, 6, 7, math.inf),
}


class CSRAOutput(NamedTuple):
    """What `CSRAHead` returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the scores S summed over the attention heads, without dropout.
    """

    logits: Tensor
    maps: Tensor


@register_head(
    "csra",
    class_axes={"weight": 0, "bias": 0},
    upgrade=lambda options: {"unit_weights": True} | options,
)
class CSRAHead(nn.Module):
    """`csra`: each class's mean score, plus a share of its score where it is strongest.

    Zhu and Wu, "Residual Attention: A Simple but Effective Method for Multi-Label Recognition",
    ICCV 2021. The attention heads are summed, and each has its own w and temperature T:

        S[k,n] = w[k]·x[n]
        z[k]   = mean_n S[k,n] + λ Σ_n softmax_n(T·S[k,n])·S[k,n]

    Args:
        num_heads: 1, 2, 4, 6 or 8, with the paper's temperatures, of which the last takes the
            maximum when there are several.
        residual_weight: λ. The paper has 0.1 on VOC and 0.5 on COCO.
        unit_weights: Divide S by ‖w[k]‖, as the paper does. The logits then take the scale of the
            features, which on a transformer is too large to train well.
        dropout: On the features.
        prior: The share of images with a label, as one number or one per class.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        features (B, D, H, W) → `CSRAOutput`

    Examples:
        >>> import torch
        >>> CSRAHead(64, 5, num_heads=2)(torch.randn(2, 64, 7, 7)).logits.shape
        torch.Size([2, 5])
    """

    independent_classes = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        num_heads: int = 4,
        residual_weight: float = 0.1,
        unit_weights: bool = False,
        dropout: float = 0.0,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, num_classes=num_classes)
        if num_heads not in _TEMPERATURES:
            raise ValueError(f"expected num_heads to be 1, 2, 4, 6 or 8, got {num_heads!r}")
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.detach_weight = detach_weight
        self.temperatures = _TEMPERATURES[num_heads]
        self.residual_weight = residual_weight
        self.unit_weights = unit_weights
        self.dropout = nn.Dropout(dropout)
        self.weight = small_weight(num_heads * num_classes, in_channels)
        self.bias = prior_bias(prior, num_classes)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> CSRAOutput:
        check_features(features, self.in_channels)
        scores = self._score(self.dropout(features), self.weight)
        summed = scores.sum(dim=1)
        residual = _attend(scores.flatten(3).contiguous(), self.temperatures)
        logits = mean_positions(summed).add(residual, alpha=self.residual_weight) + self.bias
        maps = output_maps(
            self, self._sum, features, self.weight, reuse=summed, with_maps=with_maps
        )
        return CSRAOutput(logits, maps)

    def _sum(self, features: Tensor, weight: Tensor) -> Tensor:
        return self._score(features, weight).sum(dim=1)

    def _score(self, features: Tensor, weight: Tensor) -> Tensor:
        """S, as (B, heads, K, H, W)."""
        scores = at_least_float32(score_positions(features, weight))
        if self.unit_weights:
            # Dividing the scores by ‖w‖ spares a normalised copy of the weights.
            scores = scores / at_least_float32(weight).norm(dim=1).clamp_min(1e-12)[:, None, None]
        return torch.unflatten(scores, 1, (-1, self.num_classes))


def _attend(scores: Tensor, temperatures: Sequence[float]) -> Tensor:
    """Σ_n softmax_n(T·S)·S for scores (B, heads, K, N), summed over the heads."""
    if len(temperatures) == 1:  # Its T is 1.
        return (scores.softmax(dim=-1) * scores).sum(dim=(1, 3))
    soft, hard = scores.split([len(temperatures) - 1, 1], dim=1)
    # Filled in on the device, since a copy from the host would wait for it.
    finite = torch.stack([scores.new_full((1, 1), value) for value in temperatures[:-1]])
    return ((finite * soft).softmax(dim=-1) * soft).sum(dim=(1, 3)) + hard.amax(dim=(1, 3))
