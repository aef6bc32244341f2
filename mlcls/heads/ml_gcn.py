"""ML-GCN: a label graph that turns word vectors into classifiers."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_features, check_sizes
from mlcls.heads.registry import register_head
from mlcls.labels import normalize_graph, reweight_graph, threshold_graph
from mlcls.labels.graphs import check_num_nodes, private_graph, private_label_vectors
from mlcls.layers import GraphConv
from mlcls.layers.classifier import Prior, prior_bias
from mlcls.layers.maps import max_positions, output_maps, score_positions

_LEARNT_VECTOR_SIZE = 300


class LabelGCN(nn.Module):
    """Â·lrelu(Â e W₁)·W₂, one row per class. Given vectors are fixed; otherwise e is learnt."""

    adjacency: Tensor
    vectors: Tensor

    def __init__(
        self, adjacency: Tensor, label_vectors: Tensor | None, hidden: int, out_channels: int
    ) -> None:
        super().__init__()
        self.register_buffer("adjacency", adjacency)
        if label_vectors is None:
            learnt = torch.empty(len(adjacency), _LEARNT_VECTOR_SIZE).normal_(std=0.4)
            self.vectors = nn.Parameter(learnt)
        else:
            self.register_buffer("vectors", private_label_vectors(label_vectors, len(adjacency)))
        self.first = GraphConv(self.vectors.shape[1], hidden)
        self.second = GraphConv(hidden, out_channels)

    def forward(self) -> Tensor:
        hidden = F.leaky_relu(self.first(self.vectors, self.adjacency), 0.2)
        return self.second(hidden, self.adjacency)


class MLGCNOutput(NamedTuple):
    """What `MLGCNHead` returns.

    Attributes:
        logits: (B, K).
        maps: (B, K, H, W), the generated classifiers applied at every position.
    """

    logits: Tensor
    maps: Tensor


@register_head(
    "ml_gcn", class_axes={"label_gcn.adjacency": (0, 1), "label_gcn.vectors": 0, "bias": 0}
)
class MLGCNHead(nn.Module):
    """`ml_gcn`: max-pooled features, read by classifiers that a graph network generates.

    Chen et al., "Multi-Label Image Recognition with Graph Convolutional Networks", CVPR 2019.

        Â = normalize_graph(reweight_graph(threshold_graph(G, threshold)), mode="symmetric")
        W = Â·lrelu(Â e W₁)·W₂
        z = W·max_n x[n] + b

    Args:
        num_classes: K, at most 32,768. Time and memory grow with K².
        graph: G, (K, K), as `cooccurrence_graph` gives it. Without one, labels have no edges.
        label_vectors: e, (K, E). Without them, they are learnt.
        threshold: The least weight of G that counts as an edge.
        hidden: The width between W₁ and W₂.
        dropout: On the pooled features.
        prior: The share of images with a label, as one number or one per class.
        detach_weight: Keep the classifier out of the gradient of a loss on `maps`.

    Shapes:
        features (B, D, H, W) → `MLGCNOutput`

    Examples:
        >>> import torch
        >>> head = MLGCNHead(64, 5, graph=torch.rand(5, 5), label_vectors=torch.randn(5, 300))
        >>> head(torch.randn(2, 64, 7, 7)).logits.shape
        torch.Size([2, 5])
    """

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        *,
        graph: Tensor | None = None,
        label_vectors: Tensor | None = None,
        threshold: float = 0.4,
        hidden: int = 1024,
        dropout: float = 0.3,
        prior: Prior = 0.05,
        detach_weight: bool = False,
    ) -> None:
        super().__init__()
        check_sizes(in_channels=in_channels, num_classes=num_classes, hidden=hidden)
        check_num_nodes(num_classes)
        self.in_channels = in_channels
        self.num_classes = num_classes
        self.detach_weight = detach_weight
        if graph is None:
            adjacency = torch.eye(num_classes)
        else:
            edges = threshold_graph(private_graph(graph, num_classes), threshold)
            adjacency = normalize_graph(reweight_graph(edges), mode="symmetric")
        self.label_gcn = LabelGCN(adjacency, label_vectors, hidden, in_channels)
        # The generated classifiers must start small too, for the bias to decide at first.
        nn.init.normal_(self.label_gcn.second.weight, std=0.05 / hidden**0.5)
        self.bias = prior_bias(prior, num_classes)
        self.dropout = nn.Dropout(dropout)

    def forward(self, features: Tensor, *, with_maps: bool = True) -> MLGCNOutput:
        check_features(features, self.in_channels)
        classifiers = self.label_gcn()
        logits = F.linear(self.dropout(max_positions(features)), classifiers, self.bias)
        maps = output_maps(self, score_positions, features, classifiers, with_maps=with_maps)
        return MLGCNOutput(logits, maps)
