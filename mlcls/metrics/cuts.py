"""The one rule that turns scores into labels: a score counts if it is above its threshold."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes, checked_class_names
from mlcls.metrics._rows import Array, check_scores, check_unit, to_host, to_tensor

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
    values = to_host(scores)
    check_scores(values, from_logits=from_logits)
    if from_logits is None:
        check_unit([values])
    scores = torch.from_numpy(values)
    chosen = above(
        scores, torch.from_numpy(per_class_thresholds(threshold, len(names), from_logits))
    )
    if top_k is not None:
        chosen &= among_top(scores, top_k)
    probabilities = scores.double() if from_logits is False else scores.double().sigmoid()
    return [[(names[k], p) for k, p in row] for row in listed(chosen, scores, probabilities)]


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
    elif not isinstance(threshold, Tensor) and finite.any():  # Zero is the default logit.
        fix = (
            "pass torch.tensor(values).logit() if they are probabilities, or torch.tensor(values) "
            "if they are logits"
        )
        check_unit([finite], "thresholds", fix)
    return np.full(num_classes, values)


def above(scores: Tensor, thresholds: Tensor) -> Tensor:
    """Compare in the scores' own precision, as `scores > 0.3` does."""
    return scores > thresholds.to(scores)


def among_top(scores: Tensor, top_k: int) -> Tensor:
    """Mark each row's k highest scores. Of tied ones, the earlier classes go first."""
    check_sizes(top_k=top_k)
    best = scores.topk(min(top_k, scores.shape[1]), dim=1).values
    last = best[:, -1:]
    places_left, tied = (best == last).sum(1, keepdim=True), scores == last
    return (scores > last) | (tied & (tied.cumsum(1, dtype=torch.int32) <= places_left))


def listed(chosen: Tensor, scores: Tensor, probabilities: Tensor) -> list[list[tuple[int, float]]]:
    """For each row, its chosen classes with their probabilities, the highest score first."""
    rows, classes = chosen.nonzero().T
    order = scores[rows, classes].argsort(descending=True, stable=True)
    classes = classes[order[rows[order].argsort(stable=True)]]
    pairs = zip(classes.tolist(), probabilities[rows, classes].tolist(), strict=True)
    return [list(islice(pairs, count)) for count in chosen.sum(dim=1).tolist()]
