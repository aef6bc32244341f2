"""Every multi-label metric that the papers print, in one call."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_sizes
from mlcls.metrics._counts import Counts, class_scores, count, image_scores
from mlcls.metrics._decisions import Threshold, above, among_top, per_class_thresholds
from mlcls.metrics._rows import Block, check_pair, to_blocks
from mlcls.metrics.ranking import Variant, ap_by_class, check_variant
from mlcls.metrics.report import Report


def multilabel_metrics(
    scores: Tensor,
    target: Tensor,
    *,
    ignore_index: int | None = None,
    threshold: Threshold = None,
    from_logits: bool = True,
    top_k: int | None = 3,
    threshold_top_k: bool = True,
    variant: Variant = "step",
) -> Report:
    """mAP, and precision, recall and F1 by class, overall, among the top k and by image.

    CP and CR are means over classes, and CF1 is their harmonic mean, as in ML-GCN and ADD-GCN;
    `macro_F1` is the mean of the classes' own F1. OP, OR and OF1 pool the counts of all classes.
    mA and the `image_` scores are those of attribute recognition. A ratio of 0 to 0 counts as 0.

    Args:
        scores: (N, K) logits.
        target: (N, K) in [0, 1]. A soft target counts as positive from 0.5 up.
        ignore_index: The target value that marks an unknown label, which is left out.
        threshold: One value or (K,), **in the units of the scores**, so a logit by default. A
            label is predicted if its score is above it. `None` is a probability of one half.
        from_logits: `False` declares that scores and thresholds are probabilities.
        top_k: Also report keys such as `"OF1_top3"`, for which each image keeps only its k
            highest scores. `None` leaves them out.
        threshold_top_k: Whether those k must be above the threshold too.
        variant: The form of AP, as in `average_precision`.

    Returns:
        A dict of floats in [0, 1] that prints as a table.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[3.0, -1, -2, -3]]), torch.tensor([[1, 0, 0, 0]])
        >>> multilabel_metrics(logits, target)["OP_top3"]
        1.0
        >>> multilabel_metrics(logits, target, threshold_top_k=False)["OP_top3"]
        0.333...
    """
    check_pair(scores, target)
    thresholds = per_class_thresholds(threshold, scores.shape[1], from_logits)
    options = Options(thresholds, from_logits, top_k, threshold_top_k, variant).checked()
    return summarize(to_blocks(scores, target, ignore_index, from_logits=from_logits), options)


class Options(NamedTuple):
    """How to evaluate; see `multilabel_metrics`."""

    thresholds: np.ndarray
    from_logits: bool
    top_k: int | None
    threshold_top_k: bool
    variant: Variant

    def checked(self) -> "Options":
        check_variant(self.variant)
        if self.top_k is not None:
            check_sizes(top_k=self.top_k)
        elif not self.threshold_top_k:
            raise ValueError("expected a top_k to go with threshold_top_k=False, got None")
        return self


def summarize(blocks: Sequence[Block], options: Options) -> Report:
    num_images = sum(len(block.scores) for block in blocks)
    if num_images == 0:
        raise ValueError("expected at least one image, got none; is the data loader empty?")
    ap = torch.from_numpy(ap_by_class(blocks, options.variant))

    by_class, by_class_top = np.zeros((2, len(Counts._fields), len(ap)), np.int64)
    by_image = []
    for scores, labels in blocks:
        predicted = above(scores, options.thresholds)
        by_class += count(predicted, labels, axis=0)
        by_image.append(count(predicted, labels, axis=1))
        if options.top_k is not None:
            top = among_top(scores, options.top_k)
            by_class_top += count(
                top & predicted if options.threshold_top_k else top, labels, axis=0
            )

    classes = Counts(*by_class)
    values = {"mAP": ap.nanmean().item(), **class_scores(classes)}
    if options.top_k is not None:
        top_scores = class_scores(Counts(*by_class_top))
        values |= {f"{key}_top{options.top_k}": value for key, value in top_scores.items()}
    values["mA"] = classes.mean(classes.balanced_accuracy)
    values |= image_scores(Counts(*np.concatenate(by_image, axis=1)))
    per_class = {
        "AP": ap,
        "precision": torch.from_numpy(classes.precision),
        "recall": torch.from_numpy(classes.recall),
        "F1": torch.from_numpy(classes.f1),
        "positives": torch.from_numpy(classes.positives),
    }
    caption = _caption(options, classes, num_images)
    return Report(values, per_class=per_class, num_images=num_images, caption=caption)


def _caption(options: Options, classes: Counts, num_images: int) -> str:
    """State the protocol, without which two tables cannot be compared."""
    first = options.thresholds[0]
    if (options.thresholds != first).any():
        rule = "per class"
    elif options.from_logits:
        rule = f"logit {first:.4g} (probability {torch.tensor(first).sigmoid():.3g})"
    else:
        rule = f"probability {first:.4g}"
    facts = [f"Images: {num_images:,}", f"Classes: {len(classes.known):,}", f"Threshold: {rule}"]
    if not options.threshold_top_k:
        facts.append(f"Top-{options.top_k}: no threshold")
    if options.variant != "step":
        facts.append(f"AP: {options.variant}")
    lines = textwrap.wrap(". ".join(facts) + ".", 100)
    if empty := np.count_nonzero(classes.positives == 0):
        effect = "left out of mAP"
        if classes.known[classes.positives == 0].all():
            effect += "; 0 in CP, CR and macro_F1"
        lines.append(f"Classes without positives: {empty:,} ({effect}).")
    return "\n".join(lines)
