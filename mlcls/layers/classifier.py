"""How a multi-label classifier starts, and the classifier that reads one vector per class."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes

Prior = float | Sequence[float] | Tensor


def small_weight(*shape: int, input_scale: float = 1.0) -> nn.Parameter:
    """Weights small enough for the bias to decide the first predictions."""
    return nn.Parameter(torch.empty(shape).normal_(std=0.01 / input_scale))


def prior_bias(prior: Prior, num_classes: int) -> nn.Parameter:
    """A bias at logit(prior), which spares training from first learning that labels are rare.

    Args:
        prior: The share of images that have a label, as one number or one per class.

    Examples:
        >>> prior_bias([0.5, 0.25], 2).sigmoid().tolist()
        [0.5, 0.25]
    """
    check_sizes(num_classes=num_classes)
    share = torch.as_tensor(prior, dtype=torch.float64, device="cpu").detach()
    if share.ndim:
        check_shape("prior", share, num_classes, hint="pass one number, or one per class")
    if not ((share >= 0) & (share <= 1)).all():
        raise ValueError(
            f"expected prior, the share of images that have a label, in [0, 1], got {prior}"
        )
    # Measured shares can be exactly 0 or 1.
    return nn.Parameter(torch.empty(num_classes).copy_(share.logit(eps=1e-6)))


class ClassWiseLinear(nn.Module):
    """Score each class from its own vector. It starts with small weights, at the prior.

        z[k] = q[k]·node[k] + r[k]

    Args:
        prior: The share of images that have a label, as one number or one per class.

    Shapes:
        nodes (B, K, C) → logits (B, K)

    Examples:
        >>> ClassWiseLinear(32, 5)(torch.randn(2, 5, 32)).shape
        torch.Size([2, 5])
    """

    def __init__(self, channels: int, num_classes: int, prior: Prior = 0.05) -> None:
        super().__init__()
        check_sizes(channels=channels, num_classes=num_classes)
        self.weight = small_weight(num_classes, channels)
        self.bias = prior_bias(prior, num_classes)

    def forward(self, nodes: Tensor) -> Tensor:
        check_shape("nodes", nodes, "B", *self.weight.shape, hint="pass one vector per class")
        return (nodes * self.weight).sum(dim=-1) + self.bias
