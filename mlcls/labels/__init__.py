"""Targets, label graphs and label vectors from your own data."""

from mlcls.labels.cooccurrence import cooccurrence_graph
from mlcls.labels.encoding import from_signed, multi_hot
from mlcls.labels.graphs import fuse_graphs, normalize_graph, reweight_graph, threshold_graph

__all__ = [
    "cooccurrence_graph",
    "from_signed",
    "fuse_graphs",
    "multi_hot",
    "normalize_graph",
    "reweight_graph",
    "threshold_graph",
]
