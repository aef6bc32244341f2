"""Log-sum-exp pooling of linear class maps."""

import math
from functools import partial
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls.heads.registry import register_head
from mlcls.layers.classifier import Prior, prior_bias, small_weight
from mlcls.layers.maps import log_mean_exp, mean_positions, output_maps, score_positions, unit_rms


class LSEPoolOutput(NamedTuple):
    """What `LSEPoolHead` returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the scores S, without dropout. In eval mode, pooling them and adding
            the bias gives the logits.
    """

    logits: Tensor
    maps: Tensor


@register_head("lse_pool", class_axes={"weight": 0, "context_weight": 0, "bias": 0})
class LSEPoolHead(nn.Module):
    """`lse_pool`: a soft maximum of linear class maps, for CNNs and transformers alike.

    A transformer's patches are sharp, and are best read at their peak. A CNN's cells are noisy,
    and are best read through their mean. Each class has weights for both, w and v:

        u[n]   = x[n] / rms(x[n])
        S[k,n] = w[k]·u[n] + v[k]·mean_m u[m]
        z[k]   = log(mean_n exp(T·S[k,n])) / T + b[k]

    Args:
        temperature: T. Near 0 the pooling is the mean, and it nears the maximum as T grows.
        context: `False` leaves v out, so that each score depends on its own position alone.
        dropout: The share of feature channels dropped.
        prior: The share of images with a label, as one number or one per class.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        features (B, D, H, W) → `LSEPoolOutput`

    Examples:
        >>> import torch
        >>> LSEPoolHead(64, 5)(torch.randn(2, 64, 7, 9)).maps.shape
        torch.Size([2, 5, 7, 9])
    """

    independent_classes = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        temperature: float = 1.0,
        context: bool = True,
        dropout: float = 0.1,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, num_classes=num_classes)
        if not 0 < temperature < math.inf:
            raise ValueError(
                f"expected a positive, finite temperature, got {temperature!r}; for the plain "
                "mean, use avg_pool"
            )
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.temperature = temperature
        self.detach_weight = detach_weight
        self.dropout = nn.Dropout2d(dropout)
        self.weight = small_weight(num_classes, in_channels)
        self.context_weight = small_weight(num_classes, in_channels) if context else None
        self.bias = prior_bias(prior, num_classes)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> LSEPoolOutput:
        check_features(features, self.in_channels)
        normalised = unit_rms(features)
        dropped = self.dropout(normalised)
        map_of = partial(output_maps, self, with_maps=with_maps)
        local = score_positions(dropped, self.weight)
        logits = log_mean_exp(local.flatten(2), self.temperature) + self.bias
        maps = map_of(score_positions, normalised, self.weight, reuse=local)
        if self.context_weight is not None:
            # It is the same at every position, so it passes through the pooling as the bias does.
            context = _score_mean(dropped, self.context_weight)
            logits = logits + context.flatten(1)
            maps = maps + map_of(_score_mean, normalised, self.context_weight, reuse=context)
        return LSEPoolOutput(logits, maps)


def _score_mean(features: Tensor, weight: Tensor) -> Tensor:
    return F.linear(mean_positions(features), weight)[:, :, None, None]
