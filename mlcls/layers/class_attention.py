"""MLADG's two ways to gather one vector per class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.layers.maps import ClassActivationMap, pool_positions

_FLOOR = 1e-3


class ClassAttention(nn.Module):
    """Pool the features once per class, weighted by that class's standardised map.

    MLADG, equations 3 to 5. Dividing by the N positions and γ = β = 1 at the start are our reading.

        S[k,n] = w[k]·v[n]
        a[k,n] = γ[k]·(S[k,n] − mean_n S) / sqrt(var_n S + 1e-5) + β[k]
        x[k]   = (1/N) Σ_n a[k,n]·v[n]

    Shapes:
        features (B, C, H, W) → nodes (B, K, C), maps (B, K, H, W), which are S

    Examples:
        >>> import torch
        >>> nodes, maps = ClassAttention(32, 5)(torch.randn(2, 32, 7, 7))
        >>> nodes.shape
        torch.Size([2, 5, 32])
    """

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.class_maps = ClassActivationMap(channels, num_classes)
        self.scale = nn.Parameter(torch.ones(num_classes))
        self.shift = nn.Parameter(torch.ones(num_classes))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        maps = self.class_maps(features)
        scores = at_least_float32(maps.flatten(2))
        scale, shift = self.scale.to(scores.dtype), self.shift.to(scores.dtype)
        # One group for each class. `F.group_norm` would refuse a lone value.
        attention = torch.group_norm(scores, scale.shape[0], scale, shift)
        return pool_positions(features, attention / scores.shape[-1]), maps


class LabelGuidedAttention(nn.Module):
    """Average the features over the positions that resemble each label's vector.

    MLADG, equations 6 and 7. Projecting the features to the vectors' width is our reading.

        α[k,n] = ReLU(cos(W v[n] + b, e[k]))
        h[k]   = Σ_n α[k,n]·v[n] / max(Σ_n α[k,n], 1e-3)

    The floor lets h fade to zero for a label that resembles no position.

    Args:
        vector_size: E, the width of the label vectors.

    Shapes:
        features (B, C, H, W), label_vectors (K, E) → nodes (B, K, C), attention (B, K, H, W)

    Examples:
        >>> import torch
        >>> layer = LabelGuidedAttention(32, 300)
        >>> nodes, attention = layer(torch.randn(2, 32, 7, 7), torch.randn(5, 300))
        >>> attention.shape
        torch.Size([2, 5, 7, 7])
    """

    def __init__(self, channels: int, vector_size: int) -> None:
        super().__init__()
        check_sizes(channels=channels, vector_size=vector_size)
        self.project = nn.Conv2d(channels, vector_size, 1)

    def forward(self, features: Tensor, label_vectors: Tensor) -> tuple[Tensor, Tensor]:
        check_features(features, self.project.in_channels)
        check_shape("label_vectors", label_vectors, "K", self.project.out_channels)
        projected = self.project(features).movedim(1, -1)
        attention = _cosines(projected.flatten(0, 2), label_vectors).relu()
        attention = torch.unflatten(attention, 0, projected.shape[:3]).movedim(-1, 1)
        alpha = at_least_float32(attention.flatten(2))
        total = F.threshold(alpha.sum(dim=-1, keepdim=True), _FLOOR, _FLOOR)
        return pool_positions(features, alpha / total), attention


def _cosines(first: Tensor, second: Tensor) -> Tensor:
    """Of each row of `first` with each of `second`. One fused norm gives all the length √E."""
    rows, width = at_least_float32(torch.cat([first, second])), int(first.shape[1])
    scaled = F.rms_norm(rows, (width,), eps=1e-12 / width).to(first.dtype)
    first, second = scaled.split([first.shape[0], second.shape[0]])
    return F.linear(first, second / width)
