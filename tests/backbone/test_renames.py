"""Saves outlive the renaming of layers in transformers."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from mlcls import Backbone, Classifier, create_model
from mlcls.backbone._saving import current_weights
from tests.backbone.tiny_transformers import FAMILIES, VIT, tiny_model, transformers
from tests.model.saves import FIXTURES
from tests.model.test_second_release import assert_is_whole

OLD = FIXTURES / "format2_transformers_5.17"
IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_save_under_5_17_predicts_as_it_did_and_saves_again(family, tmp_path):
    expected = load_file(OLD / family / "expected.safetensors")
    assert_is_whole(model := Classifier.from_pretrained(OLD / family), expected)
    model.save_pretrained(tmp_path)
    assert_is_whole(Classifier.from_pretrained(tmp_path), expected)


def test_it_fills_a_given_backbone():
    model = Classifier.from_pretrained(OLD / "dinov2", backbone=Backbone(tiny_model("dinov2")))
    assert_is_whole(model, load_file(OLD / "dinov2" / "expected.safetensors"))


def test_a_layer_that_was_split_in_two(tmp_path):
    """The largest DINOv2 has a gated MLP, whose published layout is that of release 5.17."""
    original = transformers.Dinov2Model(transformers.Dinov2Config(**VIT, use_swiglu_ffn=True))
    original.save_pretrained(tmp_path)
    saved = {f"model.{key}": t for key, t in load_file(tmp_path / "model.safetensors").items()}
    assert any("weights_in" in key for key in saved)
    backbone = Backbone(original, image_mean=0, image_std=1)
    expected = backbone.model.state_dict(prefix="model.")
    assert_close(current_weights(backbone, saved, {}), expected, rtol=0, atol=0)


def test_a_later_releases_gated_layer_opens_in_any_release():
    config = transformers.Dinov2Config(**VIT, use_swiglu_ffn=True)
    backbone = Backbone(transformers.Dinov2Model(config))
    own, later = backbone.state_dict(), {}
    for key, tensor in own.items():
        if "weights_in" in key:
            for name, half in zip(("gate_proj", "up_proj"), tensor.chunk(2), strict=True):
                later[key.replace("weights_in", name)] = half
        else:
            later[key.replace("weights_out", "down_proj")] = tensor
    assert_close(current_weights(backbone, later, {}), own, rtol=0, atol=0)


@pytest.mark.parametrize("lora", [False, True])
def test_the_next_rename(lora, tmp_path, monkeypatch):
    """A later release knows the published names and its own, but not those in between."""
    from transformers import conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    def new_model():
        model = create_model(tiny_model("vit"), num_classes=3, img_size=32).eval()
        if lora:
            peft = pytest.importorskip("peft")
            config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
            model.backbone = peft.get_peft_model(model.backbone, config)
        return model

    saved = new_model()
    saved.save_pretrained(tmp_path)
    later = new_model().backbone
    for mlp in [module for name, module in later.named_modules() if name.endswith(".mlp")]:
        mlp._modules["down"] = vars(mlp)["fc2"] = mlp._modules.pop("fc2")
    steps = conversion_mapping.get_checkpoint_conversion_mapping("ViTModel")
    assert steps[-1].target_patterns == ["mlp.fc2"]
    steps[-1] = WeightRenaming("output.dense", "mlp.down")
    monkeypatch.setitem(conversion_mapping._checkpoint_conversion_mapping_cache, "ViTModel", steps)
    assert_close(Classifier.from_pretrained(tmp_path, backbone=later)(IMAGES), saved(IMAGES))
