"""Class maps: how positions are scored and pooled, and which maps a head returns."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mlcls._checks import check_features, check_sizes
from mlcls._precision import at_least_float32
from mlcls.layers.classifier import small_weight


class ClassActivationMap(nn.Module):
    """One differentiable map per class, with no ReLU and no normalisation.

    Zhou et al., "Learning Deep Features for Discriminative Localization", CVPR 2016.

        M[k,n] = w[k]·x[n]

    Args:
        detach_weight: Send the maps' gradient to the features only, as the authors of attention
            consistency do. `weight` must then be trained through some other path.

    Shapes:
        features (B, D, H, W) → maps (B, K, H, W)

    Examples:
        >>> import torch
        >>> ClassActivationMap(64, 5)(torch.randn(2, 64, 7, 9)).shape
        torch.Size([2, 5, 7, 9])
    """

    def __init__(self, channels: int, num_classes: int, *, detach_weight: bool = False) -> None:
        super().__init__()
        check_sizes(channels=channels, num_classes=num_classes)
        self.channels = channels
        self.detach_weight = detach_weight
        self.weight = small_weight(num_classes, channels)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> Tensor:
        check_features(features, self.channels)
        return output_maps(self, score_positions, features, self.weight, with_maps=with_maps)

    def extra_repr(self) -> str:
        return f"{self.channels}, {len(self.weight)}"


def outnumber_positions(count: int, features: Tensor) -> bool:
    """Whether so many classes outnumber the positions. It only ever chooses an order of products.

    A size that is left open gives False, since a guard would tie an export to one image size.
    """
    more = count > features.shape[2] * features.shape[3]
    # `torch.jit.trace` makes sizes tensors. Either order is right at every size.
    return bool(more) if isinstance(more, Tensor) else statically_known_true(more)


def score_positions(features: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """w[k]·x[n] + b[k] for features (B, D, H, W) and weights (K, D), as maps (B, K, H, W)."""
    if _is_channels_last(features):
        return F.linear(features.movedim(1, -1), weight, bias).movedim(-1, 1)
    if outnumber_positions(weight.shape[0], features):
        return F.conv2d(features, weight[:, :, None, None], bias)
    # Faster, as it never reorders the features, but it holds a (B, K, D) gradient.
    maps = torch.bmm(weight.expand(features.shape[0], -1, -1), features.flatten(2))
    maps = maps if bias is None else maps + bias[:, None].to(maps.dtype)
    return torch.unflatten(maps, 2, features.shape[2:])


def pool_positions(features: Tensor, attention: Tensor) -> Tensor:
    """Σ_n a[k,n]·x[n] for features (B, D, H, W) and attention (B, K, H·W), as (B, K, D)."""
    flat, attention = features.flatten(2), attention.to(features.dtype)
    # On a CPU, torch 2.11's Inductor gets a softmax's backward wrong behind the other form.
    if _is_channels_last(features) or torch.compiler.is_compiling():
        return torch.bmm(attention, flat.mT)
    return torch.bmm(flat, attention.mT).mT


def mean_positions(features: Tensor) -> Tensor:
    """mean_n x[n] for features (B, D, H, W) or (B, D, N), as (B, D)."""
    flat = features.flatten(2)
    return flat.mT.mean(dim=1) if _is_channels_last(features) else flat.mean(dim=2)


def max_positions(maps: Tensor) -> Tensor:
    """max_n S[n] for maps (B, K, H, W), as (B, K). Of equal peaks, one gets the gradient."""
    flat = maps.flatten(2)
    return (flat.mT.max(dim=1) if _is_channels_last(maps) else flat.max(dim=2)).values


def _is_channels_last(features: Tensor) -> bool:
    """It only chooses the form whose gradient comes back in the features' own layout."""
    return statically_known_true(features.stride(1) == 1)


def unit_rms(features: Tensor) -> Tensor:
    """Each position at a root mean square of 1, whatever the scale of the backbone."""
    normalised = F.rms_norm(features.movedim(1, -1), features.shape[1:2], eps=1e-6)
    return normalised.movedim(-1, 1).to(features.dtype)


def log_mean_exp(scores: Tensor, temperature: float) -> Tensor:
    """log(mean(exp(T·scores))) / T over the last axis of (B, K, N)."""
    wide = at_least_float32(scores)
    peak = wide.detach().amax(dim=-1)
    gaps = wide - peak[..., None]  # so that exp cannot overflow
    if temperature != 1:
        gaps = temperature * gaps
    return peak.add(mean_positions(gaps.exp()).log(), alpha=1 / temperature).to(scores.dtype)


def output_maps(
    owner: nn.Module,
    score: Callable[..., Tensor],
    features: Tensor | Sequence[Tensor],
    *weights: Tensor | None,
    reuse: Tensor | None = None,
    with_maps: bool = True,
) -> Tensor:
    """`score(features, *weights)`, with the weights detached if `owner.detach_weight` says so.

    `reuse` are the maps behind the logits, which came through `owner.dropout`. They serve unless
    it acted, since two views could then never agree. Without `with_maps`, K is 0.
    """
    if not with_maps:
        like = features if isinstance(features, Tensor) else features[-1]
        return like.new_zeros(like.shape[0], 0, *like.shape[2:])
    if owner.detach_weight and torch.is_grad_enabled():
        return score(features, *(w if w is None else w.detach() for w in weights))
    dropout = getattr(owner, "dropout", owner)
    drops = dropout.training and getattr(dropout, "p", 0) > 0
    return score(features, *weights) if reuse is None or drops else reuse
