"""The heads that pool class maps, against literal loops over their equations."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls import create_head
from tests.support import randomised

IMAGES_AND_CLASSES = list(itertools.product(range(2), range(3)))


def run(name, **options):
    """The head, its output, and each image's six feature vectors."""
    head = randomised(create_head(name, 4, 3, **options)).eval()
    features = torch.randn(2, 4, 2, 3, dtype=torch.float64)
    return head, head(features), features.flatten(2).mT


@pytest.mark.parametrize(("name", "pool"), [("avg_pool", torch.mean), ("max_pool", torch.amax)])
def test_pooling(name, pool):
    head, out, x = run(name)
    for image, k in IMAGES_AND_CLASSES:
        w = head.class_maps.weight[k]
        assert_close(out.logits[image, k], w @ pool(x[image], 0) + head.bias[k])
        assert_close(out.maps[image, k].flatten(), x[image] @ w)


def test_detach_weight_spares_the_classifier_from_the_maps_only():
    head, out, _ = run("avg_pool", detach_weight=True)
    assert not out.maps.requires_grad
    out.logits.sum().backward()
    assert head.class_maps.weight.grad.all()


def test_cadm():
    head, out, x = run("cadm", grid=5, hidden=7, vector_size=6)
    first, _, second = head.embed
    for image, k in IMAGES_AND_CLASSES:
        theta = head.class_maps.weight[k]
        class_map = x[image] @ theta
        logit = (theta @ x[image].amax(0) + class_map.max()) / 2 + head.bias[k]
        resampled = F.interpolate(class_map.view(1, 1, 2, 3), (5, 5), mode="bilinear")
        vector = second(first(resampled.flatten()).relu())
        assert_close(out.logits[image, k], logit)
        assert_close(out.label_vectors[image, k], vector / vector.norm())


@pytest.mark.parametrize(
    "temperatures",
    [[1], [1, math.inf], [1, 2, 4, math.inf], [*range(1, 6), math.inf], [*range(1, 8), math.inf]],
)
@pytest.mark.parametrize("unit", [False, True])
def test_csra(temperatures, unit):
    head, out, x = run("csra", num_heads=len(temperatures), residual_weight=0.3, unit_weights=unit)
    for image, k in IMAGES_AND_CLASSES:
        logit = head.bias[k]
        for w, temperature in zip(head.weight[k::3], temperatures, strict=True):
            scores = x[image] @ w / (w.norm() if unit else 1)
            attention = (min(temperature, 1e9) * scores).softmax(0)
            logit = logit + scores.mean() + 0.3 * attention @ scores
        assert_close(out.logits[image, k], logit)


def test_csra_refuses_other_head_counts():
    with pytest.raises(ValueError, match="1, 2, 4, 6 or 8, got 3"):
        create_head("csra", 4, 3, num_heads=3)


@pytest.mark.parametrize("context", [True, False])
def test_lse_pool(context):
    head, out, x = run("lse_pool", temperature=0.7, context=context)
    for image, k in IMAGES_AND_CLASSES:
        u = [cell / math.sqrt(cell @ cell / 4 + 1e-6) for cell in x[image]]
        shared = head.context_weight[k] @ sum(u) / 6 if context else 0
        scores = [head.weight[k] @ cell + shared for cell in u]
        pooled = (sum((0.7 * score).exp() for score in scores) / 6).log() / 0.7
        assert_close(out.maps[image, k].flatten(), torch.stack(scores))
        assert_close(out.logits[image, k], pooled + head.bias[k])


@pytest.mark.parametrize(("temperature", "pool"), [(1e-6, torch.mean), (1e6, torch.amax)])
def test_lse_pool_spans_the_mean_and_the_maximum(temperature, pool):
    head, out, _ = run("lse_pool", temperature=temperature)
    assert_close(out.logits, pool(out.maps, (2, 3)) + head.bias, atol=1e-4, rtol=0)


@given(scale=st.floats(1, 1e4))
def test_lse_pool_ignores_the_scale_of_the_features(scale):
    head, out, x = run("lse_pool")
    assert_close(head(scale * x.mT.unflatten(2, (2, 3))), out, atol=1e-3, rtol=0)


@pytest.mark.parametrize("temperature", [0, -1, math.inf, math.nan])
def test_lse_pool_refuses_other_temperatures(temperature):
    with pytest.raises(ValueError, match="positive, finite temperature"):
        create_head("lse_pool", 4, 3, temperature=temperature)


def test_interventional():
    head, out, x = run("interventional", num_maps=2, scale=7.0)

    def parts(image, attention):
        pooled = torch.cat([sum(a[n] * x[image, n] for n in range(6)) / 6 for a in attention])
        rooted = pooled.sign() * (pooled.abs() + 1e-6).sqrt()
        return rooted / rooted.norm()

    for image in range(2):
        factual = parts(image, out.attention[image].flatten(1))
        z, z_bar = (head.weight @ (7 * f) for f in (factual, parts(image, torch.ones(2, 6))))
        assert_close(out.parts[image], factual)
        assert_close(out.factual_logits[image], z + head.bias)
        assert_close(out.logits[image], z - z_bar + head.bias)


@given(
    name=st.sampled_from(["avg_pool", "max_pool", "lse_pool", "cadm", "csra", "add_gcn", "ml_gcn"]),
    order=st.permutations(range(6)),
)
def test_logits_ignore_where_and_how_often_a_feature_occurs(name, order):
    head, out, x = run(name)
    moved = x[:, order].repeat(1, 2, 1).mT.unflatten(2, (3, 4))
    assert_close(head(moved).logits, out.logits)
