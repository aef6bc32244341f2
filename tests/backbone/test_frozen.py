"""What is frozen holds still, and is not random by an oversight."""

import pickle
from copy import deepcopy

import pytest
import timm
import torch
from PIL import Image
from torch import nn

from mlcls import Backbone, Classifier, create_model
from tests.backbone.tiny_transformers import tiny_model

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
refused = lambda: pytest.raises(ValueError, match=r"random weights.*pretrained=True")  # noqa: E731


def new_model(**options):
    return create_model("test_vit", num_classes=3, img_size=32, **options)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules="all-linear", **options)
    model.backbone = peft.get_peft_model(model.backbone, config)
    return model


FREEZING = {
    "freeze": lambda model: model.backbone.freeze(),
    "all but a block": lambda model: model.backbone.freeze(trainable=1),
    "requires_grad_": lambda model: model.backbone.requires_grad_(False),
    "timm's": lambda model: timm.utils.freeze(model.backbone.model),
    "LoRA": with_lora,
}


@pytest.mark.parametrize("way", FREEZING)
def test_freezing_is_refused_only_if_pretrained_was_left_out(way):
    forgotten = new_model()
    forgotten(IMAGES)
    given = create_model(timm.create_model("test_vit"), num_classes=3)
    for model in (forgotten, new_model(pretrained=False), given):
        FREEZING[way](model)
        if model is not forgotten:
            model(IMAGES)
    for _ in range(2):
        with refused():
            forgotten(IMAGES)
    with refused():
        forgotten.encode([Image.new("RGB", (8, 8))], progress=False)
    forgotten.requires_grad_(True)(IMAGES)


def test_a_name_of_transformers_is_guarded_too(tmp_path):
    tiny_model("dinov2").save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    Backbone(f"transformers:{tmp_path}", pretrained=True).freeze()(IMAGES)
    with refused():
        Backbone(f"transformers:{tmp_path}").freeze()(IMAGES)


@pytest.mark.parametrize(
    "derive",
    [
        deepcopy,
        lambda model: pickle.loads(pickle.dumps(model)),
        lambda model: model.double(),
        lambda model: create_model(model.backbone, "csra", num_classes=2, img_size=64),
    ],
    ids=["copy", "pickle", "cast", "new head"],
)
def test_copies_are_refused_until_they_load_weights(derive):
    model = new_model()
    model.backbone.freeze()
    derived = derive(model)
    images = IMAGES.to(next(derived.parameters()))
    with refused():
        derived(images)
    derived.load_state_dict(derived.state_dict())
    derived(images)
    if derived is not model:
        with refused():
            model(IMAGES)


@pytest.mark.parametrize(
    "load",
    [
        lambda model: model.load_state_dict(new_model().state_dict(), assign=True),
        lambda model: model.backbone.load_state_dict(model.backbone.state_dict()),
        lambda model: model.backbone.model.load_state_dict(model.backbone.model.state_dict()),
    ],
    ids=["classifier", "backbone", "inner model"],
)
def test_weights_that_were_loaded_may_be_frozen(load):
    model = new_model()
    model.backbone.freeze()
    model.load_state_dict({"head.bias": torch.zeros(3)}, strict=False)
    with refused():
        model(IMAGES)
    load(model)
    model.backbone.freeze()(IMAGES)


def test_other_signs_that_the_weights_are_meant(tmp_path):
    backbone = Backbone("test_resnet").freeze()
    create_model(backbone, num_classes=2, pretrained=False)(IMAGES)
    Backbone(backbone.model)(IMAGES)
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pt")
    Backbone("test_resnet", checkpoint_path=tmp_path / "weights.pt").freeze()(IMAGES)


def test_the_librarys_own_passes_pass_and_excuse_nothing(tmp_path):
    model = create_model(Backbone("test_resnet").freeze(), num_classes=2, fused_attention=True)
    model.thresholds = torch.zeros(2)
    model.save_pretrained(tmp_path)
    with refused():
        model(IMAGES)
    Classifier.from_pretrained(tmp_path)(IMAGES)
    Classifier.from_pretrained(tmp_path, backbone=model.backbone)(IMAGES)


@pytest.mark.slow
def test_a_compiled_model_is_guarded_in_one_graph():
    torch.compiler.reset()
    model = create_model("test_resnet", num_classes=3)
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    compiled(IMAGES)
    model.backbone.freeze()
    with pytest.raises(Exception, match="random weights"):
        compiled(IMAGES)
    model.load_state_dict(model.state_dict())
    torch.testing.assert_close(compiled(IMAGES), model(IMAGES))


SHAKY = {
    "pos_drop": lambda: timm.create_model("test_vit", pos_drop_rate=0.5),
    "timm's rotary": lambda: timm.create_model(
        "vit_small_patch16_dinov3", embed_dim=24, depth=2, init_values=1.0, rope_rescale_coords=2.0
    ),
    "transformers' rotary": lambda: tiny_model("dinov3"),
}


@pytest.mark.parametrize("name", SHAKY)
@pytest.mark.parametrize("lora", [False, True])
def test_what_comes_before_the_trainable_part_is_still(name, lora):
    model = create_model(SHAKY[name](), num_classes=3, img_size=32)
    assert not model(IMAGES).logits.equal(model(IMAGES).logits)
    model.backbone.freeze(trainable=0 if lora else 1)
    if lora:
        with_lora(model)
    assert model.train()(IMAGES).logits.equal(model(IMAGES).logits)


def test_what_trains_keeps_its_dropout():
    options = {"pretrained": False, "backbone_kwargs": {"proj_drop_rate": 0.5}}
    model = new_model(**options)
    blocks = model.backbone.freeze(trainable=1).train().model.blocks
    assert all(module.training for module in blocks[-1].modules())
    assert not any(module.training for block in blocks[:-1] for module in block.modules())
    model.backbone.freeze()
    modules = with_lora(model, lora_dropout=0.1).train().named_modules()
    modes = [m.training for n, m in modules if "lora_dropout" in n and isinstance(m, nn.Dropout)]
    assert modes == [True] * 24
