"""Choose the thresholds that turn scores into decisions."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from mlcls.metrics._platt import Groups, concatenated, grouped, shrunk_fit
from mlcls.metrics._rows import Array, Block, by_class, pooled
from mlcls.metrics._validation import as_logits, validation_blocks, warn_of_classes
from mlcls.metrics.ranking import Curve, count_from, curve

# With this many positives, a class's own best threshold counts as much as the shared one.
TRUSTED_POSITIVES = 100


def tune_thresholds(
    scores: Array,
    target: Array,
    *,
    per_class: bool = True,
    shrink: bool = True,
    min_precision: float | None = None,
    confidence: float | None = None,
    ignore_index: int | None = None,
    from_logits: bool | None = None,
    class_names: Sequence[str] | None = None,
) -> Tensor:
    """The thresholds with the best F1, or the best recall at a required precision.

    A class with few positives cannot carry a threshold of its own. So one cut is chosen for all
    classes on their calibrated scores, and each class moves from that cut t towards its own best
    cut t̂ by its number of positives n, or of negatives if those are fewer:

        threshold = t + n / (n + 100) · (t̂ − t)

    Tune on validation data, never on the training or the test split.

    Args:
        per_class: `False` gives the one threshold that is best for the pooled counts.
        shrink: `False` gives each class its own best cut, which maximises `macro_F1` on these
            images, and needs hundreds of positives per class to do as well on others.
        min_precision: Maximise recall at this precision, instead of F1. Where it is out of reach
            there is a warning, and the threshold is `inf`, which predicts nothing.
        confidence: Guarantee `min_precision` for each class, with this probability. Every class
            must then prove it on its own labels, and nothing is shrunk.
        from_logits: `False` declares that scores and thresholds are probabilities. Scores that
            all lie in [0, 1] are refused unless this is given.

    Returns:
        (K,) on the CPU, **in the units of the scores**, ready to be passed as `threshold`.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[22.0], [20.0], [18.0]]), torch.tensor([[1], [1], [0]])
        >>> tune_thresholds(logits, target)
        tensor([19.])
    """
    _check_goal(min_precision, confidence, per_class)
    blocks, names = validation_blocks(scores, target, ignore_index, from_logits, class_names)
    advice = "Ask for less, or tune on more images"
    if min_precision is not None and confidence is not None:
        needed = math.ceil(math.log1p(-confidence) / math.log(min_precision))
        cuts = [_proven_cut(curve(c), min_precision, confidence, needed) for c in by_class(blocks)]
        advice = f"A proof takes at least {needed} right predictions. {advice}"
    elif not per_class:
        cuts = [_own_cut(curve(pooled(blocks)), min_precision)] * blocks[0].scores.shape[1]
    elif shrink and from_logits is False:
        cuts = _shrunk_cuts(as_logits(blocks), min_precision)
        cuts = [cut if cut == np.inf else (1 + math.tanh(cut / 2)) / 2 for cut in cuts]
    elif shrink:
        cuts = _shrunk_cuts(blocks, min_precision)
    else:
        cuts = [_own_cut(curve(column), min_precision) for column in by_class(blocks)]

    thresholds = np.array(cuts, blocks[0].scores.dtype)
    failed = thresholds == np.inf
    if min_precision is not None:
        problem = f"no threshold reaches a precision of {min_precision:g}"
        warn_of_classes(failed, names, problem, f"it is inf, which predicts nothing. {advice}")
    elif failed.any():
        thresholds[failed] = _own_cut(curve(pooled(blocks)), None)
        warn_of_classes(
            failed, names, "no positives to tune on", "the cut of all classes stands in"
        )
    return torch.from_numpy(thresholds)


def _check_goal(min_precision: float | None, confidence: float | None, per_class: bool) -> None:
    if min_precision is not None and not 0 < min_precision <= 1:
        raise ValueError(f"expected min_precision in (0, 1], such as 0.9, got {min_precision}")
    if confidence is None:
        return
    if not 0 < confidence < 1:
        raise ValueError(f"expected confidence in (0, 1), such as 0.95, got {confidence}")
    if min_precision in (None, 1):
        raise ValueError(
            "expected a min_precision below 1 for confidence to guarantee, such as 0.9, got "
            f"{min_precision}"
        )
    if not per_class:
        raise ValueError("expected per_class=True with confidence, which is about each class")


def _shrunk_cuts(blocks: Sequence[Block], min_precision: float | None) -> list[float]:
    groups = [grouped(curve(column), k) for k, column in enumerate(by_class(blocks))]
    pairs = zip(map(curve, by_class(blocks)), _shared_cuts(groups, min_precision), strict=True)
    return [_shrunk_cut(points, shared, min_precision) for points, shared in pairs]


def _shrunk_cut(points: Curve, shared: float, min_precision: float | None) -> float:
    if min_precision is not None:  # The lowest cut that passes is lucky, so count one more error.
        points = points._replace(predicted=points.predicted + 1)
    count, own = min(len(points.levels), len(points.negatives)), _own_cut(points, min_precision)
    if count >= TRUSTED_POSITIVES and np.inf in (own, shared):
        return own  # A large class shows by itself whether it can reach the precision.
    if count == 0 or shared == np.inf:
        return shared
    if own == np.inf:  # A small class is not given up, but moves above its worst error.
        own = max(shared, float(points.negatives[-1]))
    return shared + count / (count + TRUSTED_POSITIVES) * (own - shared)


def _shared_cuts(per_class: Sequence[Groups], min_precision: float | None) -> list[float]:
    """The best cut through all classes' calibrated logits, as each class's raw logit."""
    groups, (scale, bias) = concatenated(per_class), shrunk_fit(per_class)
    calibrated = scale[groups.classes] * groups.logits + bias[groups.classes]
    levels, level = (-calibrated).unique(return_inverse=True)
    predicted, seen, expected = (
        level.bincount(groups.sizes * share).cumsum(0).numpy()
        for share in (1, groups.positive, calibrated.sigmoid())
    )
    # The hits that the calibration expects are steadier, and those that were seen are unbiased.
    hits = (seen + expected) / 2 if min_precision is None else np.minimum(seen, expected)
    falling = -levels.numpy()
    cut = _best_cut(falling, hits, predicted, min_precision, falling)
    return ((cut - bias) / scale).tolist()


def _own_cut(points: Curve, min_precision: float | None) -> float:
    # Lowering a threshold pays only when it admits a positive, so those are the candidates.
    levels, hits, predicted = points.levels[::-1], points.hits[::-1], points.predicted[::-1]
    return _best_cut(levels, hits, predicted, min_precision, np.r_[levels, points.negatives])


def _best_cut(
    falling: np.ndarray,
    hits: np.ndarray,
    predicted: np.ndarray,
    min_precision: float | None,
    scores: np.ndarray,
) -> float:
    """The threshold below the best of these levels, or inf if none reaches the goal."""
    if min_precision is None:
        merit = hits / (predicted + hits.max(initial=0))
    else:
        merit = hits * (hits / predicted >= min_precision)
    merit[falling == -np.inf] = 0  # no threshold lies below that
    return _just_below(falling[merit.argmax()], scores) if merit.any() else np.inf


def _proven_cut(points: Curve, precision: float, confidence: float, needed: int) -> float:
    """Lower the cut for as long as an exact binomial test shows the precision, or return inf.

    Stopping at the first failure is what lets all the tests share one error rate.
    """
    scores = np.r_[points.levels, points.negatives]
    order = scores.argsort()[::-1]
    falling, wrong = scores[order], torch.from_numpy(order >= len(points.levels)).double()
    # P(so few errors among the first m), by how much each further prediction changes it.
    earlier, error_rate = torch.ones_like(wrong).cumsum(0) - 1, wrong.new_tensor(1 - precision)
    binomial = torch.distributions.Binomial(earlier, error_rate, validate_args=False)
    p_values = 1 + ((wrong - error_rate) * binomial.log_prob(wrong.cumsum(0)).exp()).cumsum(0)

    # A cut admits all of a tie. A large class starts lower, where one error cannot stop it.
    sizes = np.unique(count_from(falling[::-1], falling[falling > -np.inf]))
    sizes = sizes[sizes >= max(needed, len(points.levels) // 10)]
    proven = sizes[np.logical_and.accumulate(p_values.numpy()[sizes - 1] <= 1 - confidence)]
    return _just_below(falling[proven[-1] - 1], scores) if len(proven) else np.inf


def _just_below(accepted: np.floating, scores: np.ndarray) -> float:
    """A number of the scores' dtype that parts this score from the next lower, midway if it can."""
    rejected, limits = scores[scores < accepted].max(initial=-np.inf), np.finfo(accepted.dtype)
    high = min(float(accepted), float(limits.max))
    low = float(rejected) if rejected > -np.inf else high - max(abs(high), 1) * float(limits.eps)
    with np.errstate(over="ignore"):
        middle = accepted.dtype.type(low / 2 + high / 2)
    return float(middle) if rejected <= middle < accepted else low
