"""ADD-GCN's semantic attention module."""

import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.layers._linear import wide_linear
from mlcls.layers._positions import pool_positions, score_positions


class SemanticAttention(nn.Module):
    """Gather one vector per class from the positions where that class's map is high.

    Ye et al., "Attention-Driven Dynamic Graph Convolutional Network for Multi-Label Image
    Recognition", ECCV 2020.

        V[k] = Σ_n a[k,n]·(W x[n] + b)        a[k,n] = σ(S[k,n]) / Σ_m σ(S[k,m])

    Args:
        channels: D, the width of the features.
        out_channels: C, the width of the class vectors.
        official: Take the authors' sum, a = σ(S), which grows with the number of positions.

    Shapes:
        features (B, D, H, W), maps (B, K, H, W) → nodes (B, K, C)

    Examples:
        >>> import torch
        >>> SemanticAttention(64, 32)(torch.randn(2, 64, 7, 7), torch.randn(2, 5, 7, 7)).shape
        torch.Size([2, 5, 32])
    """

    def __init__(self, channels: int, out_channels: int, *, official: bool = False) -> None:
        super().__init__()
        check_sizes(channels=channels, out_channels=out_channels)
        self.official = official
        self.transform = nn.Linear(channels, out_channels)

    def forward(self, features: Tensor, maps: Tensor) -> Tensor:
        weight, bias = self.transform.weight, self.transform.bias
        check_features(features, self.transform.in_features)
        batch, _, height, width = features.shape
        check_shape("maps", maps, batch, "K", height, width)

        if self.official:
            attention = maps.flatten(2).sigmoid()
        else:
            # σ / Σσ, in a form that survives every σ underflowing.
            attention = F.logsigmoid(at_least_float32(maps.flatten(2))).softmax(dim=-1)

        # Pooling and W commute, so project whichever are fewer: classes or positions.
        if maps.shape[1] < height * width:
            nodes = wide_linear(pool_positions(features, attention), weight)
        else:
            nodes = pool_positions(score_positions(features, weight), attention)
        return nodes + (attention.sum(dim=-1, keepdim=True) * bias if self.official else bias)
