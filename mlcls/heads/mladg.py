"""MLADG: multi-level attention, label-guided attention and a dynamic label graph."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls._checks import check_sizes
from mlcls.heads._label_gcn import LabelGCN
from mlcls.labels import normalize_graph
from mlcls.layers import ClassAttention, GraphAttention, LabelGuidedAttention, MultiLevelAttention
from mlcls.layers._classifier import ClassWiseLinear, Prior
from mlcls.layers._dense_graph import check_dense_graph_fits, checked_graph


class MLADGOutput(NamedTuple):
    logits: Tensor
    maps: Tensor
    adjacency: Tensor


class MLADGHead(nn.Module):
    def __init__(
        self,
        in_channels: int | Sequence[int],
        num_classes: int,
        *,
        graph: Tensor | None = None,
        label_vectors: Tensor | None = None,
        width: int = 256,
        num_heads: int = 4,
        depth: int = 2,
        multi_level: bool = True,
        label_guided: bool = True,
        dynamic_graph: bool = True,
        dropout: float = 0.0,
        prior: Prior = 0.05,
    ) -> None:
        super().__init__()
        check_sizes(num_classes=num_classes, width=width, depth=depth)
        check_dense_graph_fits(num_classes)
        self.num_classes = num_classes
        self.multi_level = multi_level
        self.dynamic_graph = dynamic_graph
        widths = list(in_channels) if isinstance(in_channels, Sequence) else [in_channels]
        self.levels = MultiLevelAttention(widths if multi_level else widths[-1:], width)
        self.dropout = nn.Dropout(dropout)

        if graph is None:
            graph = torch.full((num_classes, num_classes), 1 / num_classes)
        adjacency = normalize_graph(checked_graph(graph, num_classes) + torch.eye(num_classes))
        self.label_gcn = LabelGCN(adjacency, label_vectors, width, width)
        self.class_attention = ClassAttention(width, num_classes)
        vector_size = self.label_gcn.vectors.shape[1]
        self.label_attention = LabelGuidedAttention(width, vector_size) if label_guided else None
        self.join = nn.Linear(2 * width, width)
        self.graph_layers = nn.ModuleList(
            GraphAttention(width, num_heads=num_heads) for _ in range(depth)
        )
        self.classifier = ClassWiseLinear(width, num_classes, prior)

    def forward(self, features: Tensor | Sequence[Tensor]) -> MLADGOutput:
        stages = [features] if isinstance(features, Tensor) else list(features)
        blend = self.dropout(self.levels(stages if self.multi_level else stages[-1:]))
        evidence, maps = self.class_attention(blend)
        if self.label_attention is not None:
            evidence = evidence + self.label_attention(blend, self.label_gcn.vectors)[0]
        labels = self.label_gcn().expand_as(evidence)
        nodes = self.join(torch.cat([labels, evidence], dim=-1))
        for layer in self.graph_layers:
            update, attention = layer(nodes, self.label_gcn.adjacency)
            nodes = nodes + F.elu(update)
        return MLADGOutput(self.classifier(nodes), maps, attention.mean(dim=1))
