"""From scores to decisions: choose thresholds, and name the labels that pass them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes, checked_class_names
from mlcls.metrics._arrays import Array, to_host, to_tensor
from mlcls.metrics._curve import Curve, curve
from mlcls.metrics._naming import warn_of_classes
from mlcls.metrics.cuts import Threshold, above, among_top, even_odds, per_class_thresholds
from mlcls.metrics.rows import (
    by_class,
    check_any_image,
    check_scores,
    checked_pair,
    pooled,
    to_blocks,
)


def tune_thresholds(
    scores: Array,
    target: Array,
    *,
    per_class: bool = True,
    min_precision: float | None = None,
    ignore_index: int | None = None,
    from_logits: bool = True,
    class_names: Sequence[str] | None = None,
) -> Tensor:
    """The thresholds with the best F1, or the best recall at a required precision.

    Every cut between two distinct scores is considered, and the threshold lies midway between the
    two. Of equally good cuts the highest wins. Tune on validation data, never on the test split.
    A warning names each class that has no positives or no negatives to tune on.

    Args:
        scores: (N, K) logits.
        target: (N, K) in [0, 1]. A soft target counts as positive from 0.5 up.
        per_class: `True` tunes each class alone, which maximises `macro_F1`. `False` tunes one
            shared threshold on the pooled counts, which maximises `OF1`.
        min_precision: Maximise recall at this precision or above, instead of F1. Where no cut
            reaches it there is a warning, and the threshold is `inf`, which predicts nothing.
        ignore_index: The target value that marks an unknown label, which is left out.
        from_logits: `False` declares that scores and thresholds are probabilities.
        class_names: The K names in class order, for the warnings.

    Returns:
        (K,) on the CPU, **in the units of the scores**, ready to be passed as `threshold`. Where
        F1 cannot be tuned, for want of positives, it stands for a probability of one half.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[22.0], [20.0], [18.0]]), torch.tensor([[1], [1], [0]])
        >>> tune_thresholds(logits, target)
        tensor([19.])
    """
    if min_precision is not None and not 0 < min_precision <= 1:
        raise ValueError(f"expected min_precision in (0, 1], such as 0.9, got {min_precision}")
    scores, target = checked_pair(scores, target)
    if class_names is not None:
        class_names = checked_class_names(class_names, scores.shape[1], to_show=True)
    blocks = to_blocks(scores, target, ignore_index, from_logits=from_logits)
    check_any_image(len(scores))
    curves = map(curve, by_class(blocks) if per_class else [pooled(blocks)])
    found = [(_best_cut(c, min_precision), len(c.levels), len(c.negatives)) for c in curves]
    cuts, positives, negatives = np.broadcast_to(found, (scores.shape[1], 3)).T

    if min_precision is None:
        fallback, failure = even_odds(from_logits), "no positive has a score above -inf"
        outcome = f"the threshold stays at {fallback:g}, a probability of one half"
    else:
        fallback, failure = np.inf, f"no threshold reaches a precision of {min_precision:g}"
        outcome = "the threshold is inf, which predicts nothing"
    failed = np.isnan(cuts)
    warn_of_classes(failed & (positives > 0), class_names, failure, outcome)
    advice = "Tune on more images, or with per_class=False" if per_class else "Check the targets"
    warn_of_classes(positives == 0, class_names, "no positives to tune on", f"{outcome}. {advice}")
    warn_of_classes(
        ~failed & (negatives == 0),
        class_names,
        "no negatives to tune on",
        f"the threshold lies just below the lowest score. {advice}",
    )
    return torch.from_numpy(np.where(failed, fallback, cuts).astype(blocks[0].scores.dtype))


def predict_labels(
    scores: Array,
    class_names: Sequence[str],
    *,
    threshold: Threshold = None,
    top_k: int | None = None,
    from_logits: bool = True,
) -> list[list[tuple[str, float]]]:
    """The names of each image's labels with their probabilities, the likeliest first.

    These are exactly the decisions that `multilabel_metrics` judges.

    Args:
        scores: (B, K) logits.
        class_names: The K names in class order.
        threshold: One value or (K,), **in the units of the scores**, so a logit by default. A
            label is predicted if its score is above it. `None` is a probability of one half.
        top_k: Consider only each image's k highest scores.
        from_logits: `False` declares that scores and thresholds are probabilities.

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
    predicted = above(values, per_class_thresholds(threshold, len(names), from_logits))
    if top_k is not None:
        predicted &= among_top(values, top_k)

    labels = []
    for row, chosen in zip(values, predicted, strict=True):
        classes = np.flatnonzero(chosen)
        classes = classes[np.argsort(-row[classes], kind="stable")]
        kept = torch.from_numpy(row[classes]).double()
        probabilities = (kept.sigmoid() if from_logits else kept).tolist()
        labels.append([(names[k], p) for k, p in zip(classes, probabilities, strict=True)])
    return labels


def _best_cut(points: Curve, min_precision: float | None) -> float:
    """The threshold, or NaN if no cut finds a positive or reaches the precision."""
    # Lowering a threshold pays only when it admits a positive, so those are the candidates.
    levels, hits, predicted = points.levels[::-1], points.hits[::-1], points.predicted[::-1]
    if min_precision is None:
        merit = 2 * hits / (predicted + len(levels))
    else:
        merit = hits * (hits / predicted >= min_precision)
    merit[levels == -np.inf] = 0  # no threshold lies below that
    if not merit.any():
        return np.nan
    accepted = levels[merit.argmax()]
    known = np.concatenate([levels, points.negatives])
    return _between(known[known < accepted].max(initial=-np.inf), accepted)


def _between(rejected: np.floating, accepted: np.floating) -> float:
    """A number of the scores' dtype with `rejected <= number < accepted`, midway if possible."""
    limits = np.finfo(accepted.dtype)
    high = min(float(accepted), float(limits.max))
    low = float(rejected) if rejected > -np.inf else high - max(abs(high), 1) * float(limits.eps)
    with np.errstate(over="ignore"):
        middle = accepted.dtype.type(low / 2 + high / 2)
    return float(middle) if rejected <= middle < accepted else low
