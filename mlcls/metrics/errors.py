"""Where a model and the labels disagree most, so that one of the two is wrong."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_choice, check_sizes
from mlcls.metrics._rows import NEGATIVE, POSITIVE, UNKNOWN, Array, checked_pair, pooled, to_blocks
from mlcls.metrics.cuts import among_top

_SIDES = {"positives": POSITIVE, "negatives": NEGATIVE}


class Errors(NamedTuple):
    """(image, class) pairs, the worst first. Each field has one value per pair, on the CPU.

    Attributes:
        images: The row of the scores.
        classes: The column of the scores.
        targets: The label as it was given, 0 or 1.
        probabilities: The model's probability that the class is present.
    """

    images: Tensor
    classes: Tensor
    targets: Tensor
    probabilities: Tensor


def worst_errors(
    scores: Array,
    target: Array,
    *,
    top_k: int = 20,
    among: Literal["positives", "negatives"] | None = None,
    ignore_index: int | None = None,
    from_logits: bool | None = None,
) -> Errors:
    """The (image, class) pairs whose labels the model finds least likely.

    To find wrong labels, score images that the model was not trained on, and `calibrate` logits
    that a loss has shifted. No threshold is involved: once the model's mistakes run out, its least
    certain right answers follow. Of tied pairs, the earlier image and then class go first.

    Args:
        top_k: How many pairs to return, if there are as many.
        among: `"negatives"` looks only for labels that are missing, and `"positives"` only for
            those that should not be there.
        from_logits: `False` declares that the scores are probabilities.

    Examples:
        >>> import torch
        >>> logits, target = torch.tensor([[4.0, -2.0], [3.0, 1.0]]), torch.tensor([[1, 1], [0, 1]])
        >>> errors = worst_errors(logits, target, top_k=2)
        >>> errors.images, errors.classes, errors.targets
        (tensor([1, 0]), tensor([0, 1]), tensor([0, 1]))
    """
    check_sizes(top_k=top_k)
    if among is not None:
        check_choice("among", among, _SIDES)
    scores, target = checked_pair(scores, target)
    values, labels = pooled(to_blocks(scores, target, ignore_index, from_logits=from_logits))
    pairs = np.flatnonzero(labels != UNKNOWN if among is None else labels == _SIDES[among])

    # The logit, or the probability, of the opposite of the label.
    doubt = values[pairs].astype(float)
    positive = labels[pairs] == POSITIVE
    doubt[positive] = 1 - doubt[positive] if from_logits is False else -doubt[positive]
    worst = among_top(torch.from_numpy(doubt)[None], top_k)[0].numpy()
    pairs = pairs[worst][np.argsort(-doubt[worst], kind="stable")]

    images, classes = map(torch.from_numpy, np.divmod(pairs, scores.shape[1]))
    kept = torch.from_numpy(values[pairs]).double()
    targets = torch.from_numpy(labels[pairs]).long()
    return Errors(images, classes, targets, kept if from_logits is False else kept.sigmoid())
