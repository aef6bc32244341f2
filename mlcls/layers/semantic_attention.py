"""ADD-GCN's semantic attention module."""

import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.layers.maps import outnumber_positions, pool_positions


class SemanticAttention(nn.Module):
    """Gather one vector per class from the positions where that class's map is high.

    Ye et al., "Attention-Driven Dynamic Graph Convolutional Network for Multi-Label Image
    Recognition", ECCV 2020.

        V[k] = Σ_n a[k,n]·(W x[n] + b)        a[k,n] = σ(S[k,n]) / Σ_m σ(S[k,m])

    Args:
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
        check_features(features, self.transform.in_features)
        batch, _, height, width = features.shape
        check_shape("maps", maps, batch, "K", height, width)

        scores = at_least_float32(maps.flatten(2))
        attention = F.logsigmoid(scores).softmax(dim=-1)  # σ / Σσ, even if every σ underflows

        # A weighted mean and W commute, so project whichever are fewer: positions or classes.
        if outnumber_positions(maps.shape[1], features):
            projected = self.transform(features.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
            nodes = pool_positions(projected, attention)
        else:
            nodes = self.transform(pool_positions(features, attention))
        return nodes * scores.sigmoid().sum(-1, keepdim=True).to(nodes) if self.official else nodes
