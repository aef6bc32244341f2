"""From scores to decisions: choose thresholds, and name the labels that pass them."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls.metrics._curve import curve
from mlcls.metrics._decisions import (
    Threshold,
    above,
    among_top,
    checked_names,
    even_odds,
    per_class_thresholds,
)
from mlcls.metrics._rows import UNKNOWN, Block, by_class, check_scores, to_blocks, to_host


def tune_thresholds(
    scores: Tensor,
    target: Tensor,
    *,
    per_class: bool = True,
    min_precision: float | None = None,
    ignore_index: int | None = None,
    from_logits: bool = True,
) -> Tensor:
    """The thresholds with the best F1, or the best recall at a required precision.

    Every cut between two distinct scores is considered, and the threshold lies midway between the
    two. Of equally good cuts the highest wins. Tune on validation data, never on the test split.

    Args:
        scores: (N, K) logits.
        target: (N, K) in [0, 1]. A soft target counts as positive from 0.5 up.
        per_class: `True` tunes each class alone, which maximises `macro_F1`. `False` tunes one
            shared threshold on the pooled counts, which maximises `OF1`.
        min_precision: Maximise recall at this precision or above, instead of F1. Where no cut
            reaches it there is a warning, and the threshold is `inf`, which predicts nothing.
        ignore_index: The target value that marks an unknown label, which is left out.
        from_logits: `False` declares that scores and thresholds are probabilities.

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
    blocks = to_blocks(scores, target, ignore_index, from_logits=from_logits)
    if len(scores) == 0:
        raise ValueError("expected at least one image to tune on, got none")
    if per_class:
        cuts = [_best_cut(column, min_precision) for column in by_class(blocks)]
    else:
        pooled = Block(*(np.concatenate(arrays, axis=None) for arrays in zip(*blocks, strict=True)))
        cuts = [_best_cut(pooled, min_precision)] * scores.shape[1]

    fallback = even_odds(from_logits) if min_precision is None else np.inf
    failed = [k for k, cut in enumerate(cuts) if cut is None]
    if failed and min_precision is not None:
        warnings.warn(
            f"no threshold reaches a precision of {min_precision:g} for {len(failed)} of "
            f"{len(cuts)} classes (first: {failed[:10]}); they get inf and are never predicted",
            stacklevel=2,
        )
    thresholds = [fallback if cut is None else cut for cut in cuts]
    return torch.from_numpy(np.array(thresholds, blocks[0].scores.dtype))


def predict_labels(
    scores: Tensor,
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
    check_shape("scores", scores, "B", "K", hint="for one image, pass scores[None]")
    names = checked_names(class_names, scores.shape[1])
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


def _best_cut(column: Block, min_precision: float | None) -> float | None:
    # Lowering a threshold pays only when it admits a positive, so those are the candidates.
    levels, hits, predicted = (values[::-1] for values in curve(column))
    if min_precision is None:
        merit = 2 * hits / (predicted + len(levels))
    else:
        merit = hits * (hits / predicted >= min_precision)
    merit[levels == -np.inf] = 0  # no threshold lies below that
    if not merit.any():
        return None
    accepted = levels[merit.argmax()]
    rejected = column.scores[(column.scores < accepted) & (column.labels != UNKNOWN)]
    return _between(rejected.max(initial=-np.inf), accepted)


def _between(rejected: np.floating, accepted: np.floating) -> float:
    """A number of the scores' dtype with `rejected <= number < accepted`, midway if possible."""
    limits = np.finfo(accepted.dtype)
    high = min(float(accepted), float(limits.max))
    low = float(rejected) if rejected > -np.inf else high - max(abs(high), 1) * float(limits.eps)
    with np.errstate(over="ignore"):
        middle = accepted.dtype.type(low / 2 + high / 2)
    return float(middle) if rejected <= middle < accepted else low
