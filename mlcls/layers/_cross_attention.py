"""The transformer layer that the query heads share."""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mlcls._checks import check_sizes
from mlcls._precision import at_least_float32


class CrossAttentionLayer(nn.Module):
    """A post-norm transformer layer in which a state (B, Q, C) reads tokens (B, N, C).

    Positions are added to the queries and keys, and never to the values.
    """

    def __init__(self, width: int, num_heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        check_sizes(width=width, num_heads=num_heads, hidden=hidden)
        if width % num_heads:
            raise ValueError(f"expected a width that num_heads={num_heads} divides, got {width}")
        self.num_heads = num_heads
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width, bias=False)  # The softmax would cancel a bias.
        self.value = nn.Linear(width, width)
        self.merge = nn.Linear(width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout), nn.Linear(hidden, width)
        )
        self.mlp_norm = nn.LayerNorm(width)
        self.dropout = nn.Dropout(dropout)

    def forward(
        self,
        state: Tensor,
        tokens: Tensor,
        state_position: Tensor | float = 0.0,
        token_position: Tensor | float = 0.0,
    ) -> Tensor:
        queries = self._split_heads(self.query(state + state_position))
        keys = self._split_heads(self.key(tokens + token_position))
        values = self._split_heads(self.value(tokens))
        # A state that all images share is projected once.
        queries = queries.expand(tokens.shape[0], -1, -1, -1)
        read = F.scaled_dot_product_attention(queries, keys, values)
        read = self.merge(rearrange(read, "b h q c -> b q (h c)"))
        state = self.attention_norm(state + self.dropout(read))
        return self.mlp_norm(state + self.dropout(self.mlp(state)))

    def attention(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The weights (B, Q, N), averaged over heads, for inputs that hold their positions."""
        queries, keys = self._split_heads(self.query(queries)), self._split_heads(self.key(keys))
        scores = at_least_float32(queries @ keys.mT) * keys.shape[-1] ** -0.5
        return scores.softmax(dim=-1).mean(dim=1)

    def _split_heads(self, tokens: Tensor) -> Tensor:
        return rearrange(tokens, "b n (h c) -> b h n c", h=self.num_heads)
