"""The transformer layer that the query heads share."""

import math

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes
from mlcls._precision import at_least_float32


class CrossAttention(nn.Module):
    """A post-norm transformer layer in which a state, such as one query per class, reads tokens.

        a     = softmax((state + its position)·(tokens + their positions) / (temperature·√c))
        state = LayerNorm(state + a·tokens);   state = LayerNorm(state + MLP(state))

    Each of the heads has its own projections, of width c. A new layer adds about the mean token to
    its state, so training starts from average pooling.

    Args:
        width: C, of the state and the tokens.
        num_heads: Must divide `width`.
        hidden: The width of the MLP. Defaults to `width`.
        dropout: Inside the MLP, and on both updates.
        temperature: Divides the scores. Above 1, attention sharpens more slowly.

    Shapes:
        state (B, Q, C) or (1, Q, C), tokens (B, N, C), optional positions of the same shapes
        → state (B, Q, C)

    Examples:
        >>> import torch
        >>> CrossAttention(32)(torch.randn(1, 5, 32), torch.randn(2, 49, 32)).shape
        torch.Size([2, 5, 32])
    """

    def __init__(
        self,
        width: int,
        num_heads: int = 4,
        hidden: int | None = None,
        dropout: float = 0.0,
        temperature: float = 1.0,
    ) -> None:
        super().__init__()
        hidden = width if hidden is None else hidden
        check_sizes(width=width, num_heads=num_heads, hidden=hidden)
        if width % num_heads:
            raise ValueError(f"expected a width that num_heads={num_heads} divides, got {width}")
        if not 0 < temperature < math.inf:
            raise ValueError(f"expected a finite temperature above 0, got {temperature}")
        self.num_heads = num_heads
        self.scale = (width / num_heads) ** -0.5 / temperature
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # The softmax would cancel a bias.
        self.value = nn.Linear(width, width)
        self.merge = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        contract = nn.Linear(hidden, width)
        self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout), contract)
        self.mlp_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)
        for linear in (self.value, self.merge):
            nn.init.eye_(linear.weight)
            nn.init.zeros_(linear.bias)
        nn.init.normal_(contract.weight, std=0.05 / hidden**0.5)

    def forward(
        self,
        state: Tensor,
        tokens: Tensor,
        state_position: Tensor | float = 0.0,
        token_position: Tensor | float = 0.0,
    ) -> Tensor:
        width = self.query.in_features
        check_shape("state", state, "B", "Q", width, hint="for shared queries, pass queries[None]")
        check_shape("tokens", tokens, "B", "N", width, hint="for a map, pass flatten(2).mT")
        queries = self._split_heads(self.query(_placed(state, state_position)))
        keys = self._split_heads(self.key(_placed(tokens, token_position)))
        values = self._split_heads(self.value(tokens))
        # A state that all images share is projected once.
        queries = queries.expand(tokens.shape[0], -1, -1, -1)
        read = F.scaled_dot_product_attention(queries, keys, values, scale=self.scale)
        read = self.merge(rearrange(read, "b h q c -> b q (h c)"))
        state = self.attention_norm(state + self.dropout(read))
        return self.mlp_norm(state + self.dropout(self.mlp(state)))

    def attention(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The weights (B, Q, N), averaged over heads, for inputs that hold their positions."""
        queries, keys = self._split_heads(self.query(queries)), self._split_heads(self.key(keys))
        scores = at_least_float32(queries @ keys.mT) * self.scale
        return scores.softmax(dim=-1).mean(dim=1)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return rearrange(tokens, "b n (h c) -> b h n c", h=self.num_heads)


def _placed(values: Tensor, position: Tensor | float) -> Tensor:
    return values + position if isinstance(position, Tensor) or position else values
