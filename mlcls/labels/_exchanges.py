"""A local search that mends what iterative stratification leaves: sizes, and absent classes."""

import numpy as np

from mlcls.labels._groups import Groups

SIZE_TOLERANCE = 0.01
_CANDIDATES = 16
# Tries after the last mended fault: to even out the classes, or to mend a fault that is left.
_POLISH, _PATIENCE = 60, 600


def improved(
    part_of: np.ndarray,
    groups: Groups,
    shares: np.ndarray,
    asked: np.ndarray,
    slack: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """The best part for each group that exchanges between two parts at a time can find."""
    if len(shares) == 1:
        return part_of
    search = _Search(part_of, groups, shares, asked, slack, rng)
    best, least, tries = part_of.copy(), search.cost(), 0
    while tries < (_PATIENCE if any(least[:2]) else _POLISH):
        tries += 1
        # Now and then a step at random leads out of a dead end.
        search.exchange(at_random=any(least[:2]) and tries % 10 == 0)
        if (cost := search.cost()) < least:
            tries *= cost[:2] == least[:2]
            best, least = search.part_of.copy(), cost
    return best


class _Search:
    def __init__(
        self,
        part_of: np.ndarray,
        groups: Groups,
        shares: np.ndarray,
        asked: np.ndarray,
        slack: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.part_of, self.groups, self.rng = part_of, groups, rng
        self.asked, self.slack = asked, slack.astype(np.int64)
        self.wanted = np.outer(shares, groups.totals)
        self.can_be_everywhere = groups.holders >= len(shares)
        self.sizes = np.bincount(part_of, groups.sizes, minlength=len(shares))
        self.held = np.zeros_like(self.wanted)
        groups.add_to(self.held, np.arange(len(part_of)), part_of)

    def cost(self) -> tuple[float, ...]:
        """The costs of all parts together, the weightiest first."""
        parts = range(len(self.sizes))
        costs = [self._costs(p, self.sizes[p], self.held[p], slice(None)) for p in parts]
        return tuple(np.sum(costs, axis=0).tolist())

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

    def exchange(self, *, at_random: bool) -> None:
        """Try some groups of one part against some of another, and make the best exchange."""
        taker, giver, offered = self._opening()
        given, returned = self._some(offered), self._some(np.flatnonzero(self.part_of == taker))
        (size_in, counts_in), (size_out, counts_out) = self._rows(given), self._rows(returned)
        classes = np.flatnonzero(counts_in.any(0) | counts_out.any(0))
        size = size_in[:, None] - size_out
        counts = counts_in[:, None, classes] - counts_out[:, classes]
        costs = sum(
            self._costs(part, self.sizes[part] + sign * size, held, classes)
            for part, sign in [(taker, 1), (giver, -1)]
            for held in [self.held[part, classes] + sign * counts]
        )
        ranking = np.lexsort(np.reshape(costs, (3, -1))[::-1])
        row, column = divmod(self.rng.choice(ranking) if at_random else ranking[0], size.shape[1])

        self.part_of[given[row : row + 1]] = taker
        self.part_of[returned[column : column + 1]] = giver
        for part, sign in [(taker, 1), (giver, -1)]:
            self.sizes[part] += sign * size[row, column]
            self.held[part, classes] += sign * counts[row, column]

    def _opening(self) -> tuple[int, int, np.ndarray]:
        """A part that lacks something, a part that could give it, and the groups on offer."""
        surplus = self.sizes - self.asked
        absent = np.argwhere((self.held == 0) & self.can_be_everywhere)
        if (np.abs(surplus) > self.slack).any() and self.rng.random() < 0.7:
            order = np.lexsort([self.rng.random(len(surplus)), surplus / (self.slack + 1)])
            taker, giver = order[0], order[-1]
        elif len(absent) and self.rng.random() < 0.7:
            taker, column = self.rng.choice(absent)
            holders, _ = self.groups.holding(column)
            giver = self.part_of[self.rng.choice(holders)]
            return taker, giver, holders[self.part_of[holders] == giver]
        elif (gaps := np.ptp(self.held - self.wanted, axis=0)).max() > 1:
            chances = (gaps - 1).clip(min=0) / self.groups.totals.clip(min=1)
            column = self.rng.choice(len(gaps), p=chances / chances.sum())
            taker, *_, giver = np.argsort(self.held[:, column] - self.wanted[:, column])
            holders, _ = self.groups.holding(column)
            return taker, giver, holders[self.part_of[holders] == giver]
        else:
            taker, giver = self.rng.permutation(len(surplus))[:2]
        return taker, giver, np.flatnonzero(self.part_of == giver)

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
