import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.layers import GraphAttention
from tests.support import lrelu, randomised

both_versions = pytest.mark.parametrize("v2", [False, True])


def literal(layer, nodes, graph):
    batch, size, _ = nodes.shape
    out = torch.zeros(batch, size, 2, 3, dtype=torch.float64)
    attention = torch.zeros(batch, 2, size, size, dtype=torch.float64)
    for image, head, i in itertools.product(range(batch), range(2), range(size)):
        rows, h, weights = slice(3 * head, 3 * head + 3), nodes[image], graph[image, i]
        w, a = layer.transform.weight[rows], layer.score[head].flatten()
        for j in range(size):
            if layer.receiver_transform is None:
                score = lrelu(a @ torch.cat([w @ h[i], w @ h[j]]))
            else:
                score = a @ lrelu(layer.receiver_transform.weight[rows] @ h[i] + w @ h[j])
            attention[image, head, i, j] = (weights[j] if weights.any() else i == j) * score.exp()
        attention[image, head, i] /= attention[image, head, i].sum()
        out[image, i, head] = sum(attention[image, head, i, j] * (w @ h[j]) for j in range(size))
    return out.flatten(2) + layer.bias, attention


def example(v2):
    graph = torch.rand(2, 4, 4, dtype=torch.float64) * (torch.rand(2, 4, 4) < 0.6)
    graph[0, 1] = 0
    layer = randomised(GraphAttention(5, 6, num_heads=2, v2=v2))
    return layer, torch.randn(2, 4, 5, dtype=torch.float64), graph


@both_versions
@torch.no_grad()
def test_matches_a_loop_for_every_kind_of_graph(v2):
    layer, nodes, graph = example(v2)
    assert_close(layer(nodes, graph), literal(layer, nodes, graph))
    assert_close(layer(nodes, graph[0]), literal(layer, nodes, graph[[0, 0]]))
    assert_close(layer(nodes, graph > 0), literal(layer, nodes, (graph > 0).double()))
    assert_close(layer(nodes), literal(layer, nodes, torch.ones_like(graph)))


@both_versions
def test_gradients_are_right_for_nodes_and_finite_for_a_learnt_graph(v2):
    layer, nodes, graph = example(v2)
    assert torch.autograd.gradcheck(lambda nodes: layer(nodes, graph), nodes.requires_grad_())
    layer(nodes, graph.requires_grad_())[0].square().sum().backward()
    assert graph.grad.isfinite().all()
    assert graph.grad.any()


@given(order=st.permutations(range(4)), v2=st.booleans(), factor=st.floats(0.01, 100))
def test_reordering_nodes_or_scaling_the_graph_changes_nothing(order, v2, factor):
    layer, nodes, graph = example(v2)
    reordered = layer(nodes[:, order], factor * graph[:, order][:, :, order])[0]
    assert_close(reordered, layer(nodes, graph)[0][:, order])


def test_dropout_acts_on_messages_and_not_on_the_returned_attention():
    layer, nodes = GraphAttention(8, dropout=1.0), torch.randn(2, 4, 8)
    out, attention = layer(nodes)
    assert not out.any()
    assert_close(attention, layer.eval()(nodes)[1])


def test_bad_input_is_refused():
    layer, nodes = GraphAttention(8), torch.randn(2, 4, 8)
    with pytest.raises(ValueError, match=r"graph of shape \(4, 4\)"):
        layer(nodes, torch.ones(2, 7))
    for value in (-1, torch.nan, torch.inf):
        with pytest.raises(RuntimeError, match="finite, non-negative"):
            layer(nodes, torch.full((4, 4), value))
    with pytest.raises(ValueError, match="num_heads=3"):
        GraphAttention(8, num_heads=3)
