"""Every adapter of peft trains, or the model is refused."""

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from mlcls import Classifier, create_model
from tests.backbone.tiny_towers import save_tiny_towers
from tests.backbone.tiny_transformers import FAMILIES, tiny_model

peft = pytest.importorskip("peft")

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2, "img_size": 32}
TIMM = {
    "eva02_tiny_patch14_224": VIT | {"patch_size": 8},
    "beit_base_patch16_224": VIT,
    "vit_small_patch16_dinov3_qkvb": VIT | {"init_values": 1.0},
    "swinv2_tiny_window8_256": {"embed_dim": 8, "depths": (1, 1), "num_heads": (1, 1)}
    | {"img_size": 32},
}


def adapted(model, **options):
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear"} | options)
    model.backbone = peft.get_peft_model(model.backbone.freeze(), config)
    return model.train()


@pytest.mark.parametrize("name", [*TIMM, *(family for family in FAMILIES if family != "resnet")])
def test_every_adapter_trains_and_merges_to_the_same_output(name):
    trunk = timm.create_model(name, **TIMM[name]) if name in TIMM else tiny_model(name)
    with torch.no_grad():  # Swin V2's norms start at zero.
        for parameter in trunk.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model = create_model(trunk, "linear", num_classes=3, img_size=32).eval()
    before = model.backbone(IMAGES)
    assert_close(adapted(model).eval().backbone(IMAGES), before)

    model.train()(IMAGES).logits.square().sum().backward()
    adapters = {key: p for key, p in model.named_parameters() if "lora_B" in key}
    assert [key for key, p in adapters.items() if p.grad is None or not p.grad.any()] == []
    with torch.no_grad():
        for parameter in adapters.values():
            parameter.normal_(std=0.1)
        after = model.eval().backbone(IMAGES)
        assert_close(model.backbone.merge_and_unload()(IMAGES), after, rtol=1e-4, atol=1e-4)


class ReadsWeight(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bypassed = nn.Linear(width, width)

    def forward(self, x):
        return F.linear(x, self.bypassed.weight, self.bypassed.bias)


def bypassing_model():
    trunk = timm.create_model("test_vit")
    trunk.blocks[1].mlp = ReadsWeight(64)
    return create_model(trunk, num_classes=3, img_size=32)


def test_an_adapter_without_a_gradient_is_refused_with_a_way_out():
    model, layer = adapted(bypassing_model()), "model.blocks.1.mlp.bypassed"
    for trunk in (model.backbone, torch.compile(model.backbone, backend=pytest.fail)):
        with pytest.raises(ValueError, match=rf"exclude_modules=\['{layer}'\]"):
            Classifier(trunk, model.head).param_groups(1e-3)
    model = adapted(bypassing_model(), exclude_modules=[layer])
    model(IMAGES).logits.sum().backward()
    assert all(p.grad is not None for group in model.param_groups(1e-3) for p in group["params"])


def test_an_idle_adapter_in_the_head_is_refused():
    backbone = create_model("test_vit", "linear", num_classes=3, pretrained=False).backbone
    head = peft.inject_adapter_in_model(peft.LoraConfig(target_modules="bypassed"), ReadsWeight(64))
    with pytest.raises(ValueError, match="every adapter"):
        Classifier(backbone, head).param_groups(1e-3)


def test_merged_disabled_and_checkpointed_adapters_are_no_fault():
    model = adapted(create_model("test_vit", num_classes=3, img_size=32, pretrained=False))
    with model.backbone.disable_adapter():
        model.param_groups(1e-3)
    model.backbone.merge_adapter()
    model.param_groups(1e-3)
    model.backbone.unmerge_adapter()
    model.set_grad_checkpointing()
    model.param_groups(1e-3)
    model(IMAGES).logits.sum().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)


@pytest.mark.slow
def test_adapters_compile_in_one_graph():
    model = adapted(create_model("test_vit", num_classes=3, img_size=32, pretrained=False))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(IMAGES), model(IMAGES))


@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_adapters_train_under_text_match(family, tmp_path):
    name = save_tiny_towers(tmp_path, family)
    model = adapted(create_model(name, "text_match", class_names=["cat", "dog"], pretrained=True))
    model(IMAGES).logits.sum().backward()
    assert [key for key, p in model.named_parameters() if p.requires_grad and p.grad is None] == []
