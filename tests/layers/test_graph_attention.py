import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from mlcls.labels import cooccurrence_graph, fuse_graphs
from mlcls.layers import DynamicGraphConv, GraphAttention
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


def test_the_log_of_a_graph_serves_in_its_place():
    (layer, nodes, graph), loops = example(v2=False), torch.eye(4)
    for given_graph in (graph + loops, graph[0] + loops):
        assert_close(layer(nodes, log_graph=given_graph.log()), layer(nodes, given_graph))
    with pytest.raises(TypeError, match="got both"):
        layer(nodes, graph, log_graph=graph)


def test_a_fixed_graph_fused_with_a_dynamic_one_trains_the_dynamic_one():
    # Class 2 never occurs, and so is the only sender that the first image's graph allows.
    known = cooccurrence_graph(torch.tensor([[1, 1, 0], [1, 0, 0]])).double()
    dynamic, layer = randomised(DynamicGraphConv(5, 3)), randomised(GraphAttention(5))
    nodes = torch.randn(2, 3, 5, dtype=torch.float64, requires_grad=True)
    logits = torch.tensor([[-1e4, -1e4, 0], [1, 2, 3]], dtype=torch.float64)

    def attend(nodes):
        return layer(nodes, fuse_graphs(known, dynamic(nodes, logits)[1]))

    with torch.autograd.set_detect_anomaly(True):
        out, attention = attend(nodes)
        out.square().sum().backward()
    assert (attention[0, 0] > 0).tolist() == [[0, 1, 1], [1, 0, 1], [0, 0, 1]]
    assert dynamic.edges.weight.grad.any()
    assert torch.autograd.gradcheck(attend, nodes)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_overflow_in_one_images_graph_reaches_its_output_alone(value):
    layer, nodes, graph = example(v2=False)
    graph[0, 0, 1] = value
    for given_graph in (graph, fuse_graphs(torch.ones(4, 4), graph)):
        out, _ = layer(nodes, given_graph)
        assert out[0, 0].isnan().all()
        assert out[1].isfinite().all()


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


@both_versions
@pytest.mark.parametrize("num_heads", [1, 2])
def test_gradients_have_their_parameters_strides(v2, num_heads):
    layer = GraphAttention(8, num_heads=num_heads, v2=v2)
    layer(torch.randn(2, 4, 8))[0].sum().backward()
    assert not [key for key, p in layer.named_parameters() if p.grad.stride() != p.stride()]
