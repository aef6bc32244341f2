"""Channel attention followed by spatial attention, for use after a residual block."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_choice, check_features, check_sizes


class FusedAttention(nn.Module):
    def __init__(
        self,
        channels: int,
        *,
        gate: Literal["2sigmoid", "sigmoid"] = "2sigmoid",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Reweight a map's channels, then its positions."""
        super().__init__()
        check_sizes(channels=channels)
        check_choice("gate", gate, ("2sigmoid", "sigmoid"))
        self.channels, self.gate = channels, gate
        width = int((math.log2(channels) + 1) / 2) | 1  # the next odd number, if even
        # Bare parameters, since timm's models give every nn.Conv2d inside them random weights.
        self.channel_kernel = nn.Parameter(torch.zeros(1, 1, width, device=device, dtype=dtype))
        self.spatial_kernel = nn.Parameter(torch.zeros(1, 2, 7, 7, device=device, dtype=dtype))

    def forward(self, features: Tensor) -> Tensor:
        check_features(features, self.channels)
        pooled = features.mean((2, 3)) + features.amax((2, 3))
        channel_gate = self._gate(F.conv1d(pooled[:, None], self.channel_kernel, padding="same"))
        gated = features * channel_gate[:, 0, :, None, None]
        summary = torch.stack([gated.amax(1), gated.mean(1)], dim=1)
        return gated * self._gate(F.conv2d(summary, self.spatial_kernel, padding=3))

    def _gate(self, scores: Tensor) -> Tensor:
        return scores.sigmoid() * (2 if self.gate == "2sigmoid" else 1)
