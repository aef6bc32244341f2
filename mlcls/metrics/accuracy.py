"""Accuracy for single-label work, such as fine-grained classification."""

import numpy as np

from mlcls._checks import check_shape, check_sizes
from mlcls.metrics._arrays import Array, to_host, to_tensor
from mlcls.metrics.rows import check_scores, class_indices


def top_k_accuracy(
    scores: Array, target: Array, *, top_k: int = 1, ignore_index: int | None = None
) -> float:
    """The share of images whose class is among the k highest scores.

    A tie for the last places earns what breaking it at random would earn on average, so constant
    scores give k/K whatever the order of the classes.

    Args:
        scores: (N, K) logits, or anything else that is higher for a likelier class.
        target: (N,) class indices.
        top_k: k, the number of guesses.
        ignore_index: The target value that marks an image to leave out.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[3.0, 2, 1], [3, 2, 1]]), torch.tensor([0, 1])
        >>> top_k_accuracy(logits, target), top_k_accuracy(logits, target, top_k=2)
        (0.5, 1.0)
    """
    scores, target = to_tensor("scores", scores), to_tensor("target", target)
    check_shape(
        "scores", scores, "N", "K", hint="pass one row of logits per image, before the target"
    )
    check_shape("target", target, len(scores), hint="pass class indices, as target.argmax(1)")
    check_sizes(top_k=top_k)
    values, classes = to_host(scores), to_host(target)
    check_scores(values)
    if np.isnan(classes).any() or (ignore_index is not None and np.isnan(ignore_index)):
        raise ValueError(
            "expected class indices as the target and ignore_index, got NaN; if it means unknown, "
            "use target.nan_to_num(-1) and pass ignore_index=-1"
        )
    if ignore_index is not None:
        values, classes = values[classes != ignore_index], classes[classes != ignore_index]
    if len(classes) == 0:
        raise ValueError("expected at least one image with a known class, got none")
    classes = class_indices("target", classes, scores.shape[1])
    own = np.take_along_axis(values, classes[:, None], axis=1)
    places_left = top_k - (values > own).sum(1)
    return float(np.clip(places_left / (values == own).sum(1), 0, 1).mean())
