"""MLADG's two ways to gather one vector per class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.layers.class_activation_map import ClassActivationMap
from mlcls.layers.maps import pool_positions, score_positions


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
        positions = scores.shape[-1]
        standardised = F.layer_norm(scores, (positions,))
        attention = self.scale[:, None] * standardised + self.shift[:, None]
        return pool_positions(features, attention / positions), maps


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
        cosine = score_positions(_unit(self.project(features)), _unit(label_vectors))
        attention = cosine.relu()
        weights = F.normalize(at_least_float32(attention.flatten(2)), p=1, dim=-1, eps=1e-3)
        return pool_positions(features, weights), attention


def _unit(vectors: Tensor) -> Tensor:
    """Unit length along axis 1, whose squares half precision could not sum."""
    wide = at_least_float32(vectors)
    return (wide * wide.square().sum(dim=1, keepdim=True).clamp_min(1e-12).rsqrt()).to(
        vectors.dtype
    )
