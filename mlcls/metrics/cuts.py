"""The one rule that turns scores into labels: a score counts if it is above its threshold."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes, checked_class_names
from mlcls.metrics._arrays import Array, to_host, to_tensor
from mlcls.metrics.rows import check_scores, check_unit

Threshold = float | Sequence[float] | Array | None


def predict_labels(
    scores: Array,
    class_names: Sequence[str],
    *,
    threshold: Threshold = None,
    top_k: int | None = None,
    from_logits: bool | None = None,
) -> list[list[tuple[str, float]]]:
    """The names of each image's labels with their probabilities, the likeliest first.

    These are exactly the decisions that `multilabel_metrics` judges.

    Args:
        threshold: As in `multilabel_metrics`, and so is `from_logits`.
        top_k: Consider only each image's k highest scores.

    Examples:
        >>> import torch
        >>> logits = torch.tensor([[1.0, -2.0, 3.0], [-1.0, -1.0, -1.0]])
        >>> predict_labels(logits, ["cat", "dog", "sofa"])
        [[('sofa', 0.952...), ('cat', 0.731...)], []]
    """
    scores = to_tensor("scores", scores)
    check_shape("scores", scores, "B", "K", hint="for one image, pass scores[None]")
    names = checked_class_names(class_names, scores.shape[1], to_show=True)
    if top_k is not None:
        check_sizes(top_k=top_k)
    values = to_host(scores)
    check_scores(values, from_logits=from_logits)
    if from_logits is None:
        check_unit([values])
    predicted = above(values, per_class_thresholds(threshold, len(names), from_logits))
    if top_k is not None:
        predicted &= among_top(values, top_k)

    labels = []
    for row, chosen in zip(values, predicted, strict=True):
        classes = np.flatnonzero(chosen)
        classes = classes[np.argsort(-row[classes], kind="stable")]
        kept = torch.from_numpy(row[classes]).double()
        probabilities = (kept if from_logits is False else kept.sigmoid()).tolist()
        labels.append([(names[k], p) for k, p in zip(classes, probabilities, strict=True)])
    return labels


def per_class_thresholds(
    threshold: Threshold, num_classes: int, from_logits: bool | None
) -> np.ndarray:
    """Check a user's threshold, and copy it for each class."""
    if threshold is None:
        return np.full(num_classes, 0.5 if from_logits is False else 0.0)
    given = to_tensor("threshold", threshold)
    values = torch.as_tensor(given, dtype=torch.float64, device="cpu").detach().numpy()
    if values.shape not in ((), (num_classes,)):
        raise ValueError(
            f"expected one threshold, or one for each of {num_classes} classes, got shape "
            f"{values.shape}"
        )
    if np.isnan(values).any():
        raise ValueError("expected thresholds without NaN; use inf to predict a class never")
    finite = values[np.isfinite(values)]
    if from_logits is False:
        # Tuning can put a threshold a rounding step below a probability of 0.
        if len(outside := finite[abs(finite - 0.5) > 0.500001]):
            raise ValueError(
                f"expected thresholds in [0, 1], like the probabilities, got {outside[0]:g}"
                "; thresholds that were tuned on logits must be applied to logits"
            )
    elif not isinstance(threshold, Tensor) and len(finite) and 0 < finite.min() <= finite.max() < 1:
        raise ValueError(
            f"expected thresholds to be logits, like the scores, got {finite[0]:g}, which "
            "looks like a probability; pass torch.tensor(threshold).logit() if it is one, "
            "torch.tensor(threshold) if it is a logit, or from_logits=False if the scores are "
            "probabilities too"
        )
    return np.full(num_classes, values)


def above(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Compare in the scores' own precision, as `scores > 0.3` does in PyTorch."""
    with np.errstate(over="ignore"):
        return scores > thresholds.astype(scores.dtype)


def among_top(scores: np.ndarray, k: int) -> np.ndarray:
    """Mark each row's k highest scores. Of tied ones, the earlier classes go first."""
    if k >= scores.shape[1]:
        return np.ones(scores.shape, bool)
    last = np.partition(scores, -k, axis=1)[:, -k, None]
    higher, tied = scores > last, scores == last
    places_left = k - higher.sum(1, keepdims=True)
    return higher | (tied & (tied.cumsum(1) <= places_left))
