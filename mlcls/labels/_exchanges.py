"""A local search that mends what iterative stratification leaves: sizes, and absent classes."""

from typing import NamedTuple

import numpy as np

from mlcls.labels._groups import Groups

_SIZE_TOLERANCE = 0.01
_CANDIDATES = 16
# Tries after the last mended fault: to even out the classes, or to mend a fault that is left.
_POLISH, _PATIENCE = 60, 600


class Cost(NamedTuple):
    """How far a split is from its aims. Tuples compare in this order, the weightiest first."""

    misfit: float
    absent: float
    uneven: float


class Exchanges:
    """Moves groups between two parts at a time. `held` counts each part's positives by class."""

    def __init__(
        self, part_of: np.ndarray, groups: Groups, shares: np.ndarray, rng: np.random.Generator
    ) -> None:
        self.part_of, self.groups, self.rng = part_of, groups, rng
        exact = shares * groups.sizes.sum()
        self.asked = _rounded(exact)
        slack = (_SIZE_TOLERANCE * exact - np.abs(self.asked - exact)).clip(min=0)
        self.slack = np.floor(slack) * (groups.sizes.max() > 1)
        self.wanted = np.outer(shares, groups.totals)
        self.can_be_everywhere = groups.holders >= len(shares)
        self.sizes = np.bincount(part_of, groups.sizes, minlength=len(shares))
        self.held = np.zeros_like(self.wanted)
        groups.add_to(self.held, np.arange(len(part_of)), part_of)

    def best(self) -> np.ndarray:
        """The part of each group in the best split that the search meets."""
        best, least, tries = self.part_of.copy(), self._cost(), 0
        while len(self.sizes) > 1:
            has_fault = bool(least.misfit or least.absent)
            if (tries := tries + 1) > (_PATIENCE if has_fault else _POLISH):
                break
            # In a dead end, a step at random now and then leads out.
            self._exchange(at_random=has_fault and tries > _POLISH and tries % 4 == 0)
            if (cost := self._cost()) < least:
                if (cost.misfit, cost.absent) < (least.misfit, least.absent):
                    tries = 0
                best, least = self.part_of.copy(), cost
        return best

    def _cost(self) -> Cost:
        parts = range(len(self.sizes))
        costs = [self._costs(p, self.sizes[p], self.held[p], slice(None)) for p in parts]
        return Cost(*np.sum(costs, axis=0))

    def _costs(
        self, part: int, size: np.ndarray, held: np.ndarray, classes: np.ndarray | slice
    ) -> np.ndarray:
        """A part's images too many or too few, its absent classes, and the χ² of its counts."""
        misfit = (np.abs(size - self.asked[part]) - self.slack[part]).clip(min=0)
        misfit = misfit + (size == 0) * self.asked.sum()
        absent = ((held == 0) & self.can_be_everywhere[classes]).sum(-1)
        wanted = self.wanted[part, classes]
        uneven = (held - wanted) ** 2 @ (1 / wanted.clip(min=1))
        return np.stack([misfit, absent, uneven])

    def _exchange(self, *, at_random: bool) -> None:
        """Try some groups of one part against some of another, and make the best exchange."""
        taker, giver, offered = self._opening()
        given, returned = self._some(offered), self._some(np.flatnonzero(self.part_of == taker))
        (size_in, counts_in), (size_out, counts_out) = self._rows(given), self._rows(returned)
        classes = np.flatnonzero(counts_in.any(0) | counts_out.any(0))
        size = size_in[:, None] - size_out
        counts = counts_in[:, None, classes] - counts_out[:, classes]
        costs = self._costs(
            taker, self.sizes[taker] + size, self.held[taker, classes] + counts, classes
        )
        costs += self._costs(
            giver, self.sizes[giver] - size, self.held[giver, classes] - counts, classes
        )
        ranking = np.lexsort(costs.reshape(3, -1)[::-1])
        row, column = divmod(self.rng.choice(ranking) if at_random else ranking[0], size.shape[1])

        # The last row and column stand for no group, so their slices are empty.
        self.part_of[given[row : row + 1]] = taker
        self.part_of[returned[column : column + 1]] = giver
        for part, sign in [(taker, 1), (giver, -1)]:
            self.sizes[part] += sign * size[row, column]
            self.held[part, classes] += sign * counts[row, column]

    def _opening(self) -> tuple[int, int, np.ndarray]:
        """A part that lacks something, a part that could give it, and the groups on offer."""
        surplus = self.sizes - self.asked
        absent = np.argwhere((self.held == 0) & self.can_be_everywhere)
        gaps = np.ptp(self.held - self.wanted, axis=0)
        # A fault may be past mending, so the others get their turns too.
        if (np.abs(surplus) > self.slack).any() and self.rng.random() < 0.7:
            order = np.lexsort([self.rng.random(len(surplus)), surplus / (self.slack + 1)])
            taker, giver = order[0], order[-1]
            return taker, giver, np.flatnonzero(self.part_of == giver)
        if len(absent) and self.rng.random() < 0.7:
            taker, column = self.rng.choice(absent)
            giver = self.part_of[self.rng.choice(self.groups.holding(column)[0])]
        elif gaps.max() > 1 and self.rng.random() < 0.7:
            chances = (gaps - 1).clip(min=0) / self.groups.totals.clip(min=1)
            column = self.rng.choice(len(gaps), p=chances / chances.sum())
            taker, *_, giver = np.argsort(self.held[:, column] - self.wanted[:, column])
        else:
            taker, giver = self.rng.permutation(len(surplus))[:2]
            return taker, giver, np.flatnonzero(self.part_of == giver)
        holders, _ = self.groups.holding(column)
        return taker, giver, holders[self.part_of[holders] == giver]

    def _some(self, members: np.ndarray) -> np.ndarray:
        """The first, which is the largest, and others at random."""
        if len(members) <= _CANDIDATES:
            return self.rng.permutation(members)
        return np.append(self.rng.choice(members[1:], _CANDIDATES - 1, replace=False), members[0])

    def _rows(self, members: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The groups' sizes and class counts, and last a row of zeros that stands for no group."""
        counts = np.zeros((len(members) + 1, self.held.shape[1]))
        self.groups.add_to(counts, members, np.arange(len(members)))
        return np.append(self.groups.sizes[members], 0), counts


def _rounded(exact: np.ndarray) -> np.ndarray:
    """Whole sizes with the same sum, and no part empty."""
    sizes = np.floor(exact).clip(min=1).astype(np.int64)
    while surplus := sizes.sum() - round(exact.sum()):
        above = sizes - exact
        part = np.where(sizes > 1, above, -np.inf).argmax() if surplus > 0 else above.argmin()
        sizes[part] -= np.sign(surplus)
    return sizes
