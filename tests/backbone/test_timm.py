from copy import deepcopy

import pytest
import timm
import torch
from einops import rearrange
from PIL import Image
from torch import nn
from torch.testing import assert_close

from mlcls import CAM, Backbone, create_model
from mlcls.backbone import at_size
from tests.support import no_host_reads

SIZE = (64, 96)
TINY_VIT = {"embed_dim": 24, "depth": 2, "num_heads": 2, "img_size": SIZE}
TINY_SWIN = {"embed_dim": 8, "depths": (1, 1, 1, 1), "num_heads": (1, 1, 1, 1), "img_size": SIZE}


def unchanged(features):
    return features


def channels_last(features):
    return rearrange(features, "b h w d -> b d h w")


def tokens(prefix, height):
    return lambda features: rearrange(features[:, prefix:], "b (h w) d -> b d h w", h=height)


# For each family: timm's options, how its `forward_features` is laid out, and the map's shape.
FAMILIES = {
    "test_resnet": ({}, unchanged, (96, 2, 3)),
    "efficientnet_b0": ({}, unchanged, (1280, 2, 3)),
    "fastvit_t8": ({}, unchanged, (768, 2, 3)),
    "hrnet_w18_small": ({}, unchanged, (2048, 2, 3)),
    "mobilenetv4_conv_small": ({}, unchanged, (960, 2, 3)),
    "test_convnext": ({}, unchanged, (64, 2, 3)),
    "swin_tiny_patch4_window7_224": (TINY_SWIN, channels_last, (64, 2, 3)),
    "test_mambaout": ({}, channels_last, (64, 2, 3)),
    "deit_tiny_distilled_patch16_224": (TINY_VIT, tokens(2, 4), (24, 4, 6)),
    "vit_small_patch14_reg4_dinov2": (TINY_VIT | {"patch_size": 16}, tokens(5, 4), (24, 4, 6)),
    "eva02_tiny_patch14_224": (TINY_VIT | {"patch_size": 8}, tokens(1, 8), (24, 8, 12)),
    "vit_tiny_r_s16_p8_224": (TINY_VIT, tokens(1, 2), (24, 2, 3)),
}


def assert_all_get_gradients(backbone, maps):
    sum(stage.square().mean() for stage in maps).backward()
    assert [name for name, weight in backbone.named_parameters() if weight.grad is None] == []


@pytest.mark.parametrize("name", FAMILIES)
def test_gives_the_final_map_and_trains_every_parameter(name):
    options, to_map, shape = FAMILIES[name]
    model = timm.create_model(name, **options)
    backbone = Backbone(model, img_size=SIZE)
    images = torch.randn(2, 3, *SIZE)
    with torch.random.fork_rng(devices=[]):  # the same stochastic depth for both
        features = backbone(images)
    assert features.shape[1:] == shape
    assert backbone.channels == shape[0]
    assert_close(features, to_map(model.forward_features(images)), rtol=0, atol=0)
    assert_all_get_gradients(backbone, [features])


def test_layout_is_not_guessed_from_the_shape():
    options = TINY_SWIN | {"embed_dim": 1, "img_size": 256}
    model = timm.create_model("swin_tiny_patch4_window7_224", **options).eval()
    model.layers[-1].downsample.norm.bias.data.normal_()
    images = torch.randn(1, 3, 256, 256)
    expected = model.forward_features(images)
    assert expected.shape == (1, 8, 8, 8)
    assert torch.equal(Backbone(model)(images), channels_last(expected))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pit_ti_224", {"depth": (1, 1, 1), "img_size": SIZE}),
        ("crossvit_tiny_240", {"depth": [[1, 1, 0]] * 2, "embed_dim": [12, 24]}),
    ],
)
def test_models_that_end_in_no_map_survive_unfreezing(name, options):
    backbone = Backbone(name, **options).requires_grad_(False).requires_grad_(True)
    features = backbone(torch.randn(2, *backbone.input_size))
    assert features.shape[1] == backbone.channels
    assert min(features.shape[2:]) > 1
    assert_all_get_gradients(backbone, [features])


def test_the_classifier_takes_no_memory():
    backbone = Backbone(timm.create_model("test_convnext"))
    assert not [key for key in backbone.state_dict() if "head" in key]


def test_stages_run_from_shallow_to_the_final_map():
    model = timm.create_model("test_efficientnet").eval()
    backbone, images = Backbone(model, num_stages=3), torch.randn(2, 3, *SIZE)
    maps = backbone(images)
    assert [stage.shape[2:] for stage in maps] == [(8, 12), (4, 6), (2, 3)]
    assert [stage.shape[1] for stage in maps] == backbone.channels
    assert_close(maps[:2], model.forward_intermediates(images)[1][-3:-1])
    assert_close(maps[2], model.forward_features(images))
    assert_all_get_gradients(backbone, maps)


def test_stages_of_a_vit_are_evenly_spaced():
    model = timm.create_model("test_vit", img_size=SIZE).eval()
    images = torch.randn(2, 3, *SIZE)
    final, blocks = model.forward_intermediates(images)
    assert len(blocks) == 6
    expected = [blocks[1], blocks[3], tokens(1, 4)(final)]
    assert_close(Backbone(model, num_stages=3)(images), expected)


@pytest.mark.parametrize(("name", "count"), [("test_convnext", 4), ("test_vit", 6)])
def test_a_model_gives_the_stages_it_has(name, count):
    backbone = Backbone(name, num_stages=20)
    assert len(backbone.channels) == len(backbone(torch.randn(1, 3, *SIZE))) == count


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_grey_non_square_input(name):
    backbone = Backbone(name, img_size=SIZE, in_chans=1)
    assert backbone.input_size == (1, *SIZE)
    assert len(backbone.mean) == len(backbone.std) == 1
    height, width = backbone(torch.randn(2, 1, *SIZE)).shape[2:]
    assert 3 * height == 2 * width


def test_normalisation_follows_the_weights_and_the_channels():
    backbone = Backbone("resnet10t")
    assert (backbone.mean, backbone.std) == ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert backbone.input_size == (3, 176, 176)
    assert Backbone("resnet10t", in_chans=1).mean == pytest.approx((0.449,))
    assert Backbone("resnet10t", in_chans=4).std == (0.229, 0.224, 0.225, 0.229)
    assert Backbone("test_vit").mean == (0.5, 0.5, 0.5)


@pytest.mark.parametrize("name", ["deit_tiny_patch16_224", "swin_tiny_patch4_window7_224"])
def test_another_size_works_or_names_img_size(name):
    model = timm.create_model(name, **(TINY_SWIN if "swin" in name else TINY_VIT))
    images = torch.randn(1, 3, 128, 64)
    with pytest.raises(ValueError, match=r"img_size=\(128, 64\)"):
        Backbone(model)(images)
    height, width = Backbone(model, img_size=(128, 64))(images).shape[2:]
    assert height == 2 * width
    assert model.patch_embed.img_size == SIZE


def test_a_dynamic_vit_follows_the_image():
    backbone = Backbone("deit_tiny_patch16_224", dynamic_img_size=True, **TINY_VIT)
    assert backbone(torch.randn(1, 3, 32, 80)).shape == (1, 24, 2, 5)


def test_running_out_of_memory_is_not_blamed_on_the_size():
    def fail(*_):
        raise torch.OutOfMemoryError

    backbone = Backbone("test_resnet")
    backbone.model.layer1.register_forward_hook(fail)
    with pytest.raises(torch.OutOfMemoryError):
        backbone(torch.randn(1, 3, *SIZE))


def test_other_errors_are_not_blamed_on_the_size():
    def fail(module, *_):
        if module.training or always:
            raise RuntimeError("unrelated")

    model, images = timm.create_model("test_resnet"), torch.randn(2, 3, *SIZE)
    backbone, always = Backbone(model), True
    with pytest.raises(RuntimeError, match="type"):
        backbone(images.double())
    model.layer1.register_forward_hook(fail)
    with pytest.raises(RuntimeError, match=r"^unrelated$"):
        Backbone(model)
    backbone.model.layer1.register_forward_hook(fail)
    for always in (True, False):  # noqa: B007
        with pytest.raises(RuntimeError, match=r"^unrelated$"):
            backbone(images)
    with pytest.raises(AssertionError, match="num_heads"):
        Backbone("vit_tiny_patch16_224", img_size=32, depth=1, num_heads=5)


@pytest.mark.parametrize("name", [name for name in FAMILIES if "img_size" in FAMILIES[name][0]])
def test_a_fixed_size_model_can_look_at_another_size(name):
    model = create_model(timm.create_model(name, **FAMILIES[name][0]), num_classes=3)
    before, images = deepcopy(model.state_dict()), torch.randn(2, 3, 96, 160)
    twin = at_size(model, (96, 160))
    resized = Backbone(model.backbone.model, img_size=(96, 160)).eval()
    assert_close(twin(images), model.head(resized(images)))
    assert twin.head.bias is model.head.bias
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert model(torch.randn(2, 3, *SIZE)).maps.shape[2:] == FAMILIES[name][2][1:]
    assert at_size(model, SIZE) is model


def test_other_models_look_at_another_size_as_they_are_or_not_at_all():
    for model in (Backbone("test_resnet"), Backbone("test_vit"), nn.Conv2d(3, 3, 1)):
        assert at_size(model, (96, 160)) is model
    mixer = timm.create_model("gmixer_12_224", img_size=32)
    assert at_size(Backbone(mixer), (96, 96)) is None
    assert at_size(Backbone("test_vit"), (70, 70)) is None  # It needs whole patches.
    cam = CAM(timm.create_model("swin_tiny_patch4_window7_224", num_classes=3, **TINY_SWIN))
    assert at_size(cam, (96, 160))(torch.randn(1, 3, 96, 160)).maps.shape == (1, 3, 3, 5)


def test_photos_are_resized_as_the_checkpoints_were():
    for name, interpolation in (("resnet18.a1_in1k", "bicubic"), ("resnet18.tv_in1k", "bilinear")):
        assert Backbone(name, img_size=32).resizing["interpolation"] == interpolation


def test_an_existing_model_is_copied_as_it_is():
    model = timm.create_model("test_resnet", drop_path_rate=0.5).double()
    model.layer1.eval().requires_grad_(False)
    before, random_state = deepcopy(model.state_dict()), torch.get_rng_state()
    backbone = Backbone(model)

    assert torch.equal(torch.get_rng_state(), random_state)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    kept = {key: value for key, value in before.items() if not key.startswith("fc.")}
    assert_close(backbone.model.state_dict(), kept, rtol=0, atol=0)
    for name, module in backbone.model.named_modules():
        assert module.training != name.startswith("layer1")
        assert not module._forward_pre_hooks
    for name, weight in backbone.model.named_parameters():
        assert weight.requires_grad != name.startswith("layer1")
        assert weight.grad is None
        assert weight.data_ptr() != model.get_parameter(name).data_ptr()


def test_the_trial_run_leaves_no_cache():
    backbone = Backbone(timm.create_model("levit_128s", img_size=64, depth=(1, 1, 1)).eval())
    caches = [m.attention_bias_cache for m in backbone.modules() if hasattr(m, "attention_biases")]
    assert caches
    assert not any(caches)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_building_without_autograd_keeps_the_parameters(mode):
    with mode():
        backbone = Backbone("test_resnet")
    assert len(list(backbone.parameters())) == len(list(Backbone("test_resnet").parameters())) > 0
    assert_all_get_gradients(backbone, [backbone(torch.randn(2, 3, *SIZE))])


def test_reentrant_checkpointing_hides_no_parameter(monkeypatch):
    monkeypatch.setattr(timm.layers.config, "_USE_REENTRANT_CKPT", True)
    model = timm.create_model("test_vit", num_classes=0)
    model.set_grad_checkpointing()
    backbone = Backbone(model)
    assert backbone.model.grad_checkpointing
    assert len(list(backbone.parameters())) == len(list(model.parameters()))


def test_loads_a_checkpoint_that_has_a_classifier(tmp_path):
    model = timm.create_model("test_resnet")
    torch.save(model.state_dict(), tmp_path / "weights.pt")
    backbone = Backbone("test_resnet", checkpoint_path=tmp_path / "weights.pt")
    assert torch.equal(backbone.model.bn1.weight, model.bn1.weight)
    assert torch.equal(backbone.model.layer4[0].conv1.weight, model.layer4[0].conv1.weight)


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_follows_the_device_without_host_reads(name, device):
    backbone = Backbone(timm.create_model(name).to(device))
    images = torch.randn(2, 3, *SIZE, device=device)
    with no_host_reads(device):
        features = backbone(images)
    reordered = backbone(images.contiguous(memory_format=torch.channels_last))
    assert_close(reordered, features, rtol=1e-2, atol=1e-2)


def test_builds_and_runs_on_the_meta_device():
    with torch.device("meta"):
        features = Backbone("test_vit")(torch.empty(2, 3, *SIZE))
    assert features.is_meta
    assert features.shape == (2, 64, 4, 6)


@pytest.mark.slow
def test_compiles_and_exports_with_a_dynamic_batch():
    backbone = Backbone("deit_tiny_distilled_patch16_224", num_stages=2, **TINY_VIT).eval()
    example, images = torch.randn(2, 3, *SIZE), torch.randn(5, 3, *SIZE)
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(backbone, (example,), dynamic_shapes=shapes).module()
    assert_close(exported(images), backbone(images))
    compiled = torch.compile(backbone, backend="aot_eager", fullgraph=True)
    assert_close(compiled(images), backbone(images))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("resnet_18", {}, "did you mean 'resnet18'"),
        ("test_resnet", {"features_only": True}, "out_indices chooses"),
        ("test_resnet", {"num_classes": 5}, "no classifier"),
        ("test_resnet", {"num_stages": 0}, "num_stages to be a positive integer"),
        ("test_resnet", {"img_size": (3, 64, 64)}, r"\(height, width\)"),
        ("test_resnet", {"img_size": 64.5}, "img_size to be a positive integer"),
        ("test_resnet", {"out_indices": (3, 5)}, "from 0 to 4"),
        ("test_resnet", {"out_indices": (3, 2)}, "rising numbers"),
        ("test_resnet", {"out_indices": 3}, "pass num_stages"),
        ("test_resnet", {"out_indices": [4], "embedding": True}, "either an embedding"),
        ("test_vit", {"img_size": 70}, "choose another img_size"),
        ("mvitv2_tiny", {"img_size": SIZE}, "choose another img_size"),
        ("test_vit", {"patch_drop_rate": 0.5}, "holes in the feature map"),
        ("hiera_tiny_224", {"embed_dim": 8, "stages": (1, 1, 1, 1), "q_pool": 2}, "image order"),
    ],
)
def test_refuses_bad_options(name, options, message):
    with pytest.raises(ValueError, match=message):
        Backbone(name, **options)


def test_refuses_what_it_cannot_wrap():
    with pytest.raises(ValueError, match="already built"):
        Backbone(timm.create_model("test_resnet"), pretrained=True)
    with pytest.raises(TypeError, match=r"Classifier\(trunk"):
        Backbone(nn.Conv2d(3, 8, 1))
    with pytest.raises(ValueError, match=r"\(B, 3, H, W\), got \(2, 64, 64, 3\)"):
        Backbone("test_resnet")(torch.zeros(2, 64, 64, 3))


@pytest.mark.parametrize("name", FAMILIES)
def test_stride_is_the_side_of_a_cell(name):
    options, _, (_, _, columns) = FAMILIES[name]
    assert Backbone(name, **options | {"img_size": SIZE}).stride == SIZE[1] / columns


@pytest.mark.parametrize("name", ["eva02_tiny_patch14_224", "swin_tiny_patch4_window7_224"])
def test_locate_with_default_options_looks_at_two_scales(name):
    pytest.importorskip("scipy")
    trunk, sizes = timm.create_model(name, **FAMILIES[name][0]), set()
    model = create_model(trunk, num_classes=2, prior=0.9)
    model.backbone.register_forward_pre_hook(lambda _, inputs: sizes.add(inputs[0].shape[2]))
    assert model.locate([Image.effect_noise((50, 40), 60)], progress=False)[0]["names"]
    assert sizes == {64, 96}
