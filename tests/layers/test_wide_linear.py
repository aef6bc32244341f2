"""The contract tests use small layers, which never take the convolution's route."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from mlcls.layers._linear import WideLinear


@pytest.fixture(autouse=True)
def on_amd(monkeypatch):
    monkeypatch.setattr("mlcls.layers._linear._ON_AMD", True)


def uses_convolution(layer, inputs):
    with FlopCounterMode(display=False) as counter:
        layer(inputs)
    return torch.ops.aten.convolution in counter.get_flop_counts()["Global"]


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("transposed", [True, False])
def test_values_and_gradients_are_those_of_the_product(bias, transposed):
    layer = WideLinear(1024, 512, bias=bias)
    inputs = torch.randn(4, 1024, 70).mT if transposed else torch.randn(4, 70, 1024)
    leaves = [inputs.requires_grad_(), *layer.parameters()]
    assert uses_convolution(layer, inputs)
    ours = layer(inputs)
    expected = torch.einsum("bkd,cd->bkc", inputs.double(), layer.weight.double())
    expected = (expected + layer.bias if bias else expected).float()
    upstream = torch.randn_like(expected)
    assert ours.is_contiguous()
    assert_close(ours, expected, rtol=1e-5, atol=1e-5)
    gradients = (torch.autograd.grad(output, leaves, upstream) for output in (ours, expected))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_everything_else_keeps_the_product():
    layer, inputs = WideLinear(1024, 512), torch.randn(256, 1024)
    assert not uses_convolution(layer, inputs[:255])
    assert not uses_convolution(WideLinear(1024, 64), inputs)
    with torch.autocast("cpu"):
        assert not uses_convolution(layer, inputs)
    assert not uses_convolution(layer.to("meta"), inputs.to("meta"))


def test_other_cpus_keep_the_product(monkeypatch):
    monkeypatch.setattr("mlcls.layers._linear._ON_AMD", False)
    assert not uses_convolution(WideLinear(1024, 512), torch.randn(256, 1024))


def test_an_export_holds_on_both_sides_of_the_limit():
    layer, inputs = WideLinear(1024, 512), torch.randn(300, 1024)
    rows = ({0: torch.export.Dim("rows")},)
    exported = torch.export.export(layer, (inputs,), dynamic_shapes=rows).module()
    assert_close(exported(inputs[:3]), layer(inputs[:3]))
