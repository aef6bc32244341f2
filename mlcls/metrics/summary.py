"""Every multi-label metric that the papers print, in one call."""

import math
import textwrap
from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np
import torch

from mlcls._checks import check_choice, check_sizes
from mlcls.metrics._counts import Counts, class_intervals, class_scores, count, image_scores
from mlcls.metrics._rows import Array, Block, by_class, check_any_image, checked_pair, to_blocks
from mlcls.metrics.cuts import Threshold, above, among_top, per_class_thresholds
from mlcls.metrics.ranking import Variant, curve, precision_recall_area, roc_area
from mlcls.metrics.report import Report


def multilabel_metrics(
    scores: Array,
    target: Array,
    *,
    ignore_index: int | None = None,
    threshold: Threshold = None,
    from_logits: bool | None = None,
    top_k: int | None = 3,
    threshold_top_k: bool = True,
    variant: Variant = "step",
    zero_division: float = 0,
) -> Report:
    """mAP, AUROC, and precision, recall and F1 by class, overall, among the top k and by image.

    CP and CR are means over classes, and CF1 is their harmonic mean, as in ML-GCN and ADD-GCN;
    `macro_F1` is the mean of the classes' own F1. OP, OR and OF1 pool the counts of all classes.
    mA and the `image_` scores are those of attribute recognition. A ratio of 0 to 0 counts as 0.

    Args:
        threshold: One value or (K,), **in the units of the scores**, so a logit by default. A
            label is predicted if its score is above it. `None` is a probability of one half.
        from_logits: `False` declares that scores and thresholds are probabilities. Scores that
            all lie in [0, 1] are refused unless this is given.
        top_k: Also report keys such as `"OF1_top3"`, for which each image keeps only its k
            highest scores. `None` leaves them out.
        threshold_top_k: Whether those k must be above the threshold too.
        variant: The form of AP, as in `average_precision`.
        zero_division: What 0/0 counts as in the `image_` scores, for an image with no true or no
            predicted label: 0, 1, or NaN to leave the image out of that mean.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[3.0, -1, -2, -3]]), torch.tensor([[1, 0, 0, 0]])
        >>> multilabel_metrics(logits, target)["OP_top3"]
        1.0
        >>> multilabel_metrics(logits, target, threshold_top_k=False)["OP_top3"]
        0.333...
    """
    scores, target = checked_pair(scores, target)
    thresholds = per_class_thresholds(threshold, scores.shape[1], from_logits)
    options = Options(
        thresholds, from_logits, top_k, threshold_top_k, variant, zero_division
    ).checked()
    return summarize(to_blocks(scores, target, ignore_index, from_logits=from_logits), options)


class Options(NamedTuple):
    """How to evaluate; see `multilabel_metrics`."""

    thresholds: np.ndarray
    from_logits: bool | None
    top_k: int | None
    threshold_top_k: bool
    variant: Variant
    zero_division: float = 0

    def checked(self) -> "Options":
        check_choice("variant", self.variant, get_args(Variant))
        if self.top_k is not None:
            check_sizes(top_k=self.top_k)
        elif not self.threshold_top_k:
            raise ValueError("expected a top_k to go with threshold_top_k=False, got None")
        is_nan = isinstance(self.zero_division, float) and math.isnan(self.zero_division)
        if self.zero_division not in (0, 1) and not is_nan:
            raise ValueError(
                f"expected zero_division to be 0, 1 or NaN, got {self.zero_division!r}"
            )
        return self


def summarize(blocks: Sequence[Block], options: Options) -> Report:
    num_images = sum(len(block.scores) for block in blocks)
    check_any_image(num_images)
    curves = map(curve, by_class(blocks))
    areas = [(precision_recall_area(each, options.variant), roc_area(each)) for each in curves]
    ap, auroc = (torch.from_numpy(np.array(values)) for values in zip(*areas, strict=True))

    class_counts, top_counts = np.zeros((2, len(Counts._fields), len(ap)), np.int64)
    image_counts = []
    for scores, labels in blocks:
        predicted = above(torch.from_numpy(scores), torch.from_numpy(options.thresholds)).numpy()
        class_counts += count(predicted, labels, axis=0)
        image_counts.append(count(predicted, labels, axis=1))
        if options.top_k is not None:
            top = among_top(torch.from_numpy(scores), options.top_k).numpy()
            top_counts += count(top & predicted if options.threshold_top_k else top, labels, axis=0)

    classes = Counts(*class_counts)
    values = {"mAP": ap.nanmean().item(), "AUROC": auroc.nanmean().item(), **class_scores(classes)}
    if options.top_k is not None:
        top_scores = class_scores(Counts(*top_counts))
        values |= {f"{key}_top{options.top_k}": value for key, value in top_scores.items()}
    values["mA"] = classes.mean(classes.balanced_accuracy)
    values |= image_scores(Counts(*np.concatenate(image_counts, axis=1)), options.zero_division)
    per_class = {
        "AP": ap,
        "AUROC": auroc,
        "precision": torch.from_numpy(classes.precision),
        "recall": torch.from_numpy(classes.recall),
        "F1": torch.from_numpy(classes.f1),
        "positives": torch.from_numpy(classes.positives),
    }
    ends = class_intervals(classes, ap.numpy(), auroc.numpy())
    return Report(
        values,
        per_class=per_class,
        intervals={key: torch.from_numpy(each) for key, each in ends.items()},
        num_images=num_images,
        caption=_caption(options, classes, num_images),
    )


def _caption(options: Options, classes: Counts, num_images: int) -> str:
    """State the protocol, without which two tables cannot be compared."""
    first = options.thresholds[0]
    if (options.thresholds != first).any():
        rule = "per class"
    elif options.from_logits is not False:
        rule = f"logit {first:.4g} (probability {torch.tensor(first).sigmoid():.3g})"
    else:
        rule = f"probability {first:.4g}"
    facts = [f"Images: {num_images:,}", f"Classes: {len(classes.known):,}", f"Threshold: {rule}"]
    if not options.threshold_top_k:
        facts.append(f"Top-{options.top_k}: no threshold")
    if options.variant != "step":
        facts.append(f"AP: {options.variant}")
    if options.zero_division != 0:
        facts.append(f"0/0 in an image: {options.zero_division:g}")
    lines = textwrap.wrap(". ".join(facts) + ".", 100)
    if empty := np.count_nonzero(classes.positives == 0):
        effect = "left out of mAP and AUROC"
        if classes.known[classes.positives == 0].all():
            effect += "; 0 in CP, CR and macro_F1"
        lines.append(f"Classes without positives: {empty:,} ({effect}).")
    if full := np.count_nonzero((classes.positives > 0) & (classes.positives == classes.known)):
        lines.append(f"Classes without negatives: {full:,} (left out of AUROC).")
    return "\n".join(lines)
