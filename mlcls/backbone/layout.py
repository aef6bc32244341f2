"""What timm's models offer, and the layouts in which they give their final features."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn


class TimmModel(nn.Module):
    """For annotations: what is used of timm's models, which have no base class of their own."""

    feature_info: list[dict[str, Any]]
    forward_features: Callable[[Tensor], Tensor]
    forward_head: Callable[..., Tensor]
    forward_intermediates: Callable[..., tuple[Tensor, list[Tensor]]]
    group_matcher: Callable[..., dict[str, Any]]
    set_grad_checkpointing: Callable[[bool], None]
    set_input_size: Callable[..., None]


def to_nchw(model: nn.Module, features: Tensor, grid: Sequence[int]) -> Tensor:
    """A timm model's final features as (B, D, H, W). The grid matters only for tokens."""
    if features.ndim == 3:  # class and register tokens come first
        return features[:, -grid[0] * grid[1] :].unflatten(1, grid).permute(0, 3, 1, 2)
    channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
    return features.permute(0, 3, 1, 2) if channels_last else features


def is_shuffled(model: nn.Module, final: Tensor, stages: Sequence[Tensor]) -> bool:
    """Whether the final features are the last stage in another order, which no mean would show."""
    ours, theirs = to_nchw(model, final, stages[-1].shape[2:]).flatten(2), stages[-1].flatten(2)
    return not ours.equal(theirs) and ours.sort().values.equal(theirs.sort().values)
