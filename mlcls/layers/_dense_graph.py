"""What every module with a dense K × K graph requires of its arguments."""

import torch
from torch import Tensor

from mlcls._checks import check_shape

MAX_CLASSES = 32_768


def check_dense_graph_fits(num_classes: int) -> None:
    """Refuse a graph of more than 4 GiB before anything is allocated."""
    if num_classes > MAX_CLASSES:
        raise ValueError(
            f"expected at most {MAX_CLASSES:,} classes for a dense label graph, got "
            f"{num_classes:,}, which needs {4 * num_classes**2 / 2**30:,.1f} GiB for each copy; "
            "use the ml_decoder head, whose cost is nearly flat in the number of classes"
        )


def checked_graph(graph: Tensor, num_classes: int) -> Tensor:
    """A private copy of a (K, K) graph with finite, non-negative weights."""
    graph = _finite_copy("graph", graph, num_classes, num_classes)
    if (graph < 0).any():
        raise ValueError(
            f"expected a graph without negative weights, got {graph.min():g}; "
            "if these are similarities, pass graph.clamp(min=0)"
        )
    return graph


def checked_label_vectors(label_vectors: Tensor, num_classes: int) -> Tensor:
    """A private copy of finite (K, E) label vectors."""
    return _finite_copy("label_vectors", label_vectors, num_classes, "E")


def _finite_copy(name: str, values: Tensor, *shape: int | str) -> Tensor:
    values = torch.as_tensor(values, device="cpu").detach().to(torch.get_default_dtype(), copy=True)
    check_shape(name, values, *shape, hint="it needs one row per class, in the targets' order")
    if values.numel() == 0:
        raise ValueError(f"expected {name} with at least one column, got {tuple(values.shape)}")
    rows = (~values.isfinite()).any(dim=1).nonzero().flatten().tolist()
    if rows:
        raise ValueError(f"expected finite {name}, got NaN or infinity in rows {rows[:10]}")
    return values.to(torch.get_default_device())
