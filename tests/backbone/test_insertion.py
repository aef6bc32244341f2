"""Fused attention in models without residual blocks."""

import pytest
import timm
import torch
from torch import nn
from torch.testing import assert_close
from torchvision.models import vgg

from mlcls import Classifier, create_model, insert_fused_attention
from mlcls.layers import FusedAttention
from tests.backbone.tiny_transformers import tiny_model

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
VGG_19 = [4, 4, "M", 6, 6, "M", *[8] * 4, "M", *[10] * 4, "M", *[12] * 4, "M"]


def places(model):
    found = [name for name, m in model.named_modules() if isinstance(m, FusedAttention)]
    return [name.removesuffix(".fused_attention").removeprefix("backbone.model.") for name in found]


@pytest.fixture
def narrow_vgg(monkeypatch):
    monkeypatch.setitem(timm.models.vgg.cfgs, "vgg19", VGG_19)


def test_vgg_19_gets_it_before_each_pooling(narrow_vgg):
    ends = [3, 8, 17, 26, 35]
    model = create_model("vgg19", num_classes=3, fused_attention=True, img_size=32)
    assert places(model) == [f"features.{end}" for end in ends]

    features = vgg.make_layers(VGG_19)
    expected = IMAGES
    for layer in features:
        expected = layer(expected / 4 if isinstance(layer, nn.MaxPool2d) else expected)
    assert places(insert_fused_attention(features, gate="sigmoid")) == list(map(str, ends))
    assert features(IMAGES).equal(expected)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["vgg19", "test_efficientnet", "densenet", "convnext"])
def test_it_starts_as_the_identity_trains_and_is_saved(name, narrow_vgg, tmp_path):
    if name == "convnext":
        trunk = tiny_model(name)
    elif "densenet" in name:
        trunk = timm.create_model("densenet121", growth_rate=4, block_config=(1, 2, 1))
    else:
        trunk = timm.create_model(name)
    plain = create_model(trunk, num_classes=3, img_size=32).eval()
    model = create_model(trunk, "interventional", num_classes=3, img_size=32, fused_attention=True)
    assert model.eval().backbone(IMAGES).equal(plain.backbone(IMAGES))
    model.backbone(IMAGES).square().sum().backward()
    kernels = [p for key, p in model.named_parameters() if "fused_attention" in key]
    assert len(kernels) >= 6
    assert all(kernel.grad.any() for kernel in kernels)

    for kernel in kernels:
        nn.init.normal_(kernel, std=0.3)
    model.save_pretrained(tmp_path)
    for size in (None, 96):
        loaded = Classifier.from_pretrained(tmp_path, img_size=size)
        assert_close(loaded.backbone(IMAGES), model.backbone(IMAGES), rtol=0, atol=0)


def test_channels_last_stages_are_refused():
    with pytest.raises(ValueError, match="no convolutional blocks or stages"):
        create_model("test_mambaout", num_classes=3, fused_attention=True)
