"""Models of transformers as backbones, against their own outputs."""

import json
import logging
import pickle
from copy import deepcopy

import pytest
import torch
from einops import rearrange
from PIL import Image
from torch.testing import assert_close

from mlcls import Backbone, Classifier, create_model
from tests.backbone.tiny_transformers import FAMILIES, MLP, VIT, tiny_model, transformers
from tests.model.saves import config_of, edit_config, round_trip, strip_metadata

pytestmark = pytest.mark.filterwarnings("error:the .* cannot be rebuilt")
every_family = pytest.mark.parametrize("family", FAMILIES)
SIZE = (32, 48)


def own_output(family, model, images):
    options = {"interpolate_pos_encoding": True} if family in ("vit", "clip", "siglip") else {}
    return model(images, output_hidden_states=True, **options)


def as_map(family, state):
    prefix = FAMILIES[family][2]
    return state if prefix is None else rearrange(state[:, prefix:], "b (h w) d -> b d h w", h=4)


def assert_all_train(model, images):
    model.train()(images).logits.square().sum().backward()
    assert [name for name, weight in model.named_parameters() if weight.grad is None] == []


@every_family
def test_stages_are_the_models_own_on_their_grid(family):
    original, images = tiny_model(family), torch.randn(2, 3, *SIZE)
    single, several = Backbone(original), Backbone(original, num_stages=3)
    own = own_output(family, original, images)
    expected = [as_map(family, state) for state in (*own.hidden_states[1:3], own.last_hidden_state)]
    assert_close(several(images), expected, rtol=0, atol=0)
    assert_close(pickle.loads(pickle.dumps(single))(images), expected[-1], rtol=0, atol=0)
    assert_close(pickle.loads(pickle.dumps(several))(images), expected, rtol=0, atol=0)
    assert several.channels == [stage.shape[1] for stage in expected]
    assert single.stride == SIZE[1] / expected[-1].shape[3]


@every_family
@pytest.mark.parametrize("head", ["avg_pool", "mladg", "linear"])
@pytest.mark.slow
def test_trains_every_parameter_and_saves(family, head, tmp_path, device):
    options = {"width": 8} if head == "mladg" else {}
    model = create_model(tiny_model(family), head, num_classes=3, img_size=SIZE, **options)
    assert_all_train(model.to(device), torch.randn(2, 3, *SIZE, device=device))
    loaded = round_trip(model.cpu(), tmp_path)
    assert (loaded.backbone.mean, loaded.backbone.std) == (model.backbone.mean, model.backbone.std)
    assert "transformers" in config_of(tmp_path)["saved_with"]


@every_family
def test_the_embedding_is_the_models_pooled_output(family):
    original, images = tiny_model(family), torch.randn(2, 3, *SIZE)
    embedding, own = (
        Backbone(original, embedding=True)(images),
        own_output(family, original, images),
    )
    expected = own.last_hidden_state[:, 0] if family == "vit" else own.pooler_output.flatten(1)
    assert_close(embedding, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "cls"),
    [
        ("vit", "ViTForImageClassification"),
        ("convnext", "ConvNextForImageClassification"),
        ("resnet", "ResNetForImageClassification"),
    ],
)
def test_a_linear_probe_equals_the_classifier_that_it_came_from(family, cls):
    original, images = tiny_model(family, cls), torch.randn(2, 3, 32, 32)
    model = create_model(original, "linear", num_classes=2).eval()
    *_, classifier = original.modules()
    model.head.classifier.load_state_dict(classifier.state_dict())
    assert_close(model(images).logits, original(images).logits)


def test_each_family_has_its_usual_statistics():
    means = {
        family: Backbone(tiny_model(family)).mean[0] for family in ("dinov2", "clip", "siglip")
    }
    assert means == {"dinov2": 0.485, "clip": 0.48145466, "siglip": 0.5}


@pytest.mark.parametrize("name", ["CLIP", "Siglip"])
def test_a_name_gives_the_vision_tower_with_its_published_preprocessing(name, tmp_path, caplog):
    text = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 9}
    text |= MLP | {"bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=VIT | MLP)
    both, images = getattr(transformers, f"{name}Model")(config).eval(), torch.randn(1, 3, *SIZE)
    both.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="found no image processor"):
        random = Backbone(f"transformers:{tmp_path}", num_hidden_layers=1)
    assert len(random.model.encoder.layers) == 1

    processor = {"image_mean": [0.1, 0.2, 0.3], "image_std": 0.25, "crop_size": 40, "resample": 2}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    expected = as_map(name.lower(), own_output("clip", both.vision_model, images).last_hidden_state)
    logging.getLogger("transformers").addHandler(caplog.handler)
    by_name = Backbone(f"transformers:{tmp_path}", pretrained=True)
    assert "text_model" not in caplog.text
    type(by_name.model).from_pretrained(tmp_path)
    assert "text_model" in caplog.text
    logging.getLogger("transformers").removeHandler(caplog.handler)
    for backbone in (by_name, Backbone(type(both).from_pretrained(tmp_path))):
        assert_close(backbone(images), expected)
        assert (backbone.mean, backbone.std) == ((0.1, 0.2, 0.3), (0.25,) * 3)
        assert backbone.input_size == (3, 40, 40)
        assert backbone.resizing["interpolation"] == "bilinear"


def test_trained_weights_of_unknown_normalisation_are_refused_with_a_way_out(tmp_path):
    tiny_model("vit").save_pretrained(tmp_path)
    loaded = transformers.AutoModel.from_pretrained(tmp_path)
    for source, options in ((f"transformers:{tmp_path}", {"pretrained": True}), (loaded, {})):
        with pytest.raises(ValueError, match=r"no image processor.*'image_mean': \(0.5"):
            Backbone(source, **options)
        backbone = Backbone(source, **options, image_mean=(0.1, 0.2, 0.3), image_std=0.4)
        assert (backbone.mean, backbone.std) == ((0.1, 0.2, 0.3), (0.4,) * 3)


@pytest.mark.parametrize(
    "stated",
    [
        {"resample": 3},
        {"do_normalize": False},
        {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": [60, 50, 40]},
        {"rescale_factor": 1 / 127.5, "image_mean": [1, 1, 1], "image_std": [1, 1, 1]},
    ],
    ids=str,
)
def test_photos_are_prepared_as_by_the_checkpoints_processor(stated, tmp_path):
    tiny_model("vit").save_pretrained(tmp_path)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}, **stated)
    processor.save_pretrained(tmp_path)
    photo = Image.fromarray(torch.randint(256, (40, 50, 3), dtype=torch.uint8).numpy())
    model = create_model(f"transformers:{tmp_path}", num_classes=2, pretrained=True)
    assert_close(model.transform()(photo), processor(photo, return_tensors="pt").pixel_values[0])


@pytest.mark.parametrize(
    ("processor", "size"),
    [
        ({"size": {"height": 48, "width": 64}, "crop_size": 32, "do_center_crop": False}, (48, 64)),
        ({"size": {"shortest_edge": 48}, "crop_size": {"height": 32, "width": 40}}, (32, 40)),
        ({"size": {"max_height": 48, "max_width": 64}}, (48, 64)),
        ({"size": {"min_pixels": 1024}}, None),
    ],
    ids=str,
)
def test_the_size_is_that_of_the_processors_last_step(processor, size, tmp_path):
    tiny_model("vit").save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(processor))
    if size is None:
        with pytest.raises(ValueError, match="img_size"):
            Backbone(f"transformers:{tmp_path}")
    else:
        assert Backbone(f"transformers:{tmp_path}").input_size[1:] == size
    assert Backbone(f"transformers:{tmp_path}", img_size=16).input_size[1:] == (16, 16)


@pytest.mark.parametrize("head", ["avg_pool", "text_match"])
def test_a_naflex_checkpoint_is_refused_as_such(head, tmp_path):
    transformers.Siglip2Config().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"fixed resolution.*NaFlex"):
        create_model(f"transformers:{tmp_path}", head, class_names=["cat"], pretrained=True)


@pytest.mark.parametrize("cast", ["the original", "the backbone", "its model", "there and back"])
def test_no_cast_rounds_the_rotary_frequencies(cast):
    def frequencies(model):
        return next(buffer for name, buffer in model.named_buffers() if "inv_freq" in name)

    config = transformers.DINOv3ViTConfig(**VIT | MLP | {"hidden_size": 32})
    original = transformers.DINOv3ViTModel(config)
    exact = frequencies(original).clone()
    assert not exact.bfloat16().float().equal(exact)
    backbone = deepcopy(Backbone(original.bfloat16() if cast == "the original" else original))
    if cast != "the original":
        (backbone.model if cast == "its model" else backbone).bfloat16()
    assert backbone(torch.randn(1, 3, *SIZE).bfloat16()).dtype == torch.bfloat16
    if cast == "there and back":
        backbone.float()
    assert_close(frequencies(backbone), exact, rtol=0, atol=0)
    assert frequencies(backbone.to("meta")).is_meta


def test_a_config_cannot_choose_code(tmp_path):
    create_model(tiny_model("dinov2"), num_classes=2).save_pretrained(tmp_path)
    strip_metadata(tmp_path)
    for key in ("attn_implementation", "_attn_implementation", "auto_map"):
        edit_config(tmp_path, "backbone", "options", key, value="someone/kernel")
    config = Classifier.from_pretrained(tmp_path).backbone.model.config
    assert config._attn_implementation == "sdpa"
    assert not hasattr(config, "auto_map")
    edit_config(tmp_path, "backbone", "name", value="transformers:someone/model")
    with pytest.raises(ValueError, match="expected a model of type"):
        Classifier.from_pretrained(tmp_path)


def test_another_size_and_another_head(tmp_path):
    create_model(tiny_model("siglip"), num_classes=2).save_pretrained(tmp_path)
    larger = Classifier.from_pretrained(tmp_path, img_size=64)
    assert larger(torch.randn(1, *larger.backbone.input_size)).maps.shape == (1, 2, 8, 8)
    with pytest.raises(ValueError, match="took them out"):
        create_model(larger.backbone, "linear", num_classes=2)


@pytest.mark.slow
@pytest.mark.parametrize("head", ["avg_pool", "mladg"])
def test_compiles_whole_and_exports(head):
    model = create_model(tiny_model("dinov2"), head, num_classes=2).logits_only().eval()
    images = torch.randn(2, 3, *SIZE)
    assert_close(torch.compile(model, backend="eager", fullgraph=True)(images), model(images))
    assert_close(torch.export.export(model, (images,)).module()(images), model(images))


def test_refuses_other_models_options_and_missing_weights(tmp_path):
    config = transformers.SwinConfig(embed_dim=4, depths=[1], num_heads=[1])
    with pytest.raises(ValueError, match="got 'swin'"):
        Backbone(transformers.SwinModel(config))
    tiny_model("dinov2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="for one of transformers, pass 'transformers:"):
        Backbone(f"local-dir:{tmp_path}")
    with pytest.raises(TypeError, match=r"options of Dinov2Config.*in_chans"):
        Backbone(f"transformers:{tmp_path}", in_chans=1)
    with pytest.raises(ValueError, match=r"lacks \['encoder.layer.3"):
        Backbone(f"transformers:{tmp_path}", pretrained=True, num_hidden_layers=4)
    with pytest.raises(ValueError, match="have other shapes"):
        Backbone(f"transformers:{tmp_path}", pretrained=True, mlp_ratio=2)
