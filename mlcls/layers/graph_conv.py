"""Graph convolutions: the plain one, and ADD-GCN's two. A graph's rows receive."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes
from mlcls._precision import at_least_float32
from mlcls.labels.graphs import check_graph_fits, check_num_nodes

_SLOPE = 0.2


class GraphConv(nn.Module):
    """Pass messages along a given graph: the plain GCN layer, as ML-GCN and MLADG use it.

    Kipf and Welling, "Semi-Supervised Classification with Graph Convolutional Networks", ICLR 2017.

        out[i] = Σ_j G[i,j]·W h[j]

    The graph is used as it comes, so give it self-loops and scale it with `normalize_graph`. The
    caller applies the activation.

    Shapes:
        nodes (K, C) or (B, K, C), graph (K, K) or (B, K, K)
        → nodes (K, out_channels), or (B, K, out_channels) if either has a batch

    Examples:
        >>> import torch
        >>> GraphConv(32, 16)(torch.randn(2, 5, 32), torch.eye(5)).shape
        torch.Size([2, 5, 16])
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, out_channels=out_channels)
        bound = in_channels**-0.5
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels).uniform_(-bound, bound))

    def forward(self, nodes: Tensor, graph: Tensor) -> Tensor:
        out_channels, in_channels = self.weight.shape
        per_image = isinstance(nodes, Tensor) and nodes.ndim > 2
        check_shape("nodes", nodes, *["B"] * per_image, "K", in_channels)
        check_graph_fits(graph, nodes)
        graph = graph.to(nodes.dtype)
        # The two products commute, so the graph takes whichever nodes are narrower.
        if in_channels < out_channels:
            return F.linear(graph @ nodes, self.weight)
        return graph @ F.linear(nodes, self.weight)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[1]}, {self.weight.shape[0]}"


class StaticGraphConv(nn.Module):
    """Pass messages between classes along one learnt graph that all images share.

    Ye et al., ECCV 2020, in the form of the authors' code. The caller adds the residual.

        update = lrelu(lrelu(A V) Wᵀ + b)

    Args:
        num_classes: K, at most 32,768, since `adjacency` has K² weights.

    Shapes:
        nodes (B, K, C) → update (B, K, C)

    Examples:
        >>> import torch
        >>> nodes = torch.randn(2, 5, 32)
        >>> (nodes + StaticGraphConv(32, 5)(nodes)).shape
        torch.Size([2, 5, 32])
    """

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        check_sizes(channels=channels, num_classes=num_classes)
        check_num_nodes(num_classes)
        bound = num_classes**-0.5
        self.adjacency = nn.Parameter(torch.empty(num_classes, num_classes).uniform_(-bound, bound))
        self.transform = nn.Linear(channels, channels)

    def forward(self, nodes: Tensor) -> Tensor:
        check_shape("nodes", nodes, "B", len(self.adjacency), self.transform.in_features)
        messages = F.leaky_relu(
            torch.bmm(self.adjacency.expand(nodes.shape[0], -1, -1), nodes), _SLOPE
        )
        return F.leaky_relu(self.transform(messages), _SLOPE)


class DynamicGraphConv(nn.Module):
    """Predict a graph for each image from its class vectors, and pass messages along it.

    Ye et al., ECCV 2020, in the form of the authors' code. The caller adds the residual.

        g      = lrelu(LayerNorm(W_g·mean_k H[k] + b_g))
        e[k,j] = u[j]·[g ; H[k]] + b[j]
        E[k,j] = σ(e[k,j])
        update = lrelu(lrelu(E H / K) Wᵀ + b)

    Training drives all of those edges to 1, so pass `logits` s, which say how likely each class is
    in the image. H is then standardised, and the senders compete for each row, with no division
    by K:

        E[k,j] = softmax_j(log σ(e[k,j] / √(2C)) + log σ(s[j]))

    Args:
        num_classes: K, at most 32,768, since every image gets K² edges.
        official: Use BatchNorm and do not divide by K, as the authors do. That form cannot train
            on a batch of one image.

    Shapes:
        nodes (B, K, C), optional logits (B, K) → update (B, K, C), adjacency (B, K, K)

    Examples:
        >>> import torch
        >>> update, adjacency = DynamicGraphConv(32, 5)(torch.randn(2, 5, 32), torch.randn(2, 5))
        >>> adjacency.shape
        torch.Size([2, 5, 5])
    """

    def __init__(self, channels: int, num_classes: int, *, official: bool = False) -> None:
        super().__init__()
        check_sizes(channels=channels, num_classes=num_classes)
        check_num_nodes(num_classes)
        self.official = official
        self.context = nn.Linear(channels, channels)
        self.norm = nn.BatchNorm1d(channels) if official else nn.LayerNorm(channels)
        self.edges = nn.Linear(2 * channels, num_classes)
        self.transform = nn.Linear(channels, channels)

    def forward(self, nodes: Tensor, logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
        num_classes = self.edges.out_features
        check_shape("nodes", nodes, "B", num_classes, self.transform.in_features)
        if isinstance(self.norm, nn.BatchNorm1d) and self.norm.training and nodes.shape[0] == 1:
            raise ValueError(
                "expected at least 2 images for the BatchNorm of official=True, got 1; "
                "pass drop_last=True to the loader, or use the default form"
            )
        if logits is not None:
            check_shape("logits", logits, nodes.shape[0], num_classes)
            nodes = F.layer_norm(nodes, nodes.shape[-1:])
        adjacency = self.graph(nodes, logits)
        weights = adjacency if self.official or logits is not None else adjacency / num_classes
        messages = F.leaky_relu(weights @ nodes, _SLOPE)
        return F.leaky_relu(self.transform(messages), _SLOPE), adjacency

    def graph(self, nodes: Tensor, logits: Tensor | None) -> Tensor:
        """E, of shape (B, K, K)."""
        context = F.leaky_relu(self.norm(self.context(nodes.mean(dim=1))), _SLOPE)
        scores = self.edges(torch.cat([context[:, None].expand_as(nodes), nodes], dim=-1))
        if logits is None:
            return scores.sigmoid()
        affinity = F.logsigmoid(at_least_float32(scores) / self.edges.in_features**0.5)
        presence = F.logsigmoid(at_least_float32(logits))
        return (affinity + presence[:, None]).softmax(dim=-1).to(nodes.dtype)
