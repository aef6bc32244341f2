"""The `maps` of a head's output, which a loss may compare between two views of an image."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn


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
