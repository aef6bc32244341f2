import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.layers import BilinearAttentionPool, InterventionalAttention


def test_pool_matches_a_loop():
    features = torch.randn(2, 5, 2, 3, dtype=torch.float64, requires_grad=True)
    attention = torch.rand(2, 4, 2, 3, dtype=torch.float64, requires_grad=True)
    expected = torch.zeros(2, 20, dtype=torch.float64)
    for image, m, d in itertools.product(range(2), range(4), range(5)):
        pooled = (attention[image, m] * features[image, d]).mean()
        expected[image, 5 * m + d] = pooled.sign() * (pooled.abs() + 1e-6).sqrt()
    pool = BilinearAttentionPool()
    assert_close(pool(features, attention), expected / expected.norm(dim=1, keepdim=True))
    assert torch.autograd.gradcheck(pool, (features, attention))


@pytest.mark.parametrize("scale", [0, 1e-4, 6e4])
def test_pool_is_safe_at_zero_and_at_the_ends_of_float16(scale):
    features = (scale * torch.rand(2, 5, 32, 32)).half().requires_grad_()
    attention = (10 * torch.rand(2, 4, 32, 32)).index_fill(1, torch.tensor(0), 0).half()
    with torch.autocast("cpu", torch.float16):
        parts = BilinearAttentionPool()(features, attention.requires_grad_())
    parts.sum().backward()
    assert_close(parts, BilinearAttentionPool()(features.double(), attention.double()).float())
    assert features.grad.isfinite().all()
    assert attention.grad.isfinite().all()


def intervene(intervention, batch=4, training=True):
    layer = InterventionalAttention(6, 8, intervention=intervention).train(training)
    attention, counterfactual = layer(torch.randn(batch, 6, 9, 9))
    assert not counterfactual.requires_grad
    return attention.detach(), counterfactual


def test_random_is_uniform_from_0_to_2():
    _, counterfactual = intervene("random", batch=16)
    levels = torch.linspace(0, 1, 5)
    assert_close(counterfactual.quantile(levels), 2 * levels, atol=0.04, rtol=0)


@given(st.integers(2, 9))
def test_shuffle_gives_every_image_the_attention_of_another(batch):
    attention, counterfactual = intervene("shuffle", batch)
    matches = (counterfactual[:, None] == attention).flatten(2).all(dim=2)
    assert (matches.sum(dim=0) == 1).all()
    assert (matches.sum(dim=1) == 1).all()
    assert not matches.diagonal().any()


@pytest.mark.parametrize("training", [True, False])
def test_reverse_adds_up_to_each_maps_peak(training):
    attention, counterfactual = intervene("reverse", training=training)
    peaks = attention.flatten(2).max(dim=2).values
    assert_close(attention + counterfactual, peaks[..., None, None].expand_as(attention))


@pytest.mark.parametrize(
    "arguments",
    [("constant", 4, True), ("shuffle", 1, True), ("shuffle", 4, False), ("random", 4, False)],
)
def test_otherwise_the_counterfactual_is_one(arguments):
    assert (intervene(*arguments)[1] == 1).all()


def test_unknown_intervention_is_refused():
    with pytest.raises(ValueError, match="did you mean 'reverse'"):
        InterventionalAttention(6, intervention="reversed")
