"""Query2Label: one learnt query per class in a transformer decoder."""

from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls.heads.registry import register_head
from mlcls.layers.classifier import ClassWiseLinear, Prior
from mlcls.layers.cross_attention import CrossAttention


class Query2LabelOutput(NamedTuple):
    """What `Query2LabelHead` returns. Its maps come from `Query2LabelHead.attention_maps`.

    Attributes:
        logits: (B, K).
    """

    logits: Tensor


@register_head(
    "query2label", class_axes={"queries": 0, "classifier.weight": 0, "classifier.bias": 0}
)
class Query2LabelHead(nn.Module):
    """`query2label`: every class queries the image for its own evidence.

    Liu et al., "Query2Label: A Simple Transformer Way to Multi-Label Classification", 2021.

        t = LayerNorm(ReLU(W x + b)), then self-attention with sine positions on queries and keys
        h = 0, then cross-attention from h + learnt queries to t
        z[k] = q[k]·LayerNorm(h[k]) + r[k]

    Args:
        width: Of tokens and queries, a multiple of 4. The paper has 2048.
        num_heads: Of the attention.
        hidden: The width of the feed-forward blocks.
        encoder_layers: May be 0. Their time grows with the square of the number of positions.
        decoder_layers: At least 1.
        temperature: Divides the attention scores. The paper has 1, which overfits small datasets.
        dropout: The share of feature channels dropped.
        layer_dropout: Inside the layers. The paper has 0.1.
        prior: The share of images with a label, as one number or one per class.

    Shapes:
        features (B, D, H, W) → `Query2LabelOutput`

    Examples:
        >>> import torch
        >>> Query2LabelHead(64, 5).attention_maps(torch.randn(2, 64, 7, 9)).shape
        torch.Size([2, 5, 7, 9])
    """

    independent_classes = True

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        width: int = 256,
        num_heads: int = 4,
        hidden: int = 256,
        encoder_layers: int = 1,
        decoder_layers: int = 2,
        temperature: float = 10.0,
        dropout: float = 0.3,
        layer_dropout: float = 0.0,
        prior: Prior = 0.05,
    ) -> None:
        super().__init__()
        check_sizes(
            in_channels=in_channels,
            num_classes=num_classes,
            width=width,
            decoder_layers=decoder_layers,
        )
        if encoder_layers < 0:
            raise ValueError(f"expected encoder_layers of at least 0, got {encoder_layers}")
        if width % 4:
            raise ValueError(f"expected a width that 4 divides, for the positions, got {width}")
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.dropout = nn.Dropout2d(dropout)
        self.embed = nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.LayerNorm(width))
        self.queries = nn.Parameter(torch.randn(num_classes, width))
        options = width, num_heads, hidden, layer_dropout, temperature
        self.encoder = nn.ModuleList(CrossAttention(*options) for _ in range(encoder_layers))
        self.decoder = nn.ModuleList(CrossAttention(*options) for _ in range(decoder_layers))
        self.norm = nn.LayerNorm(width)
        self.classifier = ClassWiseLinear(width, num_classes, prior)

    def forward(self, features: Tensor) -> Query2LabelOutput:
        tokens, positions = self._encode(features)
        state = self._decode(tokens, positions, len(self.decoder))
        return Query2LabelOutput(self.classifier(self.norm(state)))

    def attention_maps(self, features: Tensor) -> Tensor:
        """Where each class's query looks in the last layer, as (B, K, H, W) maps that sum to 1."""
        tokens, positions = self._encode(features)
        state = self._decode(tokens, positions, len(self.decoder) - 1)
        last = self.decoder[-1]
        assert isinstance(last, CrossAttention)
        attention = last.attention(state + self.queries, tokens + positions)
        return torch.unflatten(attention, 2, features.shape[2:])

    def _encode(self, features: Tensor) -> tuple[Tensor, Tensor]:
        check_features(features, self.in_channels)
        tokens = self.embed(rearrange(self.dropout(features), "b d h w -> b (h w) d"))
        positions = _sine_positions(features.shape[2], features.shape[3], like=tokens)
        for layer in self.encoder:
            tokens = layer(tokens, tokens, positions, positions)
        return tokens, positions

    def _decode(self, tokens: Tensor, positions: Tensor, depth: int) -> Tensor:
        state = torch.zeros_like(self.queries)[None]
        for layer in list(self.decoder)[:depth]:
            state = layer(state, tokens, self.queries, positions)
        return state


def _sine_positions(height: int, width: int, like: Tensor) -> Tensor:
    """(H·W, C) sines and cosines of the row, then of the column, each scaled to (0, 2π]."""
    dtype = torch.promote_types(like.dtype, torch.float32)
    count = like.shape[-1] // 4
    frequencies = (10_000 ** (-1 / count)) ** torch.arange(count, dtype=dtype, device=like.device)
    rows, columns = (
        torch.arange(1, size + 1, dtype=dtype, device=like.device) / size
        for size in (height, width)
    )
    places = torch.stack(torch.meshgrid(rows, columns, indexing="ij"), dim=-1)
    angles = places[..., None] * (2 * torch.pi * frequencies)
    waves = torch.cat([angles.sin(), angles.cos()], dim=-1)
    return rearrange(waves, "h w side c -> (h w) (side c)").to(like.dtype)
