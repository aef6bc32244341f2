"""The `maps` of a head's output, which a loss may compare between two views of an image."""

from torch import Tensor, nn


def no_maps(features: Tensor) -> Tensor:
    """What `with_maps=False` leaves in their place: (B, 0, H, W)."""
    return features.new_zeros(features.shape[0], 0, *features.shape[2:])


def drops(dropout: nn.Module) -> bool:
    """Whether this dropout acts now. Maps must go without it, or two views could never agree."""
    return dropout.training and getattr(dropout, "p", 0) > 0


def weight_for_maps(weight: Tensor, detach: bool) -> Tensor:
    return weight.detach() if detach else weight
