"""The two products between a feature map and a set of classes."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def outnumber_positions(count: int, features: Tensor) -> bool:
    """Whether so many classes outnumber the positions. It only ever chooses an order of products.

    A size that is left open gives False, since a guard would tie an export to one image size.
    """
    return statically_known_true(count > features.shape[2] * features.shape[3])


def score_positions(features: Tensor, weight: Tensor) -> Tensor:
    """w[k]·x[n] for features (B, D, H, W) and weights (K, D), as maps (B, K, H, W)."""
    if outnumber_positions(weight.shape[0], features):
        return F.conv2d(features, weight[:, :, None, None])
    # Faster, as it never reorders the features, but it holds a (B, K, D) gradient.
    maps = torch.bmm(weight.expand(features.shape[0], -1, -1), features.flatten(2))
    return maps.unflatten(2, features.shape[2:])


def pool_positions(features: Tensor, attention: Tensor) -> Tensor:
    """Σ_n a[k,n]·x[n] for features (B, D, H, W) and attention (B, K, H·W), as (B, K, D)."""
    # In this order the gradient comes back in the features' own layout.
    return torch.bmm(features.flatten(2), attention.to(features.dtype).mT).mT
