"""The graph heads, against literal loops over their equations."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from benchmarks.operators import head_operators
from mlcls import create_head
from tests.heads.cases import ABLATIONS
from tests.support import lrelu, randomised

GRAPH = torch.tensor([[0, 0.9, 0.5], [0.1, 0, 0.0], [0.7, 0.45, 0]])


def layer_norm(vector, norm):
    standard = (vector - vector.mean()) / (vector.var(correction=0) + 1e-5).sqrt()
    return norm.weight * standard + norm.bias


@pytest.mark.parametrize("gated", [True, False])
@pytest.mark.parametrize("graphs", ["static_dynamic", *ABLATIONS])
def test_stable_add_gcn(graphs, gated):
    head = randomised(create_head("add_gcn", 4, 3, width=5, graphs=graphs, gated=gated)).eval()
    features = torch.randn(2, 4, 2, 3, dtype=torch.float64)
    out, vectors = head.forward_with_vectors(features)

    def static(nodes):
        return lrelu(head.static.transform(lrelu(head.static.adjacency @ nodes)))

    def dynamic(nodes):
        layer = head.dynamic
        if gated:
            nodes = F.layer_norm(nodes, (5,))
        context = lrelu(layer_norm(layer.context(nodes.mean(0)), layer.norm))
        scores = torch.stack([layer.edges(torch.cat([context, node])) for node in nodes])
        edges = scores.sigmoid() / 3
        if gated:
            edges = F.normalize((scores / 10**0.5).sigmoid() * before_graphs.sigmoid(), p=1, dim=1)
        return lrelu(layer.transform(lrelu(edges @ nodes)))

    propagate = {
        "none": lambda v: v,
        "static": lambda v: v + static(v),
        "dynamic": lambda v: v + dynamic(v),
        "static_dynamic": lambda v: v + dynamic(v + static(v)),
        "dynamic_static": lambda v: v + static(v + dynamic(v)),
        "add": lambda v: v + static(v) + dynamic(v),
        "multiply": lambda v: v + static(v) * dynamic(v),
        "concat": lambda v: torch.cat([v + static(v), v + dynamic(v)], dim=1),
    }[graphs]
    for image, x in enumerate(features.flatten(2).mT):
        maps = head.class_maps.weight @ x.T + head.map_bias[:, None]
        means = [s.sigmoid() @ head.attention.transform(x) / s.sigmoid().sum() for s in maps]
        nodes = torch.stack([layer_norm(mean, head.norm) for mean in means])
        # "concat" has two halves to classify, and both are V before the graphs.
        verdicts = (head.classifier.weight.view(3, -1, 5) * nodes[:, None]).sum(dim=(1, 2))
        before_graphs = (maps.amax(dim=1) + verdicts + head.classifier.bias) / 2
        nodes = propagate(nodes)
        assert_close(vectors[image], nodes)
        for k in range(3):
            graph_logit = head.classifier.weight[k] @ nodes[k] + head.classifier.bias[k]
            assert_close(out.graph_logits[image, k], graph_logit)
            assert_close(out.logits[image, k], (maps[k].max() + graph_logit) / 2)


def test_an_ungated_state_dict_does_not_load_into_the_gated_form():
    ungated = create_head("add_gcn", 4, 3, gated=False).state_dict()
    with pytest.raises(RuntimeError, match="gated_form"):
        create_head("add_gcn", 4, 3).load_state_dict(ungated)


def label_gcn(head, adjacency, vectors):
    first, second = head.label_gcn.first.weight.T, head.label_gcn.second.weight.T
    return adjacency @ lrelu(adjacency @ vectors.double() @ first) @ second


def test_ml_gcn():
    vectors, features = torch.randn(3, 6), torch.randn(2, 4, 2, 3, dtype=torch.float64)
    head = randomised(create_head("ml_gcn", 4, 3, graph=GRAPH, label_vectors=vectors)).eval()
    # The paper's B[i,j] holds P(j | i), the transpose of our graphs.
    edges = (GRAPH.T >= 0.4).double()
    a = 0.25 * edges / (edges.sum(dim=0) + 1e-6) + torch.eye(3)
    adjacency = torch.empty_like(a)
    for i, j in itertools.product(range(3), repeat=2):
        adjacency[i, j] = a[j, i] / (a[i].sum() * a[j].sum()).sqrt()
    expected = features.amax(dim=(2, 3)) @ label_gcn(head, adjacency, vectors).T + head.bias
    assert_close(head(features).logits, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "without",
    [
        None,
        "multi_level",
        "class_attention",
        "label_guided",
        "dynamic_graph",
        "map_logits",
        "smooth",
    ],
)
def test_mladg(without):
    """Its layers have loops of their own in tests/layers; this is how they are wired."""
    vectors, options = torch.randn(3, 6), {without: False} if without else {}
    options |= {"graph": GRAPH, "label_vectors": vectors, "width": 7, "node_width": 8}
    head = randomised(create_head("mladg", [5, 4], 3, **options)).eval()
    stages = [torch.randn(2, 5, 6, 8).double(), torch.randn(2, 4, 3, 4).double()]
    out, class_vectors = head.forward_with_vectors(stages)

    blend = head.levels(stages[-1:] if without == "multi_level" else stages)
    v = torch.empty_like(blend)
    for row, column in itertools.product(range(3), range(4)):
        around = blend[:, :, max(row - 1, 0) : row + 2, max(column - 1, 0) : column + 2]
        v[:, :, row, column] = (around.sum(dim=(2, 3)) / 9).relu()
    if without == "smooth":
        v = blend.relu()
    if without == "class_attention":
        evidence, maps = v.mean(dim=(2, 3))[:, None], head.label_attention(v, vectors.double())[1]
    else:
        evidence, maps = head.class_attention(v)
    assert_close(out.maps, maps)
    if without != "label_guided":
        evidence = evidence + head.label_attention(v, vectors.double())[0]
    adjacency = F.normalize(GRAPH + torch.eye(3), p=1, dim=1).double()
    labels = label_gcn(head, adjacency, vectors)

    def attend(nodes):
        for layer in head.graph_layers:
            update, attention = layer(nodes[None], adjacency)
            nodes = nodes + F.elu(update[0])
        return nodes, attention[0].mean(dim=0)

    for image in range(2):
        if without == "dynamic_graph":
            nodes, attention = attend(labels)
            nodes = head.join(torch.cat([nodes, evidence[image]], dim=1))
        else:
            nodes, attention = attend(head.join(torch.cat([labels, evidence[image]], dim=1)))
        assert_close(out.adjacency[image], attention, rtol=1e-5, atol=1e-5)
        for k in range(3):
            node = layer_norm(nodes[k], head.norm)
            assert_close(class_vectors[image, k], node, rtol=1e-5, atol=1e-5)
            logit = head.classifier.weight[k] @ node
            expected = logit + head.classifier.bias[k]
            if without not in ("class_attention", "map_logits"):
                expected = expected + maps[image, k].mean() + maps[image, k].max() / 2
            assert_close(out.logits[image, k], expected, rtol=1e-5, atol=1e-5)


# ADD-GCN's gate passes no gradient, by design.
@pytest.mark.parametrize(("name", "options"), [("add_gcn", {"gated": False}), ("mladg", {})])
def test_gradients_match_finite_differences(name, options):
    head = randomised(create_head(name, 3, 2, width=4, **options)).eval()
    features = torch.randn(1, 3, 2, 4, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(lambda x: head(x).logits, features)


@pytest.mark.parametrize("name", ["add_gcn", "mladg", "ml_gcn"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("classes", [3, 30])
def test_gradients_have_their_parameters_strides(name, layout, classes):
    """DDP warns of any other, and copies it at every step."""
    stages = [torch.randn(2, 6, side, side).to(memory_format=layout) for side in (8, 7, 4)]
    head = create_head(name, [6, 6, 6] if name == "mladg" else 6, classes).to(memory_format=layout)
    head(stages if name == "mladg" else stages[-1]).logits.sum().backward()
    assert not [key for key, p in head.named_parameters() if p.grad.stride() != p.stride()]


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_of_mladg_suits_other_sizes():
    def stages(batch, *sides):
        return [torch.randn(batch, 6, side, side, dtype=torch.float64) for side in sides]

    head = randomised(create_head("mladg", [6, 6], 3)).eval()
    traced, other = torch.jit.trace(head, [stages(2, 8, 4)]), stages(3, 9, 5)
    assert_close(tuple(traced(other)), tuple(head(other)))


@pytest.mark.parametrize(("name", "most"), [("mladg", 260), ("add_gcn", 100)])
def test_operators_do_not_creep_back(name, most):
    assert 0 < head_operators(name).total() <= most
