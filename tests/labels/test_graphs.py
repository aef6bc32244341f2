import math
from functools import partial
from itertools import permutations, product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from mlcls import create_head
from mlcls.labels import (
    cooccurrence_graph,
    fuse_graphs,
    normalize_graph,
    reweight_graph,
    threshold_graph,
)
from tests.support import golden

graphs = arrays(
    np.float64, (4, 4), elements=st.sampled_from([0, 0, 0.001, 0.4, 1, 30]), fill=st.nothing()
).map(torch.from_numpy)

STEPS = [
    partial(threshold_graph, threshold=0.4),
    reweight_graph,
    normalize_graph,
    partial(normalize_graph, mode="symmetric"),
    lambda graph: fuse_graphs(graph, graph),
]


def ml_gcn_adjacency(graph):
    return normalize_graph(reweight_graph(threshold_graph(graph, 0.4)), mode="symmetric")


@pytest.mark.parametrize("name", ["voc", "coco"])
def test_the_authors_weights_follow_from_their_edges(name, device):
    expected = golden("ml_gcn_graph")[0][name].to(device)
    noise = 0.39 * torch.rand_like(expected)
    probabilities = torch.where(expected > 0, 0.4 + noise, noise)
    torch.testing.assert_close(ml_gcn_adjacency(probabilities), expected, rtol=0, atol=4e-7)


def test_from_targets_matches_ml_gcn_written_with_rows_as_senders():
    targets = torch.rand(40, 6) < torch.tensor([0.8, 0.5, 0.4, 0.3, 0.2, 0.1])
    edges = np.zeros((6, 6))
    for i, j in permutations(range(6), 2):
        edges[i, j] = 5 * (targets[:, i] & targets[:, j]).sum() >= 2 * targets[:, i].sum()
    assert (edges != edges.T).any()
    weights = 0.25 * edges / (edges.sum(0) + 1e-6) + np.eye(6)
    degrees = weights.sum(1)
    adjacency = ml_gcn_adjacency(cooccurrence_graph(targets))
    for i, j in product(range(6), repeat=2):
        expected = weights[j, i] / math.sqrt(degrees[i] * degrees[j])
        assert adjacency[i, j].item() == pytest.approx(expected, abs=4e-7)


@pytest.mark.parametrize("tenths", range(1, 11))
def test_a_probability_equal_to_the_threshold_stays(tenths):
    targets = torch.tensor([[image < tenths, image < tenths - 1, True] for image in range(10)])
    edges = threshold_graph(cooccurrence_graph(targets), tenths / 10)
    assert edges[:, 2].tolist() == [1, 0, 0]


@given(graphs, st.sampled_from([0, 0.4, 2]))
def test_threshold_matches_a_loop(graph, threshold):
    edges = threshold_graph(graph, threshold)
    for i, j in product(range(4), repeat=2):
        assert edges[i, j] == float(i != j and graph[i, j] > 0 and graph[i, j] >= threshold)


def share(graph, i, j):
    total = sum(graph[i, k].item() for k in range(len(graph)) if k != i)
    return graph[i, j].item() / total if total and i != j else 0


@given(graphs)
def test_reweighting_matches_a_loop(graph):
    weights = reweight_graph(graph, neighbor_weight=0.6)
    for i, j in product(range(4), repeat=2):
        assert weights[i, j].item() == pytest.approx((i == j) + 0.6 * share(graph, i, j))


@given(graphs, graphs, st.floats(0, 1))
def test_fusion_matches_a_loop_whatever_the_scales(first, second, weight):
    fused = fuse_graphs(first, second * 1e-6, weight)
    for i, j in product(range(4), repeat=2):
        expected = weight * share(first, i, j) + (1 - weight) * share(second, i, j)
        assert fused[i, j].item() == pytest.approx(expected)


@given(graphs)
def test_row_normalisation_divides_by_the_row_sum(graph):
    torch.testing.assert_close(normalize_graph(graph) * graph.sum(1, keepdim=True), graph)


def test_a_label_that_only_receives_keeps_its_edge():
    adjacency = normalize_graph(torch.tensor([[0, 4], [0, 0]]), mode="symmetric")
    assert adjacency.tolist() == [[0, 2], [0, 0]]


@pytest.mark.parametrize("step", STEPS)
class TestEveryStep:
    def test_is_finite_without_edges(self, step):
        assert step(torch.zeros(3, 3)).isfinite().all()
        assert step(torch.zeros(1, 1)).isfinite().all()

    def test_leaves_its_input_alone(self, step):
        graph = torch.rand(3, 3)
        before = graph.clone()
        step(graph)
        assert torch.equal(graph, before)

    def test_widens_half_precision(self, step, device):
        graph = torch.full((3, 3), 60_000.0, device=device)
        torch.testing.assert_close(step(graph.half()), step(graph))

    def test_runs_on_the_meta_device(self, step):
        assert step(torch.empty(3, 3, device="meta")).is_meta
        assert step(torch.empty(2, 3, 3, device="meta")).is_meta

    @pytest.mark.parametrize("value", [-1, math.nan, math.inf])
    def test_refuses_a_bad_weight(self, step, value):
        with pytest.raises(RuntimeError, match="finite, non-negative weights"):
            step(torch.tensor([[0, value], [0, 0]]))

    def test_refuses_a_negative_weight_of_one_image(self, step):
        with pytest.raises(RuntimeError, match="non-negative weights"):
            step(torch.tensor([[[0, 1], [0, 0]], [[0, -1], [0, 0]]]))

    def test_treats_each_graph_of_a_batch_alone(self, step):
        batch = torch.rand(4, 4, 4) * (torch.rand(4, 4, 4) < 0.6)
        torch.testing.assert_close(step(batch), torch.stack([step(graph) for graph in batch]))

    def test_refuses_targets(self, step):
        with pytest.raises(ValueError, match=r"got \(5, 3\).*cooccurrence_graph"):
            step(torch.ones(5, 3))


@pytest.mark.parametrize("step", STEPS[1:])
def test_gradients_are_right_and_finite_without_edges(step):
    graph = torch.rand(2, 3, 3, dtype=torch.float64) + 0.1
    assert torch.autograd.gradcheck(step, graph.requires_grad_())
    sparse = torch.tensor([[[0.0, 0, 0], [1, 0, 0], [0, 0, 2]]], requires_grad=True)
    (step(sparse) * torch.randn(3, 3)).sum().backward()
    assert sparse.grad.isfinite().all()


def test_a_shared_graph_fuses_with_one_for_each_image_by_a_learnt_weight():
    shared, own = torch.rand(3, 3).double(), torch.rand(2, 3, 3).double() + 0.1
    expected = torch.stack([fuse_graphs(shared, graph, 0.3) for graph in own])
    torch.testing.assert_close(fuse_graphs(shared, own, 0.3), expected)
    torch.testing.assert_close(fuse_graphs(own, shared, 0.7), expected)
    weight = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(partial(fuse_graphs, shared), (own.requires_grad_(), weight))
    assert fuse_graphs(shared, own.to("meta")).is_meta
    with pytest.raises(ValueError, match=r"second of shape \(2, 3, 3\), got \(1, 3, 3\)"):
        fuse_graphs(own, own[:1])
    with pytest.raises(RuntimeError, match=r"weight in \[0, 1\]"):
        fuse_graphs(shared, own, torch.tensor(1.5))


@pytest.mark.parametrize("value", [-1, math.nan, math.inf])
def test_a_head_points_at_a_bad_weight(value):
    with pytest.raises(ValueError, match=rf"got {value} at \(0, 1\)"):
        create_head("ml_gcn", 4, 2, graph=torch.tensor([[0, value], [0, 0]]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (partial(threshold_graph, threshold=math.nan), "threshold"),
        (partial(reweight_graph, neighbor_weight=-1), "neighbor_weight"),
        (partial(normalize_graph, mode="symetric"), "did you mean 'symmetric'"),
        (partial(fuse_graphs, second=torch.eye(2), weight=1.5), r"in \[0, 1\], got 1.5"),
        (partial(fuse_graphs, second=torch.eye(1)), "same names"),
    ],
)
def test_bad_options(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.eye(2))
