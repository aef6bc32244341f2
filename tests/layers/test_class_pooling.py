"""The layers that turn positions into class maps and class vectors, against literal loops."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls import layers
from tests.support import randomised

# Fewer classes than positions and more, which take different orders of operations.
few_and_many = pytest.mark.parametrize("classes", [3, 8])


def example():
    features = torch.randn(2, 4, 2, 3, dtype=torch.float64)
    return features, features.flatten(2).mT


@few_and_many
def test_class_activation_map_is_a_dot_product_at_every_position(classes):
    layer, (features, x) = randomised(layers.ClassActivationMap(4, classes)), example()
    maps = layer(features).flatten(2)
    for image, k, n in itertools.product(range(2), range(classes), range(6)):
        assert_close(maps[image, k, n], layer.weight[k] @ x[image, n])


def test_detached_maps_train_only_the_features():
    layer, features = layers.ClassActivationMap(4, 3, detach_weight=True), torch.randn(2, 4, 2, 3)
    layer(features.requires_grad_()).sum().backward()
    assert layer.weight.grad is None
    assert_close(features.grad[0, :, 0, 0], layer.weight.sum(dim=0))


@few_and_many
@pytest.mark.parametrize("official", [False, True])
def test_semantic_attention(classes, official):
    layer, (features, x) = randomised(layers.SemanticAttention(4, 5, official=official)), example()
    maps = torch.randn(2, classes, 2, 3, dtype=torch.float64)
    nodes = layer(features, maps)
    for image, k in itertools.product(range(2), range(classes)):
        a = maps[image, k].flatten().sigmoid()
        total = sum(a[n] * layer.transform(x[image, n]) for n in range(6))
        assert_close(nodes[image, k], total if official else total / a.sum())


@given(repeats=st.integers(1, 4), shift=st.sampled_from([0, -1000]))
def test_stable_semantic_attention_does_not_grow_with_the_map(repeats, shift):
    layer, features = layers.SemanticAttention(4, 5), torch.randn(2, 4, 2, 3)
    maps = torch.randn(2, 3, 2, 3) + shift
    tiled = layer(features.repeat(1, 1, repeats, 2), maps.repeat(1, 1, repeats, 2))
    assert_close(tiled, layer(features, maps))


@few_and_many
def test_class_attention(classes):
    layer, (features, x) = randomised(layers.ClassAttention(4, classes)), example()
    nodes, maps = layer(features)
    for image, k in itertools.product(range(2), range(classes)):
        scores = x[image] @ layer.class_maps.weight[k]
        standard = (scores - scores.mean()) / (scores.var(correction=0) + 1e-5).sqrt()
        a = layer.scale[k] * standard + layer.shift[k]
        assert_close(maps[image, k].flatten(), scores)
        assert_close(nodes[image, k], sum(a[n] * x[image, n] for n in range(6)) / 6)


@few_and_many
def test_label_guided_attention(classes):
    layer, (features, x) = randomised(layers.LabelGuidedAttention(4, 7)), example()
    vectors = torch.randn(classes, 7, dtype=torch.float64)
    vectors[0] = 0
    nodes, attention = layer(features, vectors)
    for image, k in itertools.product(range(2), range(classes)):
        projected = x[image] @ layer.project.weight[:, :, 0, 0].T + layer.project.bias
        alpha = F.cosine_similarity(projected, vectors[k][None]).relu()
        assert_close(attention[image, k].flatten(), alpha)
        assert_close(nodes[image, k], alpha @ x[image] / max(alpha.sum(), 1e-3))


def test_multi_level_attention():
    layer = randomised(layers.MultiLevelAttention([3, 4, 5], 6))
    shapes = [(2, 3, 7, 12), (2, 4, 4, 6), (2, 5, 2, 3)]
    stages = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
    levels = []
    for project, stage in zip(layer.projections, stages, strict=True):
        pooled = F.adaptive_avg_pool2d(stage, (2, 3))
        standard = [(x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() for x in pooled]
        levels.append(project(torch.stack(standard)))
    odds = [gate(f.mean(dim=(2, 3))).exp() for gate, f in zip(layer.gates, levels, strict=True)]
    expected = sum((w / sum(odds))[..., None, None] * f for w, f in zip(odds, levels, strict=True))
    assert_close(layer(stages), expected)
    with pytest.raises(ValueError, match=r"widths \[3, 4, 5\], got one tensor"):
        layer(stages[-1])
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\)"):
        layer(stages[::-1])


@given(sides=st.tuples(*[st.integers(1, 9)] * 4))
def test_stages_are_pooled_as_adaptive_average_pooling_does(sides):
    layer = randomised(layers.MultiLevelAttention([3, 4], 5))
    first, last = torch.randn(2, 3, *sides[:2]).double(), torch.randn(2, 4, *sides[2:]).double()
    assert_close(layer([first, last]), layer([F.adaptive_avg_pool2d(first, sides[2:]), last]))
