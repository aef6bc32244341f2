"""The two-layer graph network over label vectors that ML-GCN and MLADG share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlcls.labels.graphs import private_label_vectors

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
        self.first = nn.Linear(self.vectors.shape[1], hidden, bias=False)
        self.second = nn.Linear(hidden, out_channels, bias=False)

    def forward(self) -> Tensor:
        hidden = F.leaky_relu(self.first(self.adjacency @ self.vectors), 0.2)
        return self.adjacency @ self.second(hidden)
