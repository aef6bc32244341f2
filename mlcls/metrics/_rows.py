"""Scores and labels as the metrics hold them: checked, five bytes a score, in blocks of rows.

Working block by block, and a few classes at a time, keeps every temporary array small.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import check_shape
from mlcls._precision import at_least_float32, to_device
from mlcls._targets import NAN_RULE, TARGET_RULE, check_ignore_index

Array = Tensor | np.ndarray


def to_tensor(name: str, values: object) -> Tensor:
    """An array as a tensor. Anything else passes as it is, for `check_shape` to judge."""
    if isinstance(values, Tensor) or not hasattr(values, "__array__"):
        return cast(Tensor, values)
    if isinstance(values, np.ma.MaskedArray) and np.ma.is_masked(values):
        raise ValueError(
            f"expected {name} without masked values, got some; mark unknown labels with "
            "target.astype(float).filled(-1) and pass ignore_index=-1"
        )
    array = np.asarray(values)
    if array.dtype.kind not in "biuf":
        raise TypeError(
            f"expected {name} to hold numbers, got an array of dtype {array.dtype}; leave out any "
            "column of text, and convert with .astype(float)"
        )
    # A copy, since torch cannot share an array that is reversed, read-only or big-endian.
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))


def to_host(tensor: Tensor) -> np.ndarray:
    """The values of any tensor in float32 or float64, for reading only."""
    return at_least_float32(tensor.detach().cpu()).numpy()


NEGATIVE, POSITIVE, UNKNOWN, INVALID, NAN, SWAPPED = range(6)
SCORES_PER_BLOCK = 2**18
SCORES_PER_TRANSPOSE = 2**22
FIRST_SCORES = 2**14  # as many as it takes to tell scores from targets


class Block(NamedTuple):
    """Some rows on the host: float32 or float64 scores, and one of the codes above for each."""

    scores: np.ndarray
    labels: np.ndarray


def checked_pair(
    scores: Array, target: Array, num_classes: int | str = "K"
) -> tuple[Tensor, Tensor]:
    """Scores and targets as tensors of the same shape (N, K)."""
    scores, target = to_tensor("scores", scores), to_tensor("target", target)
    check_shape("scores", scores, "N", num_classes, hint="pass one row of logits per image")
    check_shape("target", target, *scores.shape, hint="pass a 0 or 1 for each score")
    if scores.shape[1] == 0:
        raise ValueError(f"expected scores for at least one class, got {tuple(scores.shape)}")
    return scores, target


def check_any_image(count: int) -> None:
    if count == 0:
        raise ValueError("expected at least one image, got none; is the data loader empty?")


def check_scores(
    scores: np.ndarray, *, from_logits: bool | None = True, name: str = "scores"
) -> None:
    """Refuse NaN, which has no rank, and probabilities that are none."""
    if scores.size == 0:
        return
    lowest = scores.min()
    if np.isnan(lowest):
        raise ValueError(
            f"expected {name} without NaN, got some; if they are the rows of images that "
            "on_error skipped, leave out those rows and their targets. Otherwise the model has "
            "diverged, or overflowed in half precision"
        )
    if from_logits is False and (lowest < 0 or scores.max() > 1):
        raise ValueError(
            f"expected probabilities in [0, 1], got {name} from {lowest:g} to {scores.max():g}; "
            "for logits, leave out from_logits=False"
        )


def check_unit(
    parts: Sequence[np.ndarray | Tensor],
    name: str = "scores",
    fix: str = "pass the logits from before the sigmoid, or state the unit with from_logits=False "
    "(probabilities) or True",
) -> None:
    """The one rule on units: values that all lie in [0, 1] are not taken for logits unasked."""
    filled = [part for part in parts if 0 not in part.shape]
    if filled and all(part.min() >= 0 and part.max() <= 1 for part in filled):
        raise ValueError(
            f"expected logits, got {name} that all lie in [0, 1], as probabilities and targets do; "
            f"{fix}"
        )


def check_block(block: Block, *, from_logits: bool | None = True) -> None:
    """Refuse bad scores, and the targets that `encode` marked."""
    if (worst := block.labels.max(initial=NEGATIVE)) == SWAPPED:
        raise ValueError(
            "expected scores and then targets, got scores that look like labels and targets that "
            "look like scores; swap the arguments: targets come second, unlike in scikit-learn. To "
            "judge hard decisions against soft targets, pass targets >= 0.5"
        )
    check_scores(block.scores, from_logits=from_logits)
    if worst >= INVALID:
        column = np.argwhere(block.labels == worst)[0, 1]
        rule = NAN_RULE if worst == NAN else TARGET_RULE
        raise ValueError(f"class {column} has an invalid target: {rule}")


def class_indices(name: str, values: np.ndarray, num_classes: int) -> np.ndarray:
    """Require whole numbers that each name a class."""
    valid = np.isin(values, np.arange(num_classes))
    if not valid.all():
        raise ValueError(
            f"expected {name} to hold class indices from 0 to {num_classes - 1}, got "
            f"{values[~valid][0]:g}; count classes from 0, and leave out the unknown ones"
        )
    return values.astype(np.int64)


def rows_per_block(num_classes: int) -> int:
    return max(1, SCORES_PER_BLOCK // num_classes)


def encode(
    scores: Tensor, target: Tensor, ignore_index: int | None, *, check_order: bool
) -> Tensor:
    """One byte per target. Bad values are marked, not raised, so that a GPU need not wait."""
    target = at_least_float32(target.detach())
    # Comparing in place keeps these masks in floats, which a CPU does several times faster.
    labels = target.clone().ge_(0.5)
    outside = target.clamp(0, 1).ne_(target)
    labels = labels.maximum(outside.mul_(INVALID))
    labels.add_(target.clone().ne_(target), alpha=NAN - INVALID)  # only NaN differs from itself
    if ignore_index is not None:  # it lies outside [0, 1], so it has just been marked invalid
        labels.add_(target.clone().eq_(ignore_index), alpha=UNKNOWN - INVALID)
    labels = to_device(labels.to(torch.int8), scores.device)
    if check_order and labels.numel():
        rows = max(1, FIRST_SCORES // scores.shape[1])
        swapped = _look_swapped(
            scores[:rows], to_device(target[:rows], scores.device), ignore_index
        )
        labels[0].masked_fill_(swapped, SWAPPED)
    return labels


def _look_swapped(scores: Tensor, target: Tensor, ignore_index: int | None) -> Tensor:
    """Probabilities pass as soft targets, so scikit-learn's order would give a plausible number."""
    scores = at_least_float32(scores.detach()).nan_to_num(0)
    scores = scores.masked_fill((scores == -1) | (scores == (ignore_index or 0)), 0)  # unknown ones
    low, high = scores.where(scores != 0, 1).amin(), scores.amax()
    two_values = ((scores == 0) | (scores == low) | (scores == high)).all()
    hard, smoothed = (low == 1) & (high == 1), (low > 0) & (low < high) & (high < 1)
    # Smoothed labels take two values. Scores take more.
    varied = (target > target.where(target > 0, 1).amin()) & (target < target.amax())
    return two_values & (hard | smoothed) & varied.any()


def to_blocks(
    scores: Array, target: Array, ignore_index: int | None, *, from_logits: bool | None = True
) -> list[Block]:
    """Check a user's scores and targets, and cut them into at least one block."""
    scores, target = checked_pair(scores, target)
    check_ignore_index(ignore_index)
    rows = rows_per_block(scores.shape[1])
    blocks: list[Block] = []
    for some_scores, some_targets in zip(scores.split(rows), target.split(rows), strict=True):
        labels = encode(some_scores, some_targets, ignore_index, check_order=not blocks)
        blocks.append(Block(to_host(some_scores), labels.cpu().numpy()))
        check_block(blocks[-1], from_logits=from_logits)
    if from_logits is None:
        check_unit([block.scores for block in blocks])
    return blocks


def pooled(blocks: Sequence[Block]) -> Block:
    """All classes as one column."""
    return Block(*(np.concatenate(arrays, axis=None) for arrays in zip(*blocks, strict=True)))


def by_class(blocks: Sequence[Block]) -> Iterator[Block]:
    """Each class's column of scores and of labels, contiguous in memory."""
    num_rows = sum(len(block.scores) for block in blocks)
    width = max(1, SCORES_PER_TRANSPOSE // max(1, num_rows))
    for first in range(0, blocks[0].scores.shape[1], width):
        classes = slice(first, first + width)
        scores = _transposed([block.scores[:, classes] for block in blocks])
        labels = _transposed([block.labels[:, classes] for block in blocks])
        yield from map(Block, scores, labels)


def _transposed(parts: list[np.ndarray]) -> np.ndarray:
    dtype = np.result_type(*{part.dtype for part in parts})
    columns = np.empty((parts[0].shape[1], sum(map(len, parts))), dtype)
    return np.concatenate([part.T for part in parts], axis=1, out=columns)
