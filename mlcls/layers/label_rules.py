"""Stated facts about labels: one implies another, or exactly one of a group holds."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from difflib import get_close_matches
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, checked_class_names, nfc, repeated
from mlcls._precision import at_least_float32
from mlcls._targets import check_ignore_index, split_targets

Implies = Mapping[str, str | Iterable[str]]
OneOf = Iterable[Iterable[str]]

# Stands for an infinite logit where logits are added and subtracted.
SURE = 1e6
_MAX_PAIRS, _MAX_CHOICES = 1_000_000, 100_000


class Indexed(NamedTuple):
    """Rules by the classes' places, sorted, so that they compare equal however written."""

    implications: tuple[tuple[int, int], ...] = ()
    groups: tuple[tuple[int, ...], ...] = ()

    def implies(self, names: Sequence[str]) -> dict[str, list[str]]:
        implied = defaultdict(list)
        for k, parent in self.implications:
            implied[names[k]].append(names[parent])
        return dict(implied)

    def one_of(self, names: Sequence[str]) -> list[list[str]]:
        return [[names[k] for k in group] for group in self.groups]


class _Tables(NamedTuple):
    """Indices. Pairs are (2, n), and a choice picks one member from each of some linked groups."""

    chains: Tensor  # a class, and one that it implies
    into_groups: Tensor  # of those, a class of no group and a member
    members: Tensor  # a class, and its group
    picks: Tensor  # a choice, and the place in `members` of one that it picks
    rivals: Tensor  # for each choice, its set of groups


class LabelRules(nn.Module):
    """Make logits agree with what is known about the labels. It has no weights.

        a group's member:    z′_k = z_k − log Σ_{j≠k} exp z_j, the log-odds of the group's softmax
        an implied class:    z′_k = the maximum of z′ over k and all that imply it

    A class that implies a member lends it its logit before the softmax, and never exceeds it
    afterwards. Groups whose members imply each other share one softmax over their joint choices,
    of which there may be 100,000. So a group's probabilities always sum to 1, and no class is
    likelier than one that it implies. Apply it once, and train through it with any loss.

    Args:
        class_names: One name for each logit.
        implies: For a class, those that hold whenever it does. Chains are followed.
        one_of: Groups of classes, of each of which exactly one holds. A class may be in one group.

    Shapes:
        logits (B, K) → (B, K), in at least float32

    Examples:
        >>> import torch
        >>> names = ["dog", "animal", "indoors", "outdoors"]
        >>> rules = LabelRules(names, implies={"dog": ["animal"]}, one_of=[names[2:]])
        >>> rules(torch.tensor([[2.0, -1.0, -4.0, -3.0]]))
        tensor([[ 2.,  2., -1.,  1.]])
    """

    def __init__(
        self,
        class_names: Iterable[str],
        *,
        implies: Implies | None = None,
        one_of: OneOf | None = None,
    ) -> None:
        super().__init__()
        self.class_names = names = tuple(checked_class_names(class_names, to_look_up=True))
        self.indexed = implications, groups = _by_index(names, implies or {}, one_of or [])
        group_of = {k: group for group, members in enumerate(groups) for k in members}
        above = _all_implied(implications, names)
        linked = _joint_choices(groups, group_of, above, names)
        chains = [(k, parent) for k in above for parent in sorted(above[k])]
        place = {k: index for index, k in enumerate(group_of)}
        choices = [choice for rivals in linked for choice in rivals]
        self._tables = _fixed(
            _pairs(chains),
            _pairs((k, parent) for k, parent in chains if k not in place and parent in place),
            _pairs(group_of.items()),
            _pairs((index, place[k]) for index, choice in enumerate(choices) for k in choice),
            torch.tensor([index for index, rivals in enumerate(linked) for _ in rivals]).long(),
        )
        self._num_groups, self._groups_are_linked = len(groups), len(linked) < len(groups)

    @property
    def implies(self) -> dict[str, list[str]]:
        """The stated implications, by name."""
        return self.indexed.implies(self.class_names)

    @property
    def one_of(self) -> list[list[str]]:
        """The stated groups, by name."""
        return self.indexed.one_of(self.class_names)

    def forward(self, logits: Tensor) -> Tensor:
        check_shape("logits", logits, "B", len(self.class_names))
        logits = at_least_float32(logits)
        if self._num_groups:
            members, group = self._tables.members
            scores = _passed(logits, self._tables.into_groups, "amax").index_select(1, members)
            scores = scores.clamp(-SURE, SURE)
            if self._groups_are_linked:  # A member counts for all the choices that pick it.
                choice, picked = self._tables.picks
                totals = self._totals(scores).index_select(1, choice)
                scores = _logsumexp(totals, picked, len(members))
            log_odds = _log_odds(scores, group, self._num_groups)
            logits = logits.scatter(1, members.expand_as(log_odds), log_odds)
            logits = _passed(logits, self._tables.into_groups.flip(0), "amin")
        return _passed(logits, self._tables.chains, "amax")

    def decide(self, scores: Tensor, chosen: Tensor | None = None) -> Tensor:
        """Labels that obey the rules, as `(B, K)` booleans.

        Each group gets its best member. Whatever implies another member is dropped, and whatever
        the remaining labels imply is added.

        Args:
            scores: (B, K), this module's logits, less their thresholds if there are any.
            chosen: (B, K), the labels to start from. The default is `scores > 0`.
        """
        check_shape("scores", scores, "B", len(self.class_names))
        labels = (scores > 0 if chosen is None else chosen).float()
        if self._num_groups:
            (members, _), (choice, picked) = self._tables.members, self._tables.picks
            own = at_least_float32(scores).index_select(1, members).clamp(-SURE, SURE)
            best = _is_best(self._totals(own), self._tables.rivals, self._num_groups).float()
            won = _sum(best.index_select(1, choice), picked, len(members))
            labels = labels.scatter(1, members.expand_as(won), won)
            labels = _passed(labels, self._tables.into_groups.flip(0), "amin")
        return _passed(labels, self._tables.chains, "amax") > 0

    def complete(self, targets: Tensor, *, ignore_index: int = -1) -> Tensor:
        """Targets from a table that leaves out what the rules say, as `(B, K)` floats.

        Whatever a label implies is present. A group of which an image has no label is unknown.

        Args:
            targets: (B, K) in [0, 1].
            ignore_index: The value that marks an unknown label, here and in the result.
        """
        check_shape("targets", targets, "B", len(self.class_names))
        check_ignore_index(ignore_index)
        targets = at_least_float32(targets)
        stated, _ = split_targets(targets, ignore_index)
        implied = _passed(stated, self._tables.chains, "amax")
        targets = torch.where(implied > stated, implied, targets)
        members, group = self._tables.members
        shares = _sum(implied.index_select(1, members), group, self._num_groups)
        own = targets.index_select(1, members).masked_fill(shares[:, group] == 0, ignore_index)
        return targets.scatter(1, members.expand_as(own), own)

    def extra_repr(self) -> str:
        return f"implies={self.implies}, one_of={self.one_of}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "LabelRules":
        # They are no buffers, since `AveragedModel` would average those and round an index down.
        self._tables = _fixed(*map(fn, self._tables))
        return self

    def _totals(self, scores: Tensor) -> Tensor:
        """The score of each choice, from those of the members."""
        choice, picked = self._tables.picks
        return _sum(scores.index_select(1, picked), choice, len(self._tables.rivals))


def _fixed(*tables: Tensor) -> _Tables:
    for table in tables:  # or compiling would take a size that equals the batch's for the batch's
        torch._dynamo.mark_static(table)
    return _Tables(*tables)


def _pairs(pairs: Iterable[tuple[int, int]]) -> Tensor:
    return torch.tensor(list(pairs), dtype=torch.int64).view(-1, 2).T.contiguous()


def _passed(values: Tensor, pairs: Tensor, keep: str) -> Tensor:
    """The second of each pair takes the first's value, where that is higher (or lower)."""
    if not pairs.numel():
        return values
    sent = values.index_select(1, pairs[0])
    return values.scatter_reduce(1, pairs[1].expand_as(sent), sent, keep)


def _log_odds(scores: Tensor, group: Tensor, count: int) -> Tensor:
    # Subtracting a member from its group's sum cancels only for the best, so its rest is summed.
    best = _is_best(scores.detach(), group, count)
    total, rest = (
        _logsumexp(terms, group, count).index_select(1, group)
        for terms in (scores, scores.masked_fill(best, -torch.inf))
    )
    share = (scores - total).exp().masked_fill(best, 0)
    return scores - torch.where(best, rest, total + (-share).log1p())


# These reduce the columns of (B, n) values that have the same one of `count` bins.
def _sum(values: Tensor, bins: Tensor, count: int) -> Tensor:
    return values.new_zeros(values.shape[0], count).scatter_add(1, bins.expand_as(values), values)


def _peak(values: Tensor, bins: Tensor, count: int) -> Tensor:
    lowest = values.new_full((values.shape[0], count), -torch.inf)
    return lowest.scatter_reduce(1, bins.expand_as(values), values, "amax")


def _logsumexp(values: Tensor, bins: Tensor, count: int) -> Tensor:
    peak = _peak(values.detach(), bins, count)
    return peak + _sum((values - peak.index_select(1, bins)).exp(), bins, count).log()


def _is_best(values: Tensor, bins: Tensor, count: int) -> Tensor:
    """Marks one column in each bin: of its highest, the first."""
    highest = values == _peak(values, bins, count).index_select(1, bins)
    rank = torch.arange(len(bins), 0, -1, device=values.device, dtype=values.dtype)
    return rank == _peak(highest * rank, bins, count).index_select(1, bins)


def _by_index(names: Sequence[str], implies: Implies, one_of: OneOf) -> Indexed:
    index = {name: k for k, name in enumerate(names)}

    def find(name: object) -> int:
        if isinstance(name, str) and nfc(name) in index:
            return index[nfc(name)]
        nearest = get_close_matches(str(name), names, n=1)
        raise ValueError(
            f"expected rules between the class_names, got {name!r}, which is none of them"
            + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )

    if not isinstance(implies, Mapping):
        raise TypeError(f"expected implies such as {{'dog': ['animal']}}, got {implies!r}")
    one_of = list(one_of)
    if any(isinstance(group, str) for group in one_of):
        raise TypeError(f"expected one_of to be a list of groups, such as [{one_of!r}]")
    pairs = {
        (find(name), find(parent))
        for name, parents in implies.items()
        for parent in ([parents] if isinstance(parents, str) else parents)
    }
    groups = sorted(tuple(sorted(map(find, group))) for group in one_of)
    if small := [[names[k] for k in group] for group in groups if len(group) < 2]:
        raise ValueError(f"expected two classes or more in each group of one_of, got {small[0]}")
    if twice := repeated(names[k] for group in groups for k in group):
        raise ValueError(f"expected a class at most once in one_of, got {twice} more often")
    return Indexed(tuple(sorted(pairs)), tuple(groups))


def _all_implied(pairs: Iterable[tuple[int, int]], names: Sequence[str]) -> dict[int, set[int]]:
    """For each class, all that it implies, directly or along a chain."""
    parents, above, count = defaultdict(list), dict[int, set[int]](), 0
    for k, parent in pairs:
        parents[k].append(parent)
    try:
        order = list(TopologicalSorter(parents).static_order())
    except CycleError as error:
        circle = " implies ".join(repr(names[k]) for k in reversed(error.args[1]))
        raise ValueError(f"expected implies without a circle, but {circle}") from None
    for k in order:
        above[k] = set(parents[k]).union(*(above[parent] for parent in parents[k]))
        if (count := count + len(above[k])) > _MAX_PAIRS:
            raise ValueError(f"expected at most {_MAX_PAIRS:,} implications, counting chains")
    return above


def _joint_choices(
    groups: Sequence[Sequence[int]],
    group_of: dict[int, int],
    above: dict[int, set[int]],
    names: Sequence[str],
) -> list[list[list[int]]]:
    """For each set of groups that implications link, all ways to pick one member from each."""
    needs = {k: (above.get(k, set()) | {k}) & group_of.keys() for k in group_of | above}
    links = {group: {group} for group in range(len(groups))}
    for k, group in group_of.items():
        for other in {group_of[member] for member in needs[k]} - links[group]:
            links |= dict.fromkeys(both := links[group] | links[other], both)

    linked, picked_in = [], defaultdict(set)
    for own in (own for group, own in links.items() if group == min(own)):
        choices: list[dict[int, int]] = [{}]
        for group in sorted(own, key=lambda group: -len(groups[group])):
            settled = [choice for choice in choices if group in choice]
            if (len(choices) - len(settled)) * len(groups[group]) > _MAX_CHOICES:
                raise ValueError(
                    f"expected at most {_MAX_CHOICES:,} joint choices among groups that imply each "
                    f"other, but that of {names[groups[group][0]]!r} makes more; state fewer rules"
                )
            choices = settled + [
                wider
                for choice in choices
                if group not in choice
                for k in groups[group]
                for wider in [{group_of[member]: member for member in needs[k]} | choice]
                if all(wider[group_of[member]] == member for member in needs[k])
            ]
        linked.append([list(choice.values()) for choice in choices])
        for index, choice in enumerate(choices):
            for member in choice.values():
                picked_in[member].add(index)

    for k, members in needs.items():
        by_set = defaultdict(list)
        for member in members:
            by_set[min(links[group_of[member]])].append(picked_in[member])
        if not all(set.intersection(*sorted(sets, key=len)) for sets in by_set.values()):
            needed = [names[member] for member in sorted(members - {k})]
            raise ValueError(
                f"expected rules that agree, but {names[k]!r} could never hold: "
                + (f"it implies {needed}, which " if needed else "what other groups imply and ")
                + "one_of rules out"
            )
    return linked
