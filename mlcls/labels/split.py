"""Parts of a data set that each hold their share of every class."""

import warnings
from collections.abc import Hashable, Iterable, Sequence
from heapq import heapify, heapreplace
from math import isclose
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from mlcls.labels._exchanges import Exchanges
from mlcls.labels._groups import Groups, group_numbers
from mlcls.labels._slices import checked_targets, positives_of


def stratified_split(
    targets: Tensor | np.ndarray,
    fractions: Sequence[float],
    *,
    groups: Iterable[Hashable] | None = None,
    seed: int = 0,
    ignore_index: int | None = -1,
) -> list[Tensor]:
    """Split images so that each part gets its share of every class (Sechidis et al., ECML 2011).

    Iterative stratification deals out the images of the rarest class first. A search then exchanges
    images between the parts, for these aims in this order:

    1. Each part has the size asked for: to the image, or within 1% with `groups`.
    2. A class with at least as many images, or groups, as there are parts appears in each.
    3. Each part has its share of each class.

    Args:
        targets: Shape (N, K), in [0, 1]. A soft target of at least 0.5 counts as a positive.
        fractions: The share of each part. They sum to 1.
        groups: For each image a name or number, such as its patient. A group is never divided.
        seed: The same seed gives the same split. No global random state is used.
        ignore_index: The value that marks unknown labels. Only positives steer the split.

    Returns:
        For each part, its row numbers in ascending order: an int64 tensor on the CPU.

    Warns:
        UserWarning: If the groups are too large for the sizes asked for.

    Examples:
        >>> import torch
        >>> from mlcls.labels import stratified_split
        >>> targets = torch.tensor([[1, 0]] * 8 + [[1, 1]] * 4)
        >>> train, val = stratified_split(targets, [0.75, 0.25])
        >>> targets[train].sum(0), targets[val].sum(0)
        (tensor([9, 3]), tensor([3, 1]))
    """
    targets = checked_targets(targets, ignore_index)
    shares = _checked_shares(fractions)
    rng = np.random.default_rng(seed)
    group_of = group_numbers(groups, len(targets), rng)
    units = Groups(group_of, positives_of(targets, ignore_index), targets.shape[1])
    if len(units.sizes) < len(shares):
        kind = "images" if groups is None else "groups"
        raise ValueError(
            f"expected at least {len(shares)} {kind}, one for each part, got {len(units.sizes)}"
        )

    search = Exchanges(_stratify(units, shares, rng), units, shares, rng)
    part_of, asked = search.best()[group_of], search.asked
    sizes = np.bincount(part_of, minlength=len(shares))
    if (np.abs(sizes - asked) > np.maximum(search.slack, 1)).any():
        warnings.warn(
            f"the parts have {sizes.tolist()} images in place of {asked.tolist()}, since groups of "
            f"up to {units.sizes.max()} images are never divided",
            stacklevel=2,
        )
    return [torch.from_numpy(np.flatnonzero(part_of == part)) for part in range(len(shares))]


def _stratify(groups: Groups, shares: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The part of each group, by iterative stratification."""
    part_of = np.full(len(groups.sizes), -1)
    held = np.zeros((len(shares), len(groups.totals)))
    while (left := groups.totals - held.sum(0)).any():
        rarest = np.where(left > 0, left, np.inf).argmin()
        members, counts = groups.holding(rarest)
        is_free = part_of[members] < 0
        members, counts = members[is_free], counts[is_free]
        part_of[members] = _deal(counts, held[:, rarest], shares, rng)
        groups.add_to(held, members, part_of[members])

    unlabelled = np.flatnonzero(part_of < 0)
    sizes = np.bincount(part_of + 1, groups.sizes, minlength=len(shares) + 1)[1:]
    part_of[unlabelled] = _deal(groups.sizes[unlabelled], sizes, shares, rng)
    return part_of


def _deal(
    amounts: np.ndarray, held: np.ndarray, shares: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Give one amount to each part that has none, and the rest in step with what the parts lack."""
    empty = rng.permutation(np.flatnonzero(held == 0))
    first = empty[np.argsort(-shares[empty], kind="stable")][: len(amounts)]
    held = held + np.bincount(first, amounts[: len(first)], minlength=len(shares))
    rest = amounts[len(first) :]
    lacking = (shares * (held.sum() + rest.sum()) - held).tolist()

    # The next amount goes to the part that is least far along, with ties broken at random.
    queue = [(0.5 / lack, rng.random(), part) for part, lack in enumerate(lacking) if lack > 0]
    heapify(queue)
    parts = first.tolist()
    for amount in rest.tolist():
        progress, tie, part = queue[0]
        heapreplace(queue, (progress + amount / lacking[part], tie, part))
        parts.append(part)
    return np.array(parts, dtype=np.int64)


def _checked_shares(fractions: Sequence[float]) -> np.ndarray:
    given = fractions.tolist() if isinstance(fractions, Tensor) else fractions
    shares = list(given) if isinstance(given, Sequence | np.ndarray) else []
    are_positive = all(isinstance(share, Real) and float(share) > 0 for share in shares)
    if not (are_positive and isclose(sum(shares), 1, abs_tol=1e-6)):
        raise ValueError(
            "expected fractions above 0 that sum to 1, one for each part, such as "
            f"[0.8, 0.1, 0.1]; got {fractions!r}"
        )
    return np.array(shares, dtype=np.float64) / float(sum(shares))
