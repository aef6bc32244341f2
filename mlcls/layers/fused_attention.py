"""Channel attention followed by spatial attention, for use after a residual block."""

import math
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_choice, check_features, check_sizes

Gate = Literal["2sigmoid", "sigmoid"]


class FusedAttention(nn.Module):
    """Reweight a map's channels, then its positions. A new layer is exactly the identity.

    From Chen, Wang and Pan, "Fine-grained image recognition based on interventional attention",
    reconstructed from the paper's prose. With n the positions and d the channels:

    ```text
    U′  = U  ⊙ gate(κ * avg_n U + κ * max_n U)
    out = U′ ⊙ gate(conv7×7([max_d U′ ; mean_d U′]))
    ```

    κ is a convolution along the channels, of size ⌊(log₂D + 1)/2⌋ raised to the next odd number
    if even. Both kernels start at zero, and neither has a bias. The layer works as timm's
    `attn_layer`, and `mlcls.insert_fused_attention` adds it to an existing model.

    Args:
        channels: The width of the map, D.
        gate: `"2sigmoid"` is 2σ, which is 1 at the start. The plain `"sigmoid"` scales features
            by ¼ at the start, which upsets pretrained layers.
        device: Where to make the kernels.
        dtype: Their precision.

    Shape:
        `(B, D, H, W)` to the same.

    Examples:
        >>> import torch
        >>> from mlcls.layers import FusedAttention
        >>> features = torch.rand(2, 64, 7, 7)
        >>> torch.equal(FusedAttention(64)(features), features)
        True
    """

    def __init__(
        self,
        channels: int,
        *,
        gate: Gate = "2sigmoid",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(channels=channels)
        check_choice("gate", gate, get_args(Gate))
        self.channels = channels
        self.gate = gate
        width = int((math.log2(channels) + 1) / 2) | 1
        # Bare parameters, since timm's models give every nn.Conv2d inside them random weights.
        self.channel_kernel = nn.Parameter(torch.empty(1, 1, width, device=device, dtype=dtype))
        self.spatial_kernel = nn.Parameter(torch.empty(1, 2, 7, 7, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.zeros_(self.channel_kernel)
        nn.init.zeros_(self.spatial_kernel)

    def forward(self, features: Tensor) -> Tensor:
        check_features(features, self.channels)
        flat, mean, peak = _with_mean_and_max(features.flatten(2), dim=2)
        # κ is linear, so one convolution serves both the mean and the maximum.
        channel_scores = F.conv1d((mean + peak).mT, self.channel_kernel, padding="same")
        features = flat.view_as(features) * self._gate(channel_scores.mT[..., None])

        features, mean, peak = _with_mean_and_max(features, dim=1)
        spatial_scores = F.conv2d(torch.cat([peak, mean], dim=1), self.spatial_kernel, padding=3)
        return features * self._gate(spatial_scores)

    def extra_repr(self) -> str:
        return f"{self.channels}, gate={self.gate!r}"

    def _gate(self, scores: Tensor) -> Tensor:
        return 2 * scores.sigmoid() if self.gate == "2sigmoid" else scores.sigmoid()


def _with_mean_and_max(values: Tensor, dim: int) -> tuple[Tensor, ...]:
    # A compiler fuses the passes by itself, and a trace that calls Python cannot be saved.
    plain = torch.compiler.is_compiling() or torch.jit.is_tracing()
    return (_MeanAndMax.forward if plain else _MeanAndMax.apply)(values, dim)[:3]


class _MeanAndMax(torch.autograd.Function):
    """The values, with their mean and maximum along an axis, and where that maximum is.

    The three gradients meet here and join in one pass, in the layout that the values' gradient
    has. Autograd would spread each over a whole map in another layout, and then add them up.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(values: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        peak, place = values.max(dim, keepdim=True)
        return values.view_as(values), values.mean(dim, keepdim=True), peak, place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: tuple[Tensor, ...]) -> None:
        ctx.dim = inputs[1]
        ctx.save_for_backward(output[3])
        ctx.save_for_forward(output[3])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        whole, mean, peak, _ = gradients
        total = whole.add(mean, alpha=1 / whole.shape[ctx.dim])
        return total.scatter_add_(ctx.dim, ctx.saved_tensors[0], peak), None

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        change = tangents[0]
        peak = change.gather(ctx.dim, ctx.saved_tensors[0])
        return change.view_as(change), change.mean(ctx.dim, keepdim=True), peak, None
