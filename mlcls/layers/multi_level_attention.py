"""MLADG's fusion of several backbone stages."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true

from mlcls._checks import check_features, check_sizes
from mlcls.layers.maps import mean_positions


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

    def forward(
        self, stages: Sequence[Tensor], *, with_dropout: bool = True, standardised: bool = False
    ) -> Tensor:
        """With `standardised`, the stages are those that `standardise` gave."""
        inputs = stages if standardised else self.standardise(stages)
        if with_dropout and self.dropout.training and self.dropout.p:
            # One draw serves all stages.
            kept = self.dropout(inputs[0].new_ones(inputs[0].shape[0], sum(self.channels), 1, 1))
            inputs = [x * k for x, k in zip(inputs, kept.split(self.channels, dim=1), strict=True)]
        levels = [project(stage) for project, stage in zip(self.projections, inputs, strict=True)]
        if len(levels) == 1:
            return levels[0]
        # Side by side, the levels share each operator and keep their memory format.
        count, together = len(levels), torch.cat(levels, dim=1)
        means = mean_positions(together).chunk(count, dim=1)
        scores = [gate(mean) for gate, mean in zip(self.gates, means, strict=True)]
        weights = torch.stack(scores, dim=1).softmax(dim=1).flatten(1).to(together.dtype)
        first, *others = (weights[..., None, None] * together).chunk(count, dim=1)
        return sum(others, first)

    def standardise(self, stages: Sequence[Tensor]) -> list[Tensor]:
        """Each X_l."""
        if isinstance(stages, Tensor) or len(stages) != len(self.channels):
            got = "one tensor" if isinstance(stages, Tensor) else len(stages)
            raise ValueError(f"expected a list of stages of widths {self.channels}, got {got}")
        for stage, width in zip(stages, self.channels, strict=True):
            check_features(stage, width)
        pooled = [*(_pool(stage, like=stages[-1]) for stage in stages[:-1]), stages[-1]]
        return [F.group_norm(stage, 1) for stage in pooled]


def _pool(stage: Tensor, like: Tensor) -> Tensor:
    """Adaptive average pooling, without torch's, for which CUDA has no deterministic backward."""
    (height, width), (rows, columns) = stage.shape[2:], like.shape[2:]
    divides = (height % rows == 0) & (width % columns == 0)
    # A trace, whose sizes are tensors, and an export with open sizes must suit every size.
    if not isinstance(divides, Tensor) and statically_known_true(divides):
        window = height // rows, width // columns
        return stage if window == (1, 1) else F.avg_pool2d(stage, window)
    down, across = _windows(stage, 2, rows), _windows(stage, 3, columns)
    return torch.einsum("ih,bdhj->bdij", down, stage @ across.T)


def _windows(stage: Tensor, axis: int, count: int) -> Tensor:
    """(count, size) weights that average the cells which each of `count` equal parts touches."""
    size = stage.shape[axis]
    part = torch.arange(count, device=stage.device)[:, None]
    cell = torch.arange(size, device=stage.device)
    touches = ((cell + 1) * count > part * size) & (cell * count < (part + 1) * size)
    return touches.to(stage.dtype) / touches.sum(dim=1, keepdim=True)


def _gate(channels: int) -> nn.Module:
    hidden = max(channels // 4, 8)
    return nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))
