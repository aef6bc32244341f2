import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from mlcls.layers import DynamicGraphConv, GraphConv, StaticGraphConv
from tests.support import lrelu, randomised


@pytest.mark.parametrize("width", [2, 7])
def test_plain_matches_a_loop_with_and_without_a_batch(width):
    layer, nodes = randomised(GraphConv(5, width)), torch.randn(2, 3, 5, dtype=torch.float64)
    graph = torch.rand(2, 3, 3, dtype=torch.float64)
    out = layer(nodes, graph)
    for image, i in itertools.product(range(2), range(3)):
        messages = [graph[image, i, j] * (layer.weight @ nodes[image, j]) for j in range(3)]
        assert_close(out[image, i], sum(messages))
    assert_close(layer(nodes, graph[1])[1], out[1])
    assert_close(layer(nodes[1], graph)[1], out[1])
    assert_close(layer(nodes[1], graph[1]), out[1])
    assert_close(layer(nodes, torch.eye(3, dtype=torch.bool)), nodes @ layer.weight.T)
    assert torch.autograd.gradcheck(layer, (nodes.requires_grad_(), graph.requires_grad_()))
    with pytest.raises(ValueError, match=r"graph of shape \(2, 3, 3\), got \(1, 3, 3\)"):
        layer(nodes, graph[:1])
    with pytest.raises(ValueError, match=r"nodes of shape \(B, K, 5\)"):
        layer(nodes.mT, graph)


def test_static_rows_receive():
    layer, nodes = randomised(StaticGraphConv(5, 3)), torch.randn(2, 3, 5, dtype=torch.float64)
    update = layer(nodes)
    for image, k in itertools.product(range(2), range(3)):
        message = sum(layer.adjacency[k, j] * nodes[image, j] for j in range(3))
        assert_close(update[image, k], lrelu(layer.transform(lrelu(message))))


@pytest.mark.parametrize("official", [False, True])
def test_dynamic_matches_a_loop(official):
    layer = randomised(DynamicGraphConv(5, 3, official=official))
    nodes = torch.randn(4, 3, 5, dtype=torch.float64)
    update, adjacency = layer(nodes)
    context, affine = layer.context(nodes.mean(dim=1)), (layer.norm.weight, layer.norm.bias)
    if official:
        context = lrelu(F.batch_norm(context, None, None, *affine, training=True))
    else:
        context = lrelu(F.layer_norm(context, (5,), *affine))
    for image, k in itertools.product(range(4), range(3)):
        edges = layer.edges(torch.cat([context[image], nodes[image, k]])).sigmoid()
        message = sum(edges[j] * nodes[image, j] for j in range(3)) / (1 if official else 3)
        assert_close(adjacency[image, k], edges)
        assert_close(update[image, k], lrelu(layer.transform(lrelu(message))))


def test_official_form_explains_why_it_cannot_train_on_one_image():
    layer = DynamicGraphConv(5, 3, official=True)
    with pytest.raises(ValueError, match="drop_last"):
        layer(torch.randn(1, 3, 5))
    assert layer.eval()(torch.randn(1, 3, 5))[0].isfinite().all()


@pytest.mark.parametrize("layer", [StaticGraphConv, DynamicGraphConv])
def test_bad_sizes_are_refused(layer):
    with pytest.raises(ValueError, match=r"nodes of shape \(B, 3, 5\), got \(2, 5, 3\)"):
        layer(5, 3)(torch.randn(2, 5, 3))
    with pytest.raises(ValueError, match="ml_decoder"):
        layer(5, 10**9)
