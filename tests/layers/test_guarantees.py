"""Each layer on its own, outside any head, under half precision, compile and the meta device."""

import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

from mlcls import layers
from tests.support import no_host_reads


def features(batch, channels=16, side=32):
    return 200 * torch.randn(batch, channels, side, side).relu()


def nodes(batch):
    return 200 * torch.randn(batch, 5, 16)


# For each layer: how to build it, and its arguments for a batch.
LAYERS = {
    "ClassActivationMap": ((16, 5), {}, lambda b: [features(b)]),
    "SemanticAttention": ((16, 8), {}, lambda b: [features(b), torch.randn(b, 5, 32, 32)]),
    "GraphConv": ((16, 8), {}, lambda b: [nodes(b), torch.rand(b, 5, 5)]),
    "StaticGraphConv": ((16, 5), {}, lambda b: [nodes(b)]),
    "DynamicGraphConv": ((16, 5), {}, lambda b: [nodes(b)]),
    "GraphAttention": ((16,), {"num_heads": 2}, lambda b: [nodes(b), torch.rand(b, 5, 5).round()]),
    "GraphAttention v2": ((16,), {"v2": True}, lambda b: [nodes(b), torch.ones(5, 5).tril(-1)]),
    "MultiLevelAttention": (([8, 16], 8), {}, lambda b: [[features(b, 8), features(b, 16, 16)]]),
    "ClassAttention": ((16, 5), {}, lambda b: [features(b)]),
    "LabelGuidedAttention": ((16, 12), {}, lambda b: [features(b), torch.randn(5, 12)]),
    "ClassWiseLinear": ((16, 5), {}, lambda b: [nodes(b)]),
    "CrossAttention": ((16,), {}, lambda b: [torch.randn(1, 4, 16), nodes(b) / 200]),
    "FusedAttention": ((16,), {}, lambda b: [features(b)]),
    "BilinearAttentionPool": ((), {}, lambda b: [features(b), torch.rand(b, 4, 32, 32)]),
    "InterventionalAttention": ((16, 4), {"intervention": "reverse"}, lambda b: [features(b)]),
    "LabelRules": (
        (list("abcdef"),),
        {"implies": {"a": "c", "e": "a", "c": "f"}, "one_of": [["a", "b"], ["c", "d"]]},
        lambda b: [5 * torch.randn(b, 6)],
    ),
}
every_layer = pytest.mark.parametrize("name", LAYERS)


def build(name):
    arguments, options, _ = LAYERS[name]
    return getattr(layers, name.split()[0])(*arguments, **options)


def inputs(name, batch, *to):
    return tree_map(lambda tensor: tensor.to(*to), LAYERS[name][2](batch))


def test_no_layer_is_missing():
    assert {name.split()[0] for name in LAYERS} == set(layers.__all__) - {"prior_bias"}


@every_layer
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float16, True), (torch.bfloat16, True), (torch.float16, False)],
    ids=str,
)
def test_half_precision_is_finite_and_close_to_float64(name, dtype, autocast, device):
    layer = build(name).to(device, dtype).to(torch.float32 if autocast else dtype)
    arguments = inputs(name, 2, device, dtype)
    expected = copy.deepcopy(layer).double()(*tree_map(torch.Tensor.double, arguments))
    first = tree_leaves(arguments)[0].requires_grad_()
    with torch.autocast(device.type, dtype, enabled=autocast), no_host_reads(device):
        actual = tree_leaves(layer(*arguments))[0]
        (actual.float().mean() / 10).backward()
    expected = tree_leaves(expected)[0]
    assert (actual - expected).norm() < (0.01 if dtype == torch.float16 else 0.06) * expected.norm()
    assert all(tensor.grad.isfinite().all() for tensor in (first, *layer.parameters()))


@every_layer
@pytest.mark.slow
def test_compiles_whole_and_runs_on_meta(name):
    torch.compiler.reset()
    layer = build(name).double()
    compiled = torch.compile(layer, backend="eager", fullgraph=True, dynamic=True)
    for batch, stance in [(3, "default"), (7, "fail_on_recompile")]:
        arguments = inputs(name, batch, torch.float64)
        with torch.compiler.set_stance(stance):
            assert_close(compiled(*arguments), layer(*arguments))
    outputs = layer.to("meta")(*inputs(name, 2, "meta", torch.float64))
    assert all(tensor.is_meta for tensor in tree_leaves(outputs))
