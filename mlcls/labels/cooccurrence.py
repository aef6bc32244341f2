"""The label graph that a training set implies."""

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32, autocast_off
from mlcls._targets import TARGET_RULE, check_ignore_index

# Targets are widened a slice at a time, since a large table of bools would grow fourfold.
_ROWS_AT_ONCE = 8192


def cooccurrence_graph(targets: Tensor | np.ndarray, *, ignore_index: int | None = None) -> Tensor:
    """Estimate how likely each label is, given another. Use the training split only.

    Rows are receivers: `G[i, j]` weighs the message from label j to label i.

    ```text
    G[i,j] = P(i | j) = images with i and j / images with j in which i is known      i ≠ j
    ```

    The diagonal is zero, as heads add their own self-loops. So are the row and the column of
    a label that never occurs. ML-GCN's adjacency is
    `normalize_graph(reweight_graph(threshold_graph(G, 0.4)), mode="symmetric")`.

    Args:
        targets: Shape (N, K), in [0, 1]. Soft targets count as independent probabilities.
        ignore_index: The value that marks unknown labels. An image counts for a pair of labels
            only if both are known.

    Returns:
        A (K, K) graph on the device of `targets`: float64 if they are, else float32.

    Examples:
        >>> import torch
        >>> from mlcls.labels import cooccurrence_graph
        >>> cooccurrence_graph(torch.tensor([[1, 1, 0], [1, 0, 0], [1, 0, 0]]))
        tensor([[0.0000, 1.0000, 0.0000],
                [0.3333, 0.0000, 0.0000],
                [0.0000, 0.0000, 0.0000]])
    """
    check_ignore_index(ignore_index)
    targets = torch.as_tensor(targets).detach()
    check_shape("targets", targets, "N", "K", hint="mlcls.labels.multi_hot makes them from lists")
    if targets.numel() == 0:
        raise ValueError(f"expected at least one image and one class, got {tuple(targets.shape)}")

    num_classes = targets.shape[1]
    together = at_least_float32(targets.new_zeros(num_classes, num_classes))
    chances = torch.zeros_like(together)
    with autocast_off(targets):
        for rows in targets.split(_ROWS_AT_ONCE):
            present, known = _present_and_known(at_least_float32(rows), ignore_index)
            together.addmm_(present.T, present)
            chances += present.sum(0) if known.all() else known.to(present).T @ present
    return (together / chances.masked_fill_(chances == 0, 1)).fill_diagonal_(0)


def _present_and_known(targets: Tensor, ignore_index: int | None) -> tuple[Tensor, Tensor]:
    known = (targets >= 0) & (targets <= 1)
    valid = known if ignore_index is None else known | (targets == ignore_index)
    if not valid.all():
        raise ValueError(f"got a target of {targets[~valid][0].item():g}; {TARGET_RULE}")
    return targets.where(known, 0), known
