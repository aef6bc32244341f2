"""CSRA: average pooling plus class-specific residual attention."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls._precision import at_least_float32
from mlcls.layers._classifier import Prior, prior_bias, small_weight
from mlcls.layers._positions import score_positions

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
        maps: (B, K, H, W), the scores S summed over the attention heads.
    """

    logits: Tensor
    maps: Tensor


class CSRAHead(nn.Module):
    """`csra`: each class's mean score, plus a share of its score where it is strongest.

    Zhu and Wu, "Residual Attention: A Simple but Effective Method for Multi-Label Recognition",
    ICCV 2021. The attention heads are summed, and each has its own w and temperature T:

        S[k,n] = w[k]·x[n] / ‖w[k]‖
        z[k]   = mean_n S[k,n] + λ Σ_n softmax_n(T·S[k,n])·S[k,n]

    Args:
        in_channels: D, the width of the features.
        num_classes: K.
        num_heads: 1, 2, 4, 6 or 8, with the paper's temperatures, of which the last takes the
            maximum when there are several.
        residual_weight: λ. The paper has 0.1 on VOC and 0.5 on COCO.
        dropout: On the features.
        prior: The share of images with a label, as one number or one per class.

    Shapes:
        features (B, D, H, W) → `CSRAOutput`

    Examples:
        >>> import torch
        >>> CSRAHead(64, 5, num_heads=2)(torch.randn(2, 64, 7, 7)).logits.shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        num_heads: int = 4,
        residual_weight: float = 0.1,
        dropout: float = 0.0,
        prior: Prior = 0.05,
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, num_classes=num_classes)
        if num_heads not in _TEMPERATURES:
            raise ValueError(f"expected num_heads to be 1, 2, 4, 6 or 8, got {num_heads!r}")
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.temperatures = _TEMPERATURES[num_heads]
        self.residual_weight = residual_weight
        self.dropout = nn.Dropout(dropout)
        self.weight = small_weight(num_heads * num_classes, in_channels)
        self.bias = prior_bias(prior, num_classes)

    def forward(self, features: Tensor) -> CSRAOutput:
        check_features(features, self.in_channels)
        scores = score_positions(self.dropout(features), F.normalize(self.weight, dim=1))
        scores = at_least_float32(scores).unflatten(1, (-1, self.num_classes))
        maps = scores.sum(dim=1)
        attended = [
            _attend(scores[:, head].flatten(2), temperature)
            for head, temperature in enumerate(self.temperatures)
        ]
        residual = torch.stack(attended).sum(dim=0)
        logits = maps.mean(dim=(2, 3)) + self.residual_weight * residual + self.bias
        return CSRAOutput(logits, maps)


def _attend(scores: Tensor, temperature: float) -> Tensor:
    if temperature == math.inf:
        return scores.amax(dim=-1)
    return ((temperature * scores).softmax(dim=-1) * scores).sum(dim=-1)
