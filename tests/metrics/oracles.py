"""Generated evaluations, and the metrics written out literally or taken from scikit-learn."""

from fractions import Fraction

import numpy as np
import torch
from hypothesis import strategies as st
from sklearn.metrics import average_precision_score, roc_auc_score


@st.composite
def evaluations(draw, *, unknown=True, infinite=False):
    """Logits with few or many ties, and targets in which -1 is unknown."""
    shape = draw(st.integers(1, 30)), draw(st.integers(1, 5))
    random = np.random.default_rng(draw(st.integers(0, 2**16)))
    grain = draw(st.sampled_from([1, 4, 1000]))
    scores = np.round(random.normal(size=shape) * grain) / grain
    if infinite:
        scores = np.where(random.random(shape) < 0.2, np.copysign(np.inf, scores), scores)
    if scores.min() >= 0 and scores.max() <= 1:  # which would need from_logits
        scores -= 2
    target = (random.random(shape) < draw(st.sampled_from([0.1, 0.5, 0.9]))).astype(int)
    if unknown:
        target[random.random(shape) < draw(st.sampled_from([0, 0.3]))] = -1
    return torch.tensor(scores, dtype=torch.float32), torch.tensor(target)


def has_both_labels(target):
    return bool((target == 0).any() and (target == 1).any())


def simulated(num_images, num_classes):
    """Perfectly calibrated logits and their labels. The first class is common and the last rare."""
    share = torch.logspace(-0.5, -1.7, num_classes)
    target = (torch.rand(num_images, num_classes) < share).float()
    return 3 * (torch.randn(target.shape) + 3 * target - 1.5) + share.logit(), target


def known_columns(scores, target):
    for k in range(target.shape[1]):
        known = target[:, k] != -1
        yield scores[known, k].numpy(), target[known, k].numpy()


def sklearn_ap(scores, target):
    return np.array(
        [
            average_precision_score(y, s) if y.any() else np.nan
            for s, y in known_columns(scores, target)
        ]
    )


def sklearn_auroc(scores, target):
    return np.array(
        [
            roc_auc_score(y, s) if len(set(y)) == 2 else np.nan
            for s, y in known_columns(scores, target)
        ]
    )


def same(first, second):
    """Whether two reports agree to the last digit, NaN included."""
    return repr(dict(first)) == repr(dict(second))


def literal_ap(scores, labels, variant):
    """AP of one class from its whole curve, in exact fractions."""
    if not labels.any():
        return np.nan
    points = []
    for level in sorted(set(scores), reverse=True):
        kept = labels[scores >= level].tolist()
        points.append((Fraction(sum(kept), int(labels.sum())), Fraction(sum(kept), len(kept))))

    def envelope(recall):
        return max(p for r, p in points if r >= recall)

    if variant == "11_point":
        return float(sum(envelope(Fraction(i, 10)) for i in range(11)) / 11)
    area = before = 0
    for recall, precision in points:
        area += (recall - before) * (precision if variant == "step" else envelope(recall))
        before = recall
    return float(area)
