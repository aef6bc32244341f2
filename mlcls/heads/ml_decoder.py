"""ML-Decoder: a fixed set of queries, each of which predicts a group of classes."""

import math
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor, nn

from mlcls._checks import check_features, check_shape, check_sizes
from mlcls.heads.registry import register_head
from mlcls.labels.graphs import private_label_vectors
from mlcls.layers.classifier import Prior, prior_bias, small_weight
from mlcls.layers.cross_attention import CrossAttention

_NUM_QUERIES = 100


class MLDecoderOutput(NamedTuple):
    """What `MLDecoderHead` returns. Its maps come from `MLDecoderHead.attention_maps`.

    Attributes:
        logits: (B, K).
    """

    logits: Tensor


def _class_axes(head: "MLDecoderHead") -> dict[str, int]:
    if head.group_size > 1:
        raise ValueError(
            f"expected one query per class in order to reorder or add classes, but ml_decoder has "
            f"num_queries={head.num_queries} for {head.num_classes}; keep the saved classes, or "
            f"train with num_queries={head.num_classes}. If only the added classes exceed the "
            "number of queries, pass that option with them"
        )
    return {"queries": 0} if head.embed_labels else {"queries": 0, "weight": 0, "bias": 0}


@register_head("ml_decoder", class_axes=_class_axes)
class MLDecoderHead(nn.Module):
    """`ml_decoder`: one cross-attention layer whose cost is nearly flat in the number of classes.

    Ridnik et al., "ML-Decoder: Scalable and Versatile Classification Head", WACV 2023.

        t[n] = LayerNorm(ReLU(W x[n] + b))
        h    = CrossAttention(frozen random queries, t)
        z[k] = q[k]·h[k // G] + r[k]                   G = ⌈K / num_queries⌉ classes per query

    With `label_vectors`, each label's projected vector is its query, and all labels share q and r.
    No parameter then belongs to a class, so `forward` can score labels that it never trained on.

    Args:
        label_vectors: (K, E), such as word vectors.
        num_queries: The most queries to use. Defaults to 100, or to K with `label_vectors`.
        width: Of tokens and queries. The paper has 768.
        num_heads: Of the attention.
        hidden: The width of the feed-forward block. The paper has 2048.
        temperature: Divides the attention scores. The paper has 1, which overfits small datasets.
        dropout: The share of feature channels dropped.
        layer_dropout: Inside the layer. The paper has 0.1.
        prior: The share of images with a label, as one number or, without `label_vectors`, one
            per class.

    Shapes:
        features (B, D, H, W), optional label_vectors (K′, E) → `MLDecoderOutput`

    Examples:
        >>> import torch
        >>> head = MLDecoderHead(64, 5, label_vectors=torch.randn(5, 300))
        >>> head(torch.randn(2, 64, 7, 7), label_vectors=torch.randn(3, 300)).logits.shape
        torch.Size([2, 3])
    """

    independent_classes = True

    queries: Tensor

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        label_vectors: Tensor | None = None,
        num_queries: int | None = None,
        width: int = 256,
        num_heads: int = 8,
        hidden: int = 256,
        temperature: float = 10.0,
        dropout: float = 0.3,
        layer_dropout: float = 0.0,
        prior: Prior = 0.05,
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, num_classes=num_classes)
        self.num_classes = num_classes
        self.layer = CrossAttention(width, num_heads, hidden, layer_dropout, temperature)
        self.dropout = nn.Dropout2d(dropout)
        self.embed = nn.Sequential(nn.Linear(in_channels, width), nn.ReLU(), nn.LayerNorm(width))
        self.in_channels = in_channels
        self.query_norm = nn.LayerNorm(width)
        if label_vectors is None:
            self.num_queries = _NUM_QUERIES if num_queries is None else num_queries
            check_sizes(num_queries=self.num_queries)
            self.group_size = math.ceil(num_classes / self.num_queries)
            groups = math.ceil(num_classes / self.group_size)
            self.register_buffer("queries", torch.randn(groups, width))
            self.embed_labels = None
            self.weight = small_weight(groups, self.group_size, width)
            self.bias = prior_bias(prior, num_classes)
        else:
            # The default comes from a saved head that is given vectors in a transfer.
            if num_queries not in (None, num_classes, _NUM_QUERIES):
                raise ValueError(
                    f"expected one query per label vector, got num_queries={num_queries}; "
                    "leave num_queries out"
                )
            self.group_size = 1
            self.register_buffer("queries", private_label_vectors(label_vectors, num_classes))
            self.embed_labels = nn.Linear(self.queries.shape[1], width)
            self.weight = small_weight(1, 1, width)
            if torch.as_tensor(prior).ndim:
                raise ValueError("expected one number as prior, since label_vectors share a bias")
            self.bias = prior_bias(prior, 1)

    def forward(self, features: Tensor, label_vectors: Tensor | None = None) -> MLDecoderOutput:
        state = self.layer(self._queries(label_vectors), self._tokens(features))
        # With the weight on the left, its gradient has its strides, as DDP's buckets expect.
        logits = rearrange(self.weight @ rearrange(state, "b q c -> q c b"), "q g b -> b (q g)")
        return MLDecoderOutput(self._drop_padding(logits).contiguous() + self.bias)

    def attention_maps(self, features: Tensor, label_vectors: Tensor | None = None) -> Tensor:
        """Where each class's query looks, as (B, K, H, W) maps that sum to 1."""
        attention = self.layer.attention(self._queries(label_vectors), self._tokens(features))
        attention = self._drop_padding(attention.repeat_interleave(self.group_size, dim=1))
        return torch.unflatten(attention, 2, features.shape[2:])

    def _tokens(self, features: Tensor) -> Tensor:
        check_features(features, self.in_channels)
        return self.embed(rearrange(self.dropout(features), "b d h w -> b (h w) d"))

    def _queries(self, label_vectors: Tensor | None) -> Tensor:
        if self.embed_labels is None:
            if label_vectors is not None:
                raise ValueError(
                    "expected no label_vectors for a head with random queries; "
                    "build and train it with label_vectors to score new labels"
                )
            return self.query_norm(self.queries)[None]
        vectors = self.queries if label_vectors is None else label_vectors
        check_shape("label_vectors", vectors, "K", self.queries.shape[1])
        return self.query_norm(self.embed_labels(vectors.to(self.queries)))[None]

    def _drop_padding(self, per_class: Tensor) -> Tensor:
        """The last group is padded when the group size does not divide K."""
        return per_class[:, : self.num_classes] if self.group_size > 1 else per_class
