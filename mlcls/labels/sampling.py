"""Weights that make a sampler draw rare classes more often."""

import numpy as np
import torch
from torch import Tensor

from mlcls.labels._slices import checked_targets, positives_of


def balanced_weights(targets: Tensor | np.ndarray, *, ignore_index: int | None = -1) -> Tensor:
    """Weigh each image as if a class were drawn evenly, and then one of its images.

    ```text
    w[i] = Σ_k y[i,k] / n[k],      n[k] = Σ_i y[i,k]
    ```

    Images without a positive label get the mean weight of the others, so they keep their share of
    the draws. Pass the weights to torch's `WeightedRandomSampler`.

    Args:
        targets: The training targets, of shape (N, K), in [0, 1].
        ignore_index: The value that marks unknown labels. They add no weight.

    Returns:
        Float64 weights of shape (N,) on the CPU, all above 0.

    Examples:
        >>> import torch
        >>> from mlcls.labels import balanced_weights
        >>> balanced_weights(torch.tensor([[1, 0], [1, 1], [0, 0]]))
        tensor([0.5000, 1.5000, 1.0000], dtype=torch.float64)
    """
    targets = checked_targets(targets, ignore_index)
    images, classes, values = positives_of(targets, ignore_index)
    if not len(images):
        return torch.ones(len(targets), dtype=torch.float64, device="cpu")
    class_sizes = np.bincount(classes, values)
    weights = np.bincount(images, values / class_sizes[classes], minlength=len(targets))
    weights[weights == 0] = weights[weights > 0].mean()
    return torch.from_numpy(weights)
