"""Interventional attention: classify by what the learnt attention adds over a counterfactual."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_sizes
from mlcls.heads.registry import register_head
from mlcls.layers import BilinearAttentionPool, InterventionalAttention
from mlcls.layers.classifier import Prior, prior_bias, small_weight
from mlcls.layers.interventional_attention import Intervention


class InterventionalOutput(NamedTuple):
    """What `InterventionalHead` returns.

    Attributes:
        logits: (B, K), the effect z − z̄ of the attention.
        attention: (B, M, H, W), for `attention_crop` and `attention_erase`.
        parts: (B, M·D), the unit vector f, for `CenterLoss`.
        factual_logits: (B, K), z alone. It predicts well only if it was trained too, as in CAL.
    """

    logits: Tensor
    attention: Tensor
    parts: Tensor
    factual_logits: Tensor


@register_head("interventional", class_axes={"weight": 0, "bias": 0})
class InterventionalHead(nn.Module):
    """`interventional`: bilinear part features, scored against the same under an intervention.

    Chen, Wang and Pan, "Fine-grained image recognition based on interventional attention", with
    the equations of WS-DAN and CAL.

        A, Ā   = InterventionalAttention(x)
        z      = W·scale·BilinearAttentionPool(x, A);   z̄ likewise with Ā
        logits = z − z̄

    Args:
        num_maps: M, the number of parts.
        intervention: `"random"`, `"constant"`, `"shuffle"` or `"reverse"`.
        scale: Multiplies the unit vector before the classifier.
        dropout: On the parts.
        prior: The share of images with a label. Both kinds of logits get a bias that starts at
            its logit, which multi-label losses need. `None` gives the paper's bias-free form.

    Shapes:
        features (B, D, H, W) → `InterventionalOutput`

    Examples:
        >>> import torch
        >>> InterventionalHead(64, 5, num_maps=8)(torch.randn(2, 64, 7, 7)).parts.shape
        torch.Size([2, 512])
    """

    independent_classes = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        num_maps: int = 32,
        intervention: Intervention = "random",
        scale: float = 100.0,
        dropout: float = 0.0,
        prior: Prior | None = 0.05,
    ) -> None:
        super().__init__()
        check_sizes(num_classes=num_classes)
        if not 0 < scale < math.inf:
            raise ValueError(f"expected a finite scale above 0, got {scale}")
        self.num_classes = num_classes
        self.scale = scale
        self.attention = InterventionalAttention(in_channels, num_maps, intervention=intervention)
        self.pool = BilinearAttentionPool()
        self.dropout = nn.Dropout(dropout)
        self.weight = small_weight(num_classes, num_maps * in_channels, input_scale=scale)
        self.bias = None if prior is None else prior_bias(prior, num_classes)

    def forward(self, features: Tensor) -> InterventionalOutput:
        attention, counterfactual = self.attention(features)
        both = self.pool(features, torch.stack([attention, counterfactual], dim=1))
        parts, counterfactual_parts = both.unbind(dim=1)
        # W is linear, and subtracting before it keeps the digits that half precision would lose.
        effect = self._classify(parts - counterfactual_parts)
        return InterventionalOutput(effect, attention, parts.contiguous(), self._classify(parts))

    def _classify(self, parts: Tensor) -> Tensor:
        scaled = self.dropout(self.scale * parts).to(self.weight.dtype)
        return F.linear(scaled, self.weight, self.bias)
