"""What every module with a dense K × K graph requires of its arguments."""

import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls.labels.graphs import checked_graph

MAX_CLASSES = 32_768


def check_dense_graph_fits(num_classes: int) -> None:
    """Refuse a graph of more than 4 GiB before anything is allocated."""
    if num_classes > MAX_CLASSES:
        raise ValueError(
            f"expected at most {MAX_CLASSES:,} classes for a dense label graph, got "
            f"{num_classes:,}, which needs {4 * num_classes**2 / 2**30:,.1f} GiB for each copy; "
            "use the ml_decoder head, whose cost is nearly flat in the number of classes"
        )


def private_graph(graph: Tensor, num_classes: int) -> Tensor:
    """A checked copy of a (K, K) graph."""
    copy = checked_graph("graph", _copy("graph", graph, num_classes, num_classes))
    return copy.to(torch.get_default_device(), torch.get_default_dtype())


def private_label_vectors(label_vectors: Tensor, num_classes: int) -> Tensor:
    """A checked copy of (K, E) label vectors."""
    copy = _copy("label_vectors", label_vectors, num_classes, "E")
    if copy.numel() == 0:
        raise ValueError(
            f"expected label_vectors with at least one column, got {tuple(copy.shape)}"
        )
    if rows := (~copy.isfinite()).any(dim=1).nonzero().flatten().tolist():
        raise ValueError(f"expected finite label_vectors, got NaN or infinity in rows {rows[:10]}")
    return copy.to(torch.get_default_device())


def _copy(name: str, values: Tensor, *shape: int | str) -> Tensor:
    values = torch.as_tensor(values, device="cpu").detach().to(torch.get_default_dtype(), copy=True)
    check_shape(name, values, *shape, hint="it needs one row per class, in the targets' order")
    return values
