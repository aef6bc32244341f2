"""The default learning rate spares a pretrained transformer, and a stated one is taken as given."""

import pytest
import timm
import torchvision

from mlcls import Classifier, create_head, create_model
from tests.backbone.tiny_transformers import tiny_model

TRUNKS = {
    "timm's ViT": (lambda: timm.create_model("test_vit"), True),
    "timm's Hiera": (
        lambda: timm.create_model("hiera_tiny_224", embed_dim=8, stages=(1,) * 4),
        True,
    ),
    "SigLIP": (lambda: tiny_model("siglip"), True),
    "DINOv2": (lambda: tiny_model("dinov2"), True),
    "timm's ResNet": (lambda: timm.create_model("test_resnet"), False),
    "ConvNeXt": (lambda: tiny_model("convnext"), False),
}


def highest_rate(model, lr, **options):
    groups = model.param_groups(lr, **options)
    assert {group["lr"] for group in groups if group["name"].startswith("head")} == {lr}
    return max(group["lr"] for group in groups if group["name"].startswith("backbone"))


@pytest.mark.parametrize("name", TRUNKS)
def test_only_the_default_of_a_transformer_is_capped(name):
    make, is_transformer = TRUNKS[name]
    model = create_model(make(), "ml_decoder", num_classes=2)  # The head's attention says nothing.
    assert model.backbone.is_transformer == is_transformer
    assert highest_rate(model, 1e-2) == (3e-5 if is_transformer else 1e-3)
    assert highest_rate(model, 1e-2, layer_decay=1) == (3e-5 if is_transformer else 1e-2)
    assert highest_rate(model, 1e-4) == pytest.approx(1e-5)
    assert highest_rate(model, 1e-2, backbone_lr=5e-3) == 5e-3


def test_random_weights_are_not_spared_until_others_are_loaded():
    model = create_model("test_vit", num_classes=2, pretrained=False)
    assert highest_rate(model, 1e-2) == 1e-3
    model.load_state_dict(model.state_dict())
    assert highest_rate(model, 1e-2) == 3e-5


def test_a_transformer_from_elsewhere_is_spared():
    trunk = torchvision.models.SwinTransformer([4, 4], 8, [2], [1], [4, 4]).features
    assert highest_rate(Classifier(trunk, create_head("avg_pool", 8, 2)), 1e-2) == 3e-5
