"""Parts of a data set that each hold their share of every class."""

import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from heapq import heapify, heapreplace
from math import isclose
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from mlcls.labels.cells import is_missing
from mlcls.labels.encoding import checked_targets, slices

# What a wrong size and an absent class cost, where the χ² of the classes' counts costs 1.
_MISFIT, _ABSENT = 1e10, 1e5
# Tries after the last mended fault: to even out the classes, or to mend a fault that is left.
_POLISH, _PATIENCE = 60, 600
_CANDIDATES = 16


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
    group_of = _group_numbers(groups, len(targets), rng)
    sizes = np.bincount(group_of)
    if len(sizes) < len(shares):
        kind = "images" if groups is None else "groups"
        raise ValueError(f"expected at least {len(shares)} {kind}, one per part, got {len(sizes)}")

    counts, holders = _count(targets, group_of, ignore_index)
    exact = shares * len(targets)
    asked = np.floor(exact).clip(min=1)
    while surplus := asked.sum() - len(targets):
        asked[asked.argmax() if surplus > 0 else (exact - asked).argmax()] -= np.sign(surplus)
    slack = np.floor(0.01 * exact - abs(asked - exact)).clip(min=0) * (sizes.max() > 1)
    wanted = np.column_stack([np.outer(shares, counts[:, :-1].sum(0)), asked])
    part_of, held = _stratify(counts, holders, shares, rng)
    part_of = _exchange(part_of, held, counts, holders, wanted, slack, rng)[group_of]
    if (abs((got := np.bincount(part_of, minlength=len(shares))) - asked) > slack.clip(1)).any():
        warnings.warn(
            f"the parts have {got.tolist()} images in place of {asked.astype(int).tolist()}, since "
            f"groups of up to {sizes.max()} images are never divided",
            stacklevel=2,
        )
    return [torch.from_numpy(np.flatnonzero(part_of == part)) for part in range(len(shares))]


def _count(
    targets: Tensor, group_of: np.ndarray, ignore_index: int | None
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Each group's positives by class, and the groups that hold each class, the largest first.

    The groups' sizes come last, as a class that every image has.
    """
    sizes, start = np.bincount(group_of), 0
    cells = [targets.shape[1] * len(sizes) + group_of]
    for images, classes, values, known in slices(targets, ignore_index):
        cells.append((classes * len(sizes) + group_of[start + images])[values >= 0.5])
        start += len(known)
    distinct, amounts = np.unique(np.concatenate(cells), return_counts=True)
    classes, members = np.divmod(distinct, len(sizes))
    counts = np.zeros((len(sizes), targets.shape[1] + 1), np.min_scalar_type(-sizes.max() - 1))
    counts[members, classes] = amounts
    # Dealing groups in order of their number of classes keeps the parts' sizes in step too.
    order = np.lexsort([-np.bincount(members)[members], -amounts, classes])
    return counts, np.split(members[order], np.bincount(classes).cumsum()[:-1])


def _stratify(
    counts: np.ndarray, holders: list[np.ndarray], shares: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The part of each group by iterative stratification, and the counts that each part holds."""
    part_of, totals = np.full(len(counts), -1), counts.sum(0)
    held = np.zeros((len(shares), len(totals)))
    while (left := totals - held.sum(0)).any():
        rarest = np.where(left > 0, left, np.inf).argmin()
        free = holders[rarest][part_of[holders[rarest]] < 0]
        part_of[free] = _deal(counts[free, rarest], held[:, rarest], shares, rng)
        held += [counts[free[part_of[free] == part]].sum(0) for part in range(len(shares))]
    return part_of, held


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


def _exchange(
    part_of: np.ndarray,
    held: np.ndarray,
    counts: np.ndarray,
    holders: list[np.ndarray],
    wanted: np.ndarray,
    slack: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Exchange groups between two parts at a time, and return the best split that this meets."""
    can_be_everywhere = np.array(list(map(len, holders))) >= len(held)

    def costs(part: int | slice, held: np.ndarray, columns: np.ndarray | slice) -> np.ndarray:
        gaps = held - wanted[part, columns]
        costs = gaps**2 / wanted[part, columns].clip(min=1)
        costs += _ABSENT * ((held == 0) & can_be_everywhere[columns])
        misfit = (abs(gaps[..., -1]) - slack[part]).clip(min=0)
        costs[..., -1] = _MISFIT * (misfit + wanted[:, -1].sum() * (held[..., -1] == 0))
        return costs

    def some(part: int, among: np.ndarray) -> np.ndarray:
        """The part's first, which is its largest, and others at random."""
        members = among[part_of[among] == part]
        chosen = rng.choice(len(members), min(len(members), _CANDIDATES), replace=False)
        return members[np.union1d(chosen, np.arange(len(members[:1])))]

    best, least, tries, every = part_of.copy(), np.inf, 0, slice(None)
    while len(held) > 1 and (tries := tries + 1) <= (_POLISH if least < _ABSENT else _PATIENCE):
        if (cost := costs(every, held, every)).sum() < least:
            tries = 0 if cost.sum() < least - _ABSENT / 2 else tries  # A fault was mended.
            best, least = part_of.copy(), cost.sum()
        # Work on a class that is badly shared. A fault may be past mending, so others get turns.
        chances = (np.ptp(held - wanted, axis=0) - 1).clip(min=0) ** 2 / (wanted.sum(0) + 1)
        chances[-1] = 0
        if least >= _ABSENT and tries % 5:
            chances = cost.max(0) >= _ABSENT
        taker, giver, column = *rng.permutation(len(held))[:2], -1
        if chances.any() and rng.random() < 0.8:
            column = rng.choice(len(chances), p=chances / chances.sum())
            surplus = held[:, column] - wanted[:, column] + rng.random(len(held)) / 2
            taker, *_, giver = np.lexsort([surplus, held[:, column].clip(max=2)])

        given, returned = some(giver, holders[column]), some(taker, holders[-1])
        # A last row of zeros stands for no group.
        gain, loss = (np.pad(counts[each], [(0, 1), (0, 0)]) for each in (given, returned))
        columns = np.append(np.flatnonzero((gain.sum(0) + loss.sum(0))[:-1]), -1)
        change = gain[:, None, columns] - loss[:, columns]
        after = costs(taker, held[taker, columns] + change, columns)
        after += costs(giver, held[giver, columns] - change, columns)
        if least >= _ABSENT and tries > _POLISH and tries % 4 == 0:
            after = rng.random(after.shape)  # In a dead end, a step at random leads out.
        i, j = divmod(int(after.sum(-1).argmin()), len(loss))
        part_of[given[i : i + 1]], part_of[returned[j : j + 1]] = taker, giver
        held[taker, columns] += change[i, j]
        held[giver, columns] -= change[i, j]
    return best


def _group_numbers(
    groups: Iterable[Hashable] | None, num_images: int, rng: np.random.Generator
) -> np.ndarray:
    """Number each image's group from 0: the largest first, and else at random."""
    if groups is None:
        return rng.permutation(num_images)
    if isinstance(groups, str | Set | Mapping) or not isinstance(groups, Iterable):
        raise TypeError(f"expected groups to list the group of each image, got {groups!r:.80}")
    keys = [key.item() if isinstance(key, Tensor) else key for key in groups]  # These hash by id.
    if len(keys) != num_images:
        raise ValueError(f"expected {num_images} groups, one for each image, got {len(keys)}")
    for row, key in enumerate(keys):
        if is_missing(key) or key == "":
            raise ValueError(f"expected a group, got {key!r} in row {row}; give it one of its own")
    numbers: dict[Hashable, int] = {}
    found = [numbers.setdefault(key, len(numbers)) for key in keys]
    return np.argsort(np.lexsort([rng.random(len(numbers)), -np.bincount(found)]))[found]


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
