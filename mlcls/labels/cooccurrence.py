"""The label graph that a training set implies."""

import numpy as np
import torch
from torch import Tensor
from torch.sparse import check_sparse_tensor_invariants

from mlcls.labels.encoding import checked_targets, slices

# With a larger share of positives, a dense product is faster than a sparse one.
_SPARSE_BELOW = 1 / 16


def cooccurrence_graph(targets: Tensor | np.ndarray, *, ignore_index: int | None = None) -> Tensor:
    """Estimate how likely each label is, given another. Use the training split only.

    Rows are receivers: `G[i, j]` weighs the message from label j to label i.

    ```text
    G[i,j] = P(i | j) = images with i and j / images with j in which i is known      i ≠ j
    ```

    The diagonal is zero, as heads add their own self-loops. So are the row and the column of
    a label that never occurs. The counting runs on the CPU, and its cost grows with the
    number of positives.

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
    targets = checked_targets(targets, ignore_index)
    num_classes = targets.shape[1]
    dtype = torch.float64 if targets.dtype == torch.float64 else torch.float32
    # These count among the images with label j in row j, so they are the graph's transpose.
    together = torch.zeros(num_classes, num_classes, dtype=dtype, device="cpu")
    chances = torch.zeros_like(together)
    in_complete_rows = np.zeros(num_classes)
    for images, classes, values, known in slices(targets, ignore_index):
        places, weights = torch.from_numpy(np.stack([classes, images])), torch.from_numpy(values)
        # torch 2.11 warns unless this is stated, and overlooks the argument `check_invariants`.
        with check_sparse_tensor_invariants(check_sparse_tensor_invariants.is_enabled()):
            present = torch.sparse_coo_tensor(
                places, weights, known.shape[::-1], dtype=dtype, device="cpu"
            )
        present = present if len(values) < _SPARSE_BELOW * known.size else present.to_dense()
        lengths = np.bincount(images)
        if np.square(lengths).sum() < known.size:
            # Few pairs: each positive meets the one that comes `step` later in the same image.
            for step in range(1, lengths.max(initial=0)):
                first = np.flatnonzero(images[:-step] == images[step:])
                for i, j in [(first, first + step), (first + step, first)]:
                    np.add.at(together.numpy(), (classes[i], classes[j]), values[i] * values[j])
        else:
            together.addmm_(present, present.to_dense().T.contiguous())
        if known.all():
            in_complete_rows += np.bincount(classes, values, num_classes)
        else:
            chances.addmm_(present, torch.from_numpy(known).view(torch.uint8).to(dtype))
    chances += torch.from_numpy(in_complete_rows).to(dtype)[:, None]
    graph = together.div_(chances.masked_fill_(chances == 0, 1)).fill_diagonal_(0).T
    return graph.contiguous().to(targets.device)
