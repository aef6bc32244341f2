"""`LabelRules`, against its equations and against trying every set of labels."""

import math
from itertools import product

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.inference import Decisions
from mlcls.layers import LabelRules
from mlcls.metrics import Calibration

NAMES = list("abcdefg")


@st.composite
def stated(draw):
    """Rules without a circle or a shared member, which may still contradict each other."""
    order = draw(st.permutations(NAMES))
    pairs = st.tuples(st.integers(0, 6), st.integers(0, 6)).filter(lambda pair: pair[0] < pair[1])
    implies = {}
    for child, parent in draw(st.sets(pairs, max_size=5)):
        implies.setdefault(order[child], []).append(order[parent])
    sizes = draw(st.sampled_from([[], [2], [3], [2, 2], [3, 2], [2, 2, 2], [3, 2, 2]]))
    members = iter(draw(st.permutations(NAMES)))
    return {"implies": implies, "one_of": [[next(members) for _ in range(n)] for n in sizes]}


def obeys(labels, implies, one_of):
    return all(set(implies.get(name, ())) <= labels for name in labels) and all(
        len(labels & set(group)) == 1 for group in one_of
    )


def allowed(rules):
    subsets = (
        {n for n, on in zip(NAMES, ons, strict=True) if on} for ons in product((0, 1), repeat=7)
    )
    return [labels for labels in subsets if obeys(labels, **rules)]


def agree(rules):
    return set().union(*allowed(rules)) == set(NAMES)


def seeded_logits(seed):
    logits = 4 * torch.randn(12, 7, generator=torch.Generator().manual_seed(seed))
    logits[0], logits[1], logits[2, seed % 7], logits[3] = 0, logits[1].round(), math.inf, -math.inf
    return logits


def test_it_computes_its_equations():
    rules = LabelRules(NAMES, implies={"a": "b", "b": ["c"], "d": ["c"]}, one_of=[list("efg")])
    logits = 5 * torch.randn(20, 7, dtype=torch.float64)
    for (a, b, c, d, *group), actual in zip(logits.tolist(), rules(logits).tolist(), strict=True):
        others = [sum(math.exp(z) for j, z in enumerate(group) if j != k) for k in range(3)]
        odds = [z - math.log(rest) for z, rest in zip(group, others, strict=True)]
        assert actual == pytest.approx([a, max(a, b), max(a, b, c, d), d, *odds])


def test_a_sure_member_keeps_its_exact_odds_and_its_gradient():
    logits = torch.tensor([[200.0, -100.0, -100.0]], requires_grad=True)
    odds = LabelRules(["a", "b", "c"], one_of=[["a", "b", "c"]])(logits)
    assert_close(odds, torch.tensor([[300 - math.log(2), -300, -300]]))
    assert_close(torch.autograd.grad(odds[0, 0], logits)[0], torch.tensor([[1, -0.5, -0.5]]))


def test_linked_groups_share_a_softmax_over_their_joint_choices():
    names = ["indoors", "outdoors", "kitchen", "beach", "other"]
    implies = {"kitchen": "indoors", "beach": "outdoors"}
    logits = torch.randn(8, 5, dtype=torch.float64)
    choices = torch.tensor([[1, 0, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1], [0, 1, 0, 0, 1.0]])
    expected = (logits @ choices.double().T).softmax(dim=1) @ choices.double()
    rules = LabelRules(names, implies=implies, one_of=[names[:2], names[2:]])
    assert_close(rules(logits).sigmoid(), expected)


def test_a_class_speaks_for_the_member_that_it_implies():
    names = ["dog", "car", "animal", "vehicle"]
    rules = LabelRules(names, implies={"dog": "animal", "car": "vehicle"}, one_of=[names[2:]])
    assert rules(torch.tensor([[3.0, 5, 1, 0]])).tolist() == [[-2, 2, -2, 2]]


def test_gradcheck():
    implies = {"a": "c", "e": "a", "c": "f", "g": "f"}
    rules = LabelRules(NAMES, implies=implies, one_of=[["a", "b"], ["c", "d"]])
    assert torch.autograd.gradcheck(rules, torch.randn(4, 7, dtype=torch.float64).requires_grad_())


@given(stated())
def test_it_refuses_just_the_rules_under_which_a_class_could_never_hold(rules):
    if agree(rules):
        LabelRules(NAMES, **rules)
    else:
        with pytest.raises(ValueError, match="could never hold"):
            LabelRules(NAMES, **rules)


@given(stated(), st.integers(0, 999))
def test_groups_sum_to_one_and_no_class_beats_one_that_it_implies(rules, seed):
    assume(agree(rules))
    logits = dict(zip(NAMES, LabelRules(NAMES, **rules)(seeded_logits(seed)).T, strict=True))
    for name, parents in rules["implies"].items():
        assert all((logits[parent] >= logits[name]).all() for parent in parents)
    for group in rules["one_of"]:
        total = sum(logits[name].sigmoid() for name in group)
        assert_close(total[4:], torch.ones(8))
        assert_close(total[:4], torch.ones(4), atol=0.1, rtol=0)


@given(
    stated(),
    st.integers(0, 999),
    st.none()
    | st.lists(st.sampled_from([-math.inf, -3.0, 0.0, 2.0, math.inf]), min_size=7, max_size=7),
    st.booleans(),
    st.none() | st.integers(1, 8),
)
def test_labels_obey_whatever_the_thresholds_calibration_and_top_k(rules, seed, cuts, fit, top_k):
    assume(agree(rules))
    shift = seeded_logits(seed)[-1]
    decisions = Decisions(
        thresholds=cuts and torch.tensor(cuts),
        calibration=Calibration(shift.abs() + 0.1, shift) if fit else None,
        rules=LabelRules(NAMES, **rules),
    )
    for row in decisions.labels(seeded_logits(seed), top_k):
        assert obeys({NAMES[k] for k, _ in row}, **rules)


@given(stated())
def test_labels_that_already_obey_are_left_alone(rules):
    assume(agree(rules))
    labels = torch.tensor([[name in row for name in NAMES] for row in allowed(rules)])
    scores = (torch.rand(labels.shape) + 0.1) * (2 * labels - 1)
    assert LabelRules(NAMES, **rules).decide(scores).equal(labels)


def test_a_head_trained_through_it_learns_a_group():
    rules, head = LabelRules(NAMES[:3], one_of=[NAMES[:3]]), torch.nn.Linear(3, 3)
    optimizer, targets = torch.optim.SGD(head.parameters(), 5), torch.eye(3)
    for _ in range(20):
        optimizer.zero_grad()
        torch.nn.BCEWithLogitsLoss()(rules(head(targets)), targets).backward()
        optimizer.step()
    assert_close(rules(head(targets)).sigmoid(), targets, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"implies": {"a": ["bb"]}}, "'bb', which is none of them; did you mean 'b'"),
        ({"one_of": [["a", 1]]}, "1, which is none"),
        ({"implies": {"a": "b", "b": "c", "c": "a"}}, "circle.*'a' implies 'b'"),
        ({"implies": {"a": "a"}}, "circle"),
        ({"implies": [("a", "b")]}, "implies such as"),
        ({"one_of": ["a", "b"]}, r"list of groups, such as \[\['a', 'b'\]\]"),
        ({"one_of": [["a"]]}, "two classes or more"),
        ({"one_of": [["a", "b"], ["b", "c"]]}, r"\['b'\] more often"),
        ({"implies": {"c": ["a", "b"]}, "one_of": [["a", "b"]]}, r"'c' could never.*\['a', 'b'\]"),
    ],
)
def test_bad_rules_are_named(rules, message):
    with pytest.raises((TypeError, ValueError), match=message):
        LabelRules(NAMES, **rules)


def test_names_are_matched_in_nfc():
    rules = LabelRules(["caf\u00e9", "place"], implies={"cafe\u0301": "place"})
    assert rules.implies == {"caf\u00e9": ["place"]}


def test_a_taxonomy_fits_and_too_many_joint_choices_are_refused():
    species, genera = [f"s{k}" for k in range(2000)], [f"g{k}" for k in range(200)]
    implies = {name: genera[k // 10] for k, name in enumerate(species)}
    rules = LabelRules(species + genera, implies=implies, one_of=[genera, species])
    labels = rules.decide(rules(torch.randn(3, 2200))).nonzero()[:, 1].view(3, 2)
    assert (labels[:, 0] // 10 + 2000).equal(labels[:, 1])
    groups = [species[:1000], species[1000:], genera]
    with pytest.raises(ValueError, match="100,000 joint choices"):
        LabelRules(species + genera, implies={"s0": "g0", "s1000": "g0"}, one_of=groups)


def test_targets_gain_what_they_imply_and_an_empty_group_is_unknown(device):
    rules = LabelRules(
        ["a", "b", "c", "d", "e"], implies={"a": ["b"], "b": ["c"]}, one_of=[["d", "e"]]
    )
    given = [[1, 0, -1, 1, 0], [0, -1, 0, 0, 0], [-1, 0, 0, -1, 1], [0, 0.7, 1, 0, -1]]
    whole = [[1, 1, 1, 1, 0], [0, -1, 0, -1, -1], [-1, 0, 0, -1, 1], [0, 0.7, 1, -1, -1]]
    completed = rules.to(device).complete(torch.tensor(given, device=device))
    assert_close(completed.cpu(), torch.tensor(whole))
    assert LabelRules(["a", "b"], implies={"a": ["b"]}).complete(torch.eye(2)).tolist() == [
        [1, 1],
        [0, 1],
    ]
