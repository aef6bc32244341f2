"""`select_classes`: reordering, adding and dropping the classes of a trained head."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlcls import create_head
from mlcls.heads import select_classes
from mlcls.heads.registry import recipe_of
from tests.heads.cases import CASES, CHANNELS, OFFICIAL, features_for

SHARED_QUERIES = "ml_decoder-num_queries=2"
SELECTABLE = [case for case in [*CASES, OFFICIAL] if str(case) != SHARED_QUERIES]


def trained(head):
    with torch.no_grad():
        for parameter in head.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return head.double().eval()


@pytest.mark.parametrize("case", SELECTABLE, ids=str)
def test_a_permutation_permutes_every_output(case):
    head, order = trained(case.build()), [3, 0, 4, 2, 1]
    features = features_for(dtype=torch.float64)
    expected, actual = head(features), select_classes(head, order)(features)
    for name, field in expected._asdict().items():
        field = field if name in ("attention", "parts") else field[:, order]
        assert_close(getattr(actual, name), field[..., order] if name == "adjacency" else field)


@pytest.mark.parametrize("case", [c for c in SELECTABLE if c.name != "add_gcn"], ids=str)
def test_an_added_class_leaves_the_old_scores(case):
    head, features = trained(case.build()), features_for(dtype=torch.float64)
    changes = {}
    if (vectors := recipe_of(head).options.get("label_vectors")) is not None:
        with pytest.raises(ValueError, match="pass label_vectors= with a value for each of the 6"):
            select_classes(head, [None, *range(5)])
        changes["label_vectors"] = torch.cat([torch.randn_like(vectors[:1]), vectors])
    logits = select_classes(head, [None, *range(5)], **changes)(features).logits
    assert logits.isfinite().all()
    assert_close(logits[:, 1:], head(features).logits)


def test_options_follow_their_classes():
    graph, prior = torch.tensor([[0.0, 0.5], [0.75, 0]]), [0.25, 0.5]
    head = create_head("mladg", CHANNELS, 2, graph=graph, prior=prior)
    selected = select_classes(head, [1, None, 0])
    options = recipe_of(selected).options
    assert options["graph"].tolist() == [[0, 0, 0.75], [0, 0, 0], [0.5, 0, 0]]
    assert options["prior"].tolist() == [0.5, 0.05, 0.25]
    assert selected.classifier.bias.sigmoid().tolist() == pytest.approx([0.5, 0.05, 0.25])


def test_changes_give_the_graph_and_the_new_classes_prior():
    head, graph = trained(create_head("ml_gcn", CHANNELS, 2)), torch.rand(3, 3) + 0.5
    selected = select_classes(head, [1, 0, None], graph=graph, prior=0.5)
    built = create_head("ml_gcn", CHANNELS, 3, graph=graph).double()
    assert_close(selected.label_gcn.adjacency, built.label_gcn.adjacency)
    assert selected.bias.tolist() == [head.bias[1], head.bias[0], 0]


def test_the_mode_and_what_is_frozen_are_kept():
    head = create_head("cadm", CHANNELS, 3).half().eval()
    head.embed.requires_grad_(False)
    selected = select_classes(head, [2, None])
    assert not selected.training
    assert selected.bias.dtype == torch.float16
    assert selected.bias.requires_grad
    assert not selected.embed[0].weight.requires_grad


def test_ml_decoder_grows_past_its_queries_when_given_more():
    head = trained(create_head("ml_decoder", CHANNELS, 2, num_queries=2))
    with pytest.raises(ValueError, match="num_queries=3"):
        select_classes(head, [0, 1, None])
    features = features_for(dtype=torch.float64)
    grown = select_classes(head, [0, 1, None], num_queries=3)
    assert_close(grown(features).logits[:, :2], head(features).logits)


@pytest.mark.parametrize(
    ("name", "options", "rows", "changes", "message"),
    [
        ("ml_decoder", {"num_queries": 2}, [1, 0, 2], {}, "one query per class"),
        ("csra", {}, [0, 0, 1], {}, "distinct and below 3"),
        ("csra", {}, [0, -1], {}, "distinct and below 3"),
        ("csra", {}, [], {}, "num_classes to be a positive"),
        ("csra", {}, [0, None], {"num_heads": 2}, "num_heads would change"),
        ("csra", {}, [1, 0], {"prior": 0.5}, "prior would change"),
        ("add_gcn", {}, [0, None], {"width": 8}, "width would change"),
        ("mladg", {}, [0, 1], {"multi_level": False}, "multi_level would change"),
    ],
)
def test_what_cannot_be_selected_is_refused(name, options, rows, changes, message):
    with pytest.raises(ValueError, match=message):
        select_classes(create_head(name, CHANNELS, 3, **options), rows, **changes)


def test_an_unregistered_head_is_refused():
    with pytest.raises(ValueError, match=r"registered head.*got a Linear"):
        select_classes(nn.Linear(4, 2), [1, 0])
