"""Dense, batched graph attention."""

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.labels.graphs import check_graph_fits, checked_graph

_SLOPE = 0.2


class GraphAttention(nn.Module):
    """Let every node attend to its neighbours, with the graph's weights as a prior.

    Veličković et al., "Graph Attention Networks", ICLR 2018; Brody et al., "How Attentive are
    Graph Attention Networks?", ICLR 2022. For each head:

        s[i,j] = lrelu(a·[W h[i] ; W h[j]])          v2: a·lrelu(W′ h[i] + W h[j])
        α[i,j] = softmax_j(s[i,j] + log G[i,j])
        out[i] = Σ_j α[i,j]·W h[j] + b

    Row i of the graph lists what node i receives, and a weight of 0 is no edge. Self-loops are not
    added, except that a node without any edge attends to itself. The heads are concatenated, and
    the caller applies the activation. The graph gets a gradient on the edges that it has.

    Several layers on one fixed graph are quicker with `log_graph=graph.log()` in its place. That is
    added as it comes, so every row needs an edge.

    Args:
        out_channels: The width of all heads together. Defaults to `channels`.
        num_heads: Must divide `out_channels`.
        v2: Use GATv2's score, which holds B·K²·`out_channels` values instead of B·K²·`num_heads`.
        dropout: The share of edges dropped in training. The returned attention is undropped.

    Shapes:
        nodes (B, K, C), graph (K, K), (B, K, K) or None for all pairs
        → nodes (B, K, out_channels), attention (B, num_heads, K, K)

    Examples:
        >>> import torch
        >>> chain = torch.tensor([[1.0, 1, 0], [1, 1, 1], [0, 1, 1]])
        >>> nodes, attention = GraphAttention(16, num_heads=4)(torch.randn(2, 3, 16), chain)
        >>> attention[0, 0, 0, 2].item()
        0.0
    """

    def __init__(
        self,
        channels: int,
        out_channels: int | None = None,
        *,
        num_heads: int = 1,
        v2: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        out_channels = channels if out_channels is None else out_channels
        check_sizes(channels=channels, out_channels=out_channels, num_heads=num_heads)
        if out_channels % num_heads:
            raise ValueError(
                f"expected a width that num_heads={num_heads} divides, got {out_channels}"
            )
        self.num_heads = num_heads
        self.transform = nn.Linear(channels, out_channels, bias=False)
        self.receiver_transform = nn.Linear(channels, out_channels, bias=False) if v2 else None
        # a, for each head: its receiver's and its sender's half, or GATv2's single vector.
        head_width = out_channels // num_heads
        score = torch.empty(num_heads, 1 if v2 else 2, head_width)
        self.score = nn.Parameter(score.normal_(std=head_width**-0.5))
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.dropout = nn.Dropout(dropout)

    def forward(
        self, nodes: Tensor, graph: Tensor | None = None, *, log_graph: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        check_shape("nodes", nodes, "B", "K", self.transform.in_features)
        if graph is not None:
            if log_graph is not None:
                raise TypeError("expected graph or log_graph, got both")
            check_graph_fits(graph, nodes)
            log_graph = _log_weights(checked_graph("graph", graph))
        elif log_graph is not None:
            check_graph_fits(log_graph, nodes)
        # With the heads first, one product scores the nodes of all images.
        messages = self._split_heads(self.transform(nodes)).contiguous()

        if self.receiver_transform is None:
            halves = torch.unflatten(self.score @ messages.flatten(1, 2).mT, 2, nodes.shape[:2])
            as_receiver, as_sender = halves.unbind(dim=1)
            scores = F.leaky_relu(as_receiver[..., :, None] + as_sender[..., None, :], _SLOPE)
        else:
            receivers = self._split_heads(self.receiver_transform(nodes))
            pairs = F.leaky_relu(receivers[..., :, None, :] + messages[..., None, :, :], _SLOPE)
            scores = torch.einsum("hbijc,hc->hbij", pairs, self.score[:, 0])

        scores = at_least_float32(scores)
        if log_graph is not None:
            scores = scores + log_graph
        attention = scores.softmax(dim=-1).to(messages.dtype)
        received = rearrange(self.dropout(attention) @ messages, "h b k c -> b k (h c)")
        return received + self.bias, attention.transpose(0, 1)

    def _split_heads(self, nodes: Tensor) -> Tensor:
        return rearrange(nodes, "b k (h c) -> h b k c", h=self.num_heads)


def _log_weights(graph: Tensor) -> Tensor:
    """log G, which is −∞ without an edge, after giving each isolated node a loop."""
    graph = graph + torch.diag_embed(graph.amax(dim=-1) == 0)
    is_absent = graph == 0
    # The first fill keeps log 0 out of the gradient of a learnt graph.
    return graph.masked_fill(is_absent, 1).log().masked_fill(is_absent, -torch.inf)
