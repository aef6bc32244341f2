from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mlcls.metrics import worst_errors
from tests.metrics.oracles import evaluations

LABELS = {None: (0, 1), "negatives": (0,), "positives": (1,)}


@given(evaluations(infinite=True), st.integers(1, 40), st.sampled_from(list(LABELS)))
def test_equals_a_sort_of_all_pairs(case, top_k, among):
    scores, target = case
    pairs = [pair for pair in product(*map(range, target.shape)) if target[pair] in LABELS[among]]
    pairs = sorted(pairs, key=lambda pair: scores[pair] if target[pair] else -scores[pair])[:top_k]
    errors = worst_errors(*case, top_k=top_k, among=among, ignore_index=-1)
    assert list(zip(errors.images.tolist(), errors.classes.tolist(), strict=True)) == pairs
    assert torch.equal(errors.targets, target[errors.images, errors.classes])
    assert torch.equal(errors.probabilities, scores[errors[:2]].double().sigmoid())


def test_large_logits_keep_their_order(device):
    logits = torch.tensor([[60.0, -74, 70]], dtype=torch.float16, device=device).requires_grad_()
    assert worst_errors(logits, torch.tensor([[0, 1, 0]])).classes.tolist() == [1, 2, 0]


def test_probabilities_give_what_their_logits_give():
    logits, target = torch.randn(30, 4).double(), torch.rand(30, 4)
    errors = worst_errors(logits.sigmoid(), target, from_logits=False)
    torch.testing.assert_close(errors, worst_errors(logits, target))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 0}, "top_k to be a positive integer"),
        ({"among": "negative"}, "did you mean 'negatives'"),
        ({"from_logits": False}, "probabilities in"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        worst_errors(torch.full((1, 1), 2.0), torch.ones(1, 1), **options)
