"""Steps from one label graph to another.

Rows are receivers. Each step returns a new graph of at least float32. They check values on
the host, so call them when a model is built, not in its `forward`.
"""

from typing import Literal

import torch
from torch import Tensor

from mlcls._checks import check_choice, check_shape
from mlcls._precision import at_least_float32


def threshold_graph(graph: Tensor, threshold: float) -> Tensor:
    """Keep the strong edges between different labels, each with weight 1.

    ```text
    B[i,j] = 1 if G[i,j] ≥ threshold and i ≠ j, else 0
    ```

    With G from `cooccurrence_graph`, the adjacency of ML-GCN (Chen et al., CVPR 2019) is
    `normalize_graph(reweight_graph(threshold_graph(G, 0.4)), mode="symmetric")`.

    Args:
        graph: Non-negative weights of shape (K, K).
        threshold: The least weight that stays. A weight of zero is never an edge, so a
            threshold of 0 keeps just the edges that exist.

    Examples:
        >>> import torch
        >>> from mlcls.labels import threshold_graph
        >>> threshold_graph(torch.tensor([[1.0, 0.4], [0.3, 1.0]]), 0.4)
        tensor([[0., 1.],
                [0., 0.]])
    """
    graph = checked_graph("graph", graph)
    if not threshold >= 0:
        raise ValueError(f"expected a threshold of at least 0, got {threshold}")
    return ((graph >= threshold) & (graph > 0)).to(graph.dtype).fill_diagonal_(0)


def reweight_graph(graph: Tensor, *, neighbor_weight: float = 0.25) -> Tensor:
    """Give each label a self-loop of 1, and its neighbours a fixed total to share.

    This keeps a label with many neighbours from being smoothed away.

    ```text
    A[i,j] = neighbor_weight · B[i,j] / Σ_{k≠i} B[i,k]      i ≠ j
    A[i,i] = 1
    ```

    ML-GCN's code adds 1e-6 to the sum, which moves no entry by more than 3e-7.

    Args:
        graph: Non-negative weights of shape (K, K). Its diagonal is replaced.
        neighbor_weight: What a label receives from all its neighbours together. The default
            is the value in the authors' code.

    Examples:
        >>> import torch
        >>> from mlcls.labels import reweight_graph
        >>> reweight_graph(torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 0]]))
        tensor([[1.0000, 0.1250, 0.1250],
                [0.2500, 1.0000, 0.0000],
                [0.0000, 0.0000, 1.0000]])
    """
    if not 0 <= neighbor_weight < float("inf"):
        raise ValueError(f"expected a finite neighbor_weight of at least 0, got {neighbor_weight}")
    return (neighbor_weight * _neighbor_shares(checked_graph("graph", graph))).fill_diagonal_(1)


def normalize_graph(graph: Tensor, *, mode: Literal["row", "symmetric"] = "row") -> Tensor:
    """Scale a graph by its degrees, for use as `adjacency @ nodes`. It adds no self-loops.

    ```text
    row:        Â[i,j] = A[i,j] / Σ_k A[i,k]
    symmetric:  Â[i,j] = A[i,j] / √(d_i·d_j)       d_j = Σ_k A[k,j]
    ```

    The symmetric degree is what a label sends, its column sum, as in ML-GCN's code. A sum of
    zero counts as one, so a label without edges keeps its zeros.

    Args:
        graph: Non-negative weights of shape (K, K).
        mode: `"row"` or `"symmetric"`.

    Examples:
        >>> import torch
        >>> from mlcls.labels import normalize_graph
        >>> normalize_graph(torch.tensor([[1, 3], [0, 0]]))
        tensor([[0.2500, 0.7500],
                [0.0000, 0.0000]])
    """
    check_choice("mode", mode, ("row", "symmetric"))
    graph = checked_graph("graph", graph)
    if mode == "row":
        return graph / _degrees(graph, dim=1)
    roots = _degrees(graph, dim=0).sqrt()
    return graph / (roots.T * roots)


def fuse_graphs(first: Tensor, second: Tensor, weight: float = 0.5) -> Tensor:
    """Blend two label graphs, as MLADG does with co-occurrence and ConceptNet.

    ```text
    G = λ·rownorm(first) + (1 − λ)·rownorm(second)
    ```

    The paper normalises each graph without saying how. Here self-loops are dropped and each
    row is scaled to sum to 1, so λ is the share that a label receives from `first`, whatever
    the scales of the two. A row without edges stays zero and adds nothing.

    Args:
        first: Non-negative weights of shape (K, K).
        second: The same, with the labels in the same order.
        weight: λ, in [0, 1].

    Examples:
        >>> import torch
        >>> from mlcls.labels import fuse_graphs
        >>> seen = torch.tensor([[0, 0.9], [0.3, 0]])
        >>> known = torch.tensor([[0, 0.001], [0, 0]])
        >>> fuse_graphs(seen, known, 0.7)
        tensor([[0.0000, 1.0000],
                [0.7000, 0.0000]])
    """
    first, second = checked_graph("first", first), checked_graph("second", second)
    check_shape("second", second, *first.shape, hint="build both graphs from the same names")
    if not 0 <= weight <= 1:
        raise ValueError(f"expected a weight in [0, 1], got {weight}")
    second = second.to(first.device)
    return weight * _neighbor_shares(first) + (1 - weight) * _neighbor_shares(second)


def _neighbor_shares(graph: Tensor) -> Tensor:
    neighbors = graph.clone().fill_diagonal_(0)
    return neighbors / _degrees(neighbors, dim=1)


def _degrees(graph: Tensor, dim: int) -> Tensor:
    sums = graph.sum(dim, keepdim=True)
    return sums.masked_fill(sums == 0, 1)


def checked_graph(name: str, graph: Tensor) -> Tensor:
    """Require a square matrix of finite, non-negative weights, and widen it to float32."""
    check_shape(name, graph, "K", "K")
    if graph.shape[0] != graph.shape[1]:
        raise ValueError(
            f"expected {name} of shape (K, K), got {tuple(graph.shape)}; "
            "if these are targets, pass them through cooccurrence_graph"
        )
    graph = at_least_float32(graph)
    invalid = ~torch.isfinite(graph) | (graph < 0)
    if not graph.is_meta and invalid.any():
        raise ValueError(
            f"expected finite, non-negative weights in {name}, got {graph[invalid][0].item():g} "
            f"at {tuple(invalid.nonzero()[0].tolist())}; use 0 where there is no edge, "
            "in place of NaN too, and clamp similarities at 0"
        )
    return graph
