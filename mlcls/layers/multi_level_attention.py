"""MLADG's fusion of several backbone stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes


class MultiLevelAttention(nn.Module):
    """Blend several stages on the last one's grid, letting each channel choose among them.

    From MLADG. The paper states the softmax-weighted sum; the rest is reconstructed.

        X_l = stage l, average-pooled to the last grid and standardised over (D_l, H, W)
        F_l = 1×1 convolution of X_l
        w   = softmax_l MLP_l(mean_n F_l)
        v   = Σ_l w_l ⊙ F_l

    A backbone's stages differ widely in scale, so without the standardising one would dominate.

    Args:
        channels: The widths of the stages, from shallow to deep.
        out_channels: C, the width of the blend.
        dropout: The share of channels dropped from each X_l in training.

    Shapes:
        stages [(B, D_l, H_l, W_l), ...] → features (B, C, H, W) on the last stage's grid

    Examples:
        >>> import torch
        >>> stages = [torch.randn(2, 16, 8, 8), torch.randn(2, 32, 4, 4)]
        >>> MultiLevelAttention([16, 32], 24)(stages).shape
        torch.Size([2, 24, 4, 4])
    """

    def __init__(self, channels: Sequence[int], out_channels: int, *, dropout: float = 0.0) -> None:
        super().__init__()
        check_sizes(stages=len(channels), out_channels=out_channels)
        for width in channels:
            check_sizes(channels=width)
        self.channels = list(channels)
        self.dropout = nn.Dropout2d(dropout)
        self.projections = nn.ModuleList(nn.Conv2d(width, out_channels, 1) for width in channels)
        # A lone stage has weight 1 whatever its gate says.
        gated = channels if len(channels) > 1 else []
        self.gates = nn.ModuleList(_gate(out_channels) for _ in gated)

    def forward(self, stages: Sequence[Tensor]) -> Tensor:
        if isinstance(stages, Tensor) or len(stages) != len(self.channels):
            got = "one tensor" if isinstance(stages, Tensor) else len(stages)
            raise ValueError(f"expected a list of stages of widths {self.channels}, got {got}")
        for stage, width in zip(stages, self.channels, strict=True):
            check_features(stage, width)

        height, width = stages[-1].shape[2:]
        levels = [
            project(self.dropout(F.group_norm(_pool(stage, height, width), 1)))
            for project, stage in zip(self.projections, stages, strict=True)
        ]
        if len(levels) == 1:
            return levels[0]
        scores = [
            gate(level.mean(dim=(2, 3))) for gate, level in zip(self.gates, levels, strict=True)
        ]
        weights = torch.stack(scores).softmax(dim=0)
        return (weights[..., None, None] * torch.stack(levels)).sum(dim=0)


def _pool(stage: Tensor, height: int, width: int) -> Tensor:
    # A CPU pools many times faster in this layout, which the result keeps.
    stage = stage.contiguous(memory_format=torch.channels_last)
    return F.adaptive_avg_pool2d(stage, (height, width))


def _gate(channels: int) -> nn.Module:
    hidden = max(channels // 4, 8)
    return nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
