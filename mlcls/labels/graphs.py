"""Steps from one label graph to another, and what modules require of a graph.

Rows are receivers. Each step takes one graph (K, K) or one for each image (B, K, K), and returns a
new one of at least float32. None reads a value back to the host, so they may run in a `forward`.
All but `threshold_graph` pass gradients, which are finite where there is no edge.
"""

from typing import Literal

import torch
from torch import Tensor

from mlcls._checks import check_choice, check_shape
from mlcls._precision import assert_on_device, at_least_float32

_MAX_CLASSES = 32_768
_REMEDY = "use 0 where there is no edge, in place of NaN too, and clamp similarities at 0"


def threshold_graph(graph: Tensor, threshold: float) -> Tensor:
    """Keep the strong edges between different labels, each with weight 1.

    ```text
    B[i,j] = 1 if G[i,j] ≥ threshold and i ≠ j, else 0
    ```

    With G from `cooccurrence_graph`, the adjacency of ML-GCN (Chen et al., CVPR 2019) is
    `normalize_graph(reweight_graph(threshold_graph(G, 0.4)), mode="symmetric")`.

    Args:
        graph: Non-negative weights of shape (K, K) or (B, K, K).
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
    return _with_loops(((graph >= threshold) & (graph > 0)).to(graph.dtype), 0)


def reweight_graph(graph: Tensor, *, neighbor_weight: float = 0.25) -> Tensor:
    """Give each label a self-loop of 1, and its neighbours a fixed total to share.

    This keeps a label with many neighbours from being smoothed away.

    ```text
    A[i,j] = neighbor_weight · B[i,j] / Σ_{k≠i} B[i,k]      i ≠ j
    A[i,i] = 1
    ```

    ML-GCN's code adds 1e-6 to the sum, which moves no entry by more than 3e-7.

    Args:
        graph: Non-negative weights of shape (K, K) or (B, K, K). Its diagonal is replaced.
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
    return _with_loops(neighbor_weight * _neighbor_shares(checked_graph("graph", graph)), 1)


def normalize_graph(graph: Tensor, *, mode: Literal["row", "symmetric"] = "row") -> Tensor:
    """Scale a graph by its degrees, for use as `adjacency @ nodes`. It adds no self-loops.

    ```text
    row:        Â[i,j] = A[i,j] / Σ_k A[i,k]
    symmetric:  Â[i,j] = A[i,j] / √(d_i·d_j)       d_j = Σ_k A[k,j]
    ```

    The symmetric degree is what a label sends, its column sum, as in ML-GCN's code. A sum of
    zero counts as one, so a label without edges keeps its zeros.

    Args:
        graph: Non-negative weights of shape (K, K) or (B, K, K).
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
        return graph / _degrees(graph, dim=-1)
    roots = _degrees(graph, dim=-2).sqrt()
    return graph / (roots.mT * roots)


def fuse_graphs(first: Tensor, second: Tensor, weight: float | Tensor = 0.5) -> Tensor:
    """Blend two label graphs, as MLADG does with co-occurrence and ConceptNet.

    ```text
    G = λ·rownorm(first) + (1 − λ)·rownorm(second)
    ```

    The paper normalises each graph without saying how. Here self-loops are dropped and each
    row is scaled to sum to 1, so λ is the share that a label receives from `first`, whatever
    the scales of the two. A row without edges stays zero and adds nothing. Add the
    identity to the result before a layer uses it, if a label is to hear itself.

    Args:
        first: Non-negative weights of shape (K, K) or (B, K, K).
        second: The same, with the labels in the same order. A shared graph may be fused with one
            for each image, such as `DynamicGraphConv` gives, and a graph on the CPU follows the
            other to its device.
        weight: λ, in [0, 1]. A tensor of shape `()` can be learnt.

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
    batch = first.shape[:-2] if second.ndim == 3 else ()
    shape = (*(batch or ["B"] * (second.ndim - 2)), *first.shape[-2:])
    check_shape("second", second, *shape, hint="build both from the same names and images")
    if isinstance(weight, Tensor):
        check_shape("weight", weight, hint="pass one number")
        assert_on_device((weight >= 0) & (weight <= 1), "expected a weight in [0, 1]")
    elif not 0 <= weight <= 1:
        raise ValueError(f"expected a weight in [0, 1], got {weight}")
    device = second.device if first.is_cpu else first.device
    first, second = (_neighbor_shares(graph.to(device)) for graph in (first, second))
    return weight * first + (1 - weight) * second


def _neighbor_shares(graph: Tensor) -> Tensor:
    neighbors = _with_loops(graph, 0)
    return neighbors / _degrees(neighbors, dim=-1)


def _with_loops(graph: Tensor, weight: float) -> Tensor:
    is_loop = torch.eye(graph.shape[-1], dtype=torch.bool, device=graph.device)
    return graph.masked_fill(is_loop, weight)


def _degrees(graph: Tensor, dim: int) -> Tensor:
    sums = graph.sum(dim, keepdim=True)
    return sums.masked_fill(sums == 0, 1)


def checked_graph(name: str, graph: Tensor) -> Tensor:
    """Require non-negative weights (K, K) or (B, K, K), and widen them to float32.

    A shared graph must be finite too. A graph for each image is an activation, whose overflow has
    to reach `GradScaler` as NaN: a failed check would end the process on a GPU.
    """
    per_image = isinstance(graph, Tensor) and graph.ndim == 3
    check_shape(name, graph, *["B"] * per_image, "K", "K", hint="or one for each image, (B, K, K)")
    if graph.shape[-2] != graph.shape[-1]:
        raise ValueError(
            f"expected {name} of shape (K, K) or (B, K, K), got {tuple(graph.shape)}; "
            "if these are targets, pass them through cooccurrence_graph"
        )
    graph = at_least_float32(graph)
    values = graph.detach()
    if per_image:
        is_valid = ~(values < 0).any()
    else:  # Clamping changes what is negative or infinite, and NaN equals nothing.
        is_valid = (values.clamp(0, torch.finfo(values.dtype).max) == values).all()
    assert_on_device(is_valid, f"expected finite, non-negative weights in {name}; {_REMEDY}")
    return graph


def check_graph_fits(graph: Tensor, nodes: Tensor) -> None:
    """Require a graph over nodes (K, C) or (B, K, C), shared or for each image."""
    size, per_image = nodes.shape[-2], isinstance(graph, Tensor) and graph.ndim == 3
    batch = nodes.shape[0] if nodes.ndim == 3 else "B"
    check_shape("graph", graph, *[batch] * per_image, size, size)


def check_num_nodes(num_classes: int) -> None:
    """Refuse a graph of more than 4 GiB before anything is allocated."""
    if num_classes > _MAX_CLASSES:
        raise ValueError(
            f"expected at most {_MAX_CLASSES:,} classes for a dense label graph, got "
            f"{num_classes:,}, which needs {4 * num_classes**2 / 2**30:,.1f} GiB for each copy; "
            "use the ml_decoder head, whose cost is nearly flat in the number of classes"
        )


def private_graph(graph: Tensor, num_classes: int) -> Tensor:
    """A head's own copy of a (K, K) graph, checked on the host, which can name the bad weight."""
    copy = _copy("graph", graph, num_classes, num_classes)
    if (invalid := ~copy.isfinite() | (copy < 0)).any():
        raise ValueError(
            f"expected finite, non-negative weights in graph, got {copy[invalid][0].item():g} "
            f"at {tuple(invalid.nonzero()[0].tolist())}; {_REMEDY}"
        )
    return copy.to(torch.get_default_device())


def private_label_vectors(label_vectors: Tensor, num_classes: int) -> Tensor:
    """A head's own, checked copy of (K, E) label vectors."""
    copy = _copy("label_vectors", label_vectors, num_classes, "E")
    if copy.numel() == 0:
        raise ValueError(
            f"expected label_vectors with at least one column, got {tuple(copy.shape)}"
        )
    # A row's extremes show any NaN or infinity, without a mask as large as the vectors.
    is_finite = copy.amin(dim=1).isfinite() & copy.amax(dim=1).isfinite()
    if rows := (~is_finite).nonzero().flatten().tolist():
        raise ValueError(f"expected finite label_vectors, got NaN or infinity in rows {rows[:10]}")
    return copy.to(torch.get_default_device())


def _copy(name: str, values: Tensor, *shape: int | str) -> Tensor:
    values = torch.as_tensor(values, device="cpu").detach().to(torch.get_default_dtype(), copy=True)
    check_shape(name, values, *shape, hint="it needs one row per class, in the targets' order")
    return values
