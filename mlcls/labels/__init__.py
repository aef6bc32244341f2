"""Targets, label graphs and label vectors from your own data."""

from mlcls.labels.cells import escape_cell
from mlcls.labels.conceptnet import conceptnet_graph
from mlcls.labels.cooccurrence import cooccurrence_graph
from mlcls.labels.encoding import from_signed, multi_hot
from mlcls.labels.graphs import fuse_graphs, normalize_graph, reweight_graph, threshold_graph
from mlcls.labels.split import stratified_split
from mlcls.labels.table import read_table
from mlcls.labels.vectors import word_vectors
from mlcls.text import text_vectors

__all__ = [
    "conceptnet_graph",
    "cooccurrence_graph",
    "escape_cell",
    "from_signed",
    "fuse_graphs",
    "multi_hot",
    "normalize_graph",
    "read_table",
    "reweight_graph",
    "stratified_split",
    "text_vectors",
    "threshold_graph",
    "word_vectors",
]
