"""Backbones keep CUDA's rules, and the package those of MPS."""

from unittest.mock import Mock

import pytest
import timm
import torch
from torch.testing import assert_close

import mlcls
from mlcls import _precision
from tests.backbone.tiny_transformers import tiny_model
from tests.cuda.rules import NONDETERMINISTIC, CudaRules


@pytest.fixture
def deterministic():
    yield lambda: torch.use_deterministic_algorithms(True)
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", ["test_vit", "dinov2", "registers", "vit", "clip", "siglip"])
@pytest.mark.parametrize("size", [(16, 48), (176, 16)], ids=str)
def test_resampled_positions_have_a_deterministic_backward(name, size, device, deterministic):
    trunk = timm.create_model(name) if name == "test_vit" else tiny_model(name)
    backbone, images = mlcls.Backbone(trunk).to(device), torch.randn(2, 3, *size, device=device)

    def step():
        with CudaRules() as rules:
            features = backbone(images)
            gradients = torch.autograd.grad(features[:, 0].sum(), list(backbone.parameters()))
        return rules.broken, [features, *gradients]

    broken, expected = step()
    assert "bicubic" in broken[NONDETERMINISTIC].pop()
    deterministic()
    broken, found = step()
    assert NONDETERMINISTIC not in broken
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.slow
def test_deterministic_resampling_compiles_in_one_graph(deterministic):
    backbone, images = mlcls.Backbone("test_vit", depth=1), torch.randn(2, 3, 32, 48)
    expected = backbone(images)
    deterministic()
    features = torch.compile(backbone, backend="eager", fullgraph=True)(images)
    with CudaRules() as rules:
        features.sum().backward()
    assert NONDETERMINISTIC not in rules.broken
    assert_close(features, expected)


@pytest.mark.parametrize("target", ["cuda", "mps", "cpu"])
def test_only_a_copy_towards_cuda_is_not_waited_for(target):
    _precision.to_device(tensor := Mock(), torch.device(target))
    assert tensor.to.call_args.kwargs == {"non_blocking": target == "cuda"}


def test_an_older_mps_checks_on_the_host(monkeypatch):
    monkeypatch.setattr(_precision, "_MPS_CAN_ASSERT", False)
    condition = Mock(device=torch.device("mps"), cpu=lambda: torch.tensor(False))
    with pytest.raises(RuntimeError, match="the rule"):
        _precision.assert_on_device(condition, "the rule")
