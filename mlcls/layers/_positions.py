"""The two products between a feature map and a set of classes."""

import torch
import torch.nn.functional as F
from torch import Tensor


def score_positions(features: Tensor, weight: Tensor) -> Tensor:
    """w[k]·x[n] for features (B, D, H, W) and weights (K, D), as maps (B, K, H, W)."""
    batch, _, height, width = features.shape
    if len(weight) > height * width:
        return F.conv2d(features, weight[:, :, None, None])
    # Faster, as it never reorders the features, but it holds a (B, K, D) gradient.
    maps = torch.bmm(weight.expand(batch, -1, -1), features.flatten(2))
    return maps.unflatten(2, (height, width))


def pool_positions(features: Tensor, attention: Tensor) -> Tensor:
    """Σ_n a[k,n]·x[n] for features (B, D, H, W) and attention (B, K, H·W), as (B, K, D)."""
    # In this order the gradient comes back in the features' own layout.
    return torch.bmm(features.flatten(2), attention.to(features.dtype).mT).mT
