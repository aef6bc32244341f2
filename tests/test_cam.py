import copy
import gc
import pickle
import weakref

import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torchvision import models

from mlcls.cam import CAM
from tests.support import no_host_reads

K = 5
VIT = {"img_size": (64, 96), "embed_dim": 24, "depth": 1, "num_heads": 2}
CONVNEXT = {"depths": (1, 1, 1, 1), "dims": (8, 8, 16, 16)}
LEVIT = {"img_size": 128, "depth": (1, 1, 1), "embed_dim": (16, 32, 32), "num_heads": (1, 2, 2)}
HIERA = {"embed_dim": 8, "stages": (1, 1, 1, 1)}
EXACT = {
    "resnet": ("test_resnet", {}),
    "efficientnet": ("test_efficientnet", {}),
    "convnext": ("convnext_atto", CONVNEXT),
    "rms norm": ("convnext_atto", CONVNEXT | {"norm_layer": "rmsnorm"}),
    "simple norm": ("convnext_atto", CONVNEXT | {"norm_layer": "simplenorm"}),
    "eva02": ("eva02_tiny_patch14_224", VIT | {"patch_size": 16}),
    "beit": ("beit_base_patch16_224", VIT),
    "vit with registers": ("test_vit", VIT | {"global_pool": "avg", "reg_tokens": 4}),
    "swin": (
        "swin_tiny_patch4_window7_224",
        {"img_size": (64, 96), "embed_dim": 6, "depths": (1, 1), "num_heads": (1, 2)},
    ),
    "levit, two classifiers behind batch norms": ("levit_128s", LEVIT),
    "hiera": ("hiera_tiny_224", HIERA),
}
INEXACT = {
    "class token": ("test_vit", VIT),
    "class token in the average": (
        "test_vit",
        VIT | {"global_pool": "avg", "pool_include_prefix": True},
    ),
    "attention pooling": ("test_vit", VIT | {"global_pool": "map"}),
    "distilled tokens": ("deit_tiny_distilled_patch16_224", VIT),
    "max": ("test_resnet", {"global_pool": "max"}),
    "average and max": ("test_resnet", {"global_pool": "avgmax"}),
    "side by side": ("test_resnet", {"global_pool": "catavgmax"}),
    "no pooling": ("convnext_atto", CONVNEXT | {"global_pool": ""}),
    "mobilenetv3": ("mobilenetv3_small_050", {}),
    "hidden layer of the same width": ("convnext_atto", CONVNEXT | {"head_hidden_size": 16}),
    "shuffled tokens": ("hiera_tiny_224", HIERA | {"q_pool": 2}),
}


def build(name, options=(), **more):
    """A small model in eval mode, in which no weight or statistic has its trivial initial value."""
    model = timm.create_model(name, **{"num_classes": K, **dict(options), **more})
    with torch.no_grad():
        for key, value in model.state_dict().items():
            if value.is_floating_point():
                value.add_(0.2 * (torch.rand_like if "_var" in key else torch.randn_like)(value))
    return model.eval()


def images_for(model, batch=3):
    size = timm.models.get_model_input_config(model)
    return torch.randn(
        batch, 3, *(size["input_size"][1:] if size["fixed_input_size"] else (64, 96))
    )


def bias_of(model):
    if hasattr(model, "head_dist"):
        return (model.head.linear.bias + model.head_dist.linear.bias) / 2
    return model.get_classifier().bias


@pytest.mark.parametrize("family", EXACT)
def test_the_mean_of_the_maps_gives_the_models_logits_in_both_modes(family):
    model = build(*EXACT[family]).double()
    cam, images = CAM(model), images_for(model).double()
    for training in (False, True):
        logits, maps = cam.train(training)(images)
        assert_close(logits, model(images))
        assert_close(maps.mean((2, 3)) + bias_of(model), logits)
        assert maps.std((2, 3)).min() > 1e-6


BLOCKS = models.convnext.CNBlockConfig
TORCHVISION = {
    "resnet": lambda: models.ResNet(models.resnet.BasicBlock, [1, 1, 1, 1], K),
    "densenet": lambda: models.DenseNet(4, (1, 1), 8, num_classes=K),
    "convnext": lambda: models.ConvNeXt([BLOCKS(8, 16, 1), BLOCKS(16, None, 1)], num_classes=K),
    "swin": lambda: models.SwinTransformer([8, 8], 8, [1, 1], [1, 2], [4, 4], num_classes=K),
    "mobilenet_v2": lambda: models.mobilenet_v2(width_mult=0.1, num_classes=K),
    "shufflenet": lambda: models.ShuffleNetV2([1, 1, 1], [4, 8, 8, 8, 8], K),
    "googlenet": lambda: models.GoogLeNet(K, transform_input=True, init_weights=False),
}


@pytest.mark.parametrize("family", TORCHVISION)
def test_torchvisions_maps_give_its_own_logits(family):
    model, images = TORCHVISION[family](), torch.randn(2, 3, 64, 96)
    with torch.no_grad():  # Otherwise some untrained models give constant maps in eval mode.
        for layer in model.modules():
            layer.momentum = 1.0
        model(images)
    logits, maps = CAM(model.eval())(images)
    *_, classifier = model.modules()
    assert_close(logits, model(images), rtol=1e-4, atol=1e-5)
    assert_close(maps.mean((2, 3)) + classifier.bias, logits, rtol=1e-4, atol=1e-5)
    assert maps.shape[3] == 1.5 * maps.shape[2]
    assert maps.std((2, 3)).min() > 1e-4


@pytest.mark.parametrize(
    "make",
    [
        lambda: models.mobilenet_v3_small(width_mult=0.2, num_classes=K),
        lambda: models.squeezenet1_1(num_classes=K),
        lambda: models.VisionTransformer(224, 32, 1, 1, 8, 8, num_classes=K),
    ],
    ids=["hidden layer", "activation after the classifier", "class token"],
)
def test_torchvisions_other_classifiers_are_refused(make):
    with pytest.raises(ValueError, match="no exact CAM"):
        CAM(make())


def test_a_grey_resnet_of_torchvision_with_a_new_classifier_trains_on_its_maps():
    model = TORCHVISION["resnet"]()
    model.conv1 = nn.Conv2d(1, 64, 7, 2, 3)
    cam, images = CAM(model, detach_weight=True), torch.randn(2, 1, 64, 64)
    model.fc = nn.Linear(512, 2)
    logits, maps = cam(images)
    assert_close(maps.mean((2, 3)) + model.fc.bias, logits)
    maps.square().mean().backward()
    assert model.conv1.weight.grad.any()
    assert model.fc.weight.grad is None


def test_a_resnets_maps_are_weights_times_features():
    model, images = build("test_resnet").double(), torch.randn(2, 3, 64, 96).double()
    expected = F.conv2d(model.forward_features(images), model.fc.weight[..., None, None])
    assert_close(CAM(model)(images).maps, expected)


def test_a_convnexts_maps_follow_the_layer_norm_equation():
    model, images = build(*EXACT["convnext"]), torch.randn(1, 3, 64, 96)
    x, norm, maps = model.forward_features(images)[0], model.head.norm, CAM(model)(images).maps
    s = (x.mean((1, 2)).var(correction=0) + norm.eps).sqrt()
    for h in range(2):
        for w in range(3):
            normed = norm.weight * (x[:, h, w] - x[:, h, w].mean()) / s + norm.bias
            assert_close(maps[0, :, h, w], model.head.fc.weight @ normed)


@pytest.mark.parametrize("family", ["vit with registers", "swin"])
def test_a_change_in_one_place_shows_in_that_cell(family):
    model = build(*EXACT[family])
    for name, parameter in model.named_parameters():
        if "attn.proj" in name:  # without attention, cells do not mix
            nn.init.zeros_(parameter)
    images = torch.randn(1, 3, 64, 96).repeat(2, 1, 1, 1)
    images[1, :, 16:24, 80:88] += 5
    maps = CAM(model)(images).maps
    stride = 64 // maps.shape[2]
    change = (maps[1] - maps[0]).abs().sum(0)
    assert maps.shape[3] == 96 // stride
    assert (change == change.max()).nonzero().tolist() == [[16 // stride, 80 // stride]]


@pytest.mark.parametrize("family", INEXACT)
def test_a_model_without_an_exact_cam_is_refused_even_with_a_zero_classifier(family):
    model = build(*INEXACT[family])
    for name, parameter in model.named_parameters():
        if name.startswith(("head", "fc", "classifier")):
            nn.init.zeros_(parameter)
    with pytest.raises(ValueError, match=r"no exact CAM.*Grad-CAM.*create_model"):
        CAM(model)


def test_a_zero_classifier_is_accepted_and_followed_as_it_learns():
    model, images = build("test_resnet"), torch.randn(2, 3, 64, 64)
    nn.init.zeros_(model.fc.weight)
    cam = CAM(model)
    nn.init.normal_(model.fc.weight)
    assert_close(cam(images).maps.mean((2, 3)) + model.fc.bias, model(images))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh(), nn.Hardtanh(-6, 6)])
def test_an_activation_after_the_pooling_is_refused(activation):
    model = build("test_resnet")
    model.fc = nn.Sequential(activation, model.fc)
    with pytest.raises(ValueError, match="not linear"):
        CAM(model)


def test_a_forward_that_does_more_than_features_and_head_is_refused():
    model = build("test_resnet")
    nn.init.zeros_(model.fc.weight)
    model.register_forward_pre_hook(lambda _, inputs: 255 * inputs[0])
    with pytest.raises(ValueError, match="its forward differs"):
        CAM(model)


def test_what_is_not_a_whole_timm_classifier_is_explained():
    with pytest.raises(ValueError, match="num_classes=0"):
        CAM(build("test_resnet", num_classes=0))
    with pytest.raises(TypeError, match="features_only"):
        CAM(timm.create_model("test_resnet", features_only=True))


@pytest.mark.parametrize(
    ("family", "option"),
    [("resnet", "drop_rate"), ("convnext", "drop_rate"), ("eva02", "patch_drop_rate")],
)
def test_active_dropout_is_refused_but_eval_mode_works(family, option):
    model = build(*EXACT[family], **{option: 0.5}).train()
    cam, images = CAM(model), images_for(model)
    with pytest.raises(RuntimeError, match=f"{option}=0"):
        cam(images)
    assert_close(cam.eval()(images).maps.mean((2, 3)) + bias_of(model), model(images))


def test_training_modes_that_no_map_can_follow_are_refused():
    model = build(*EXACT["levit, two classifiers behind batch norms"]).train()
    synced = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(model))
    with pytest.raises(RuntimeError, match="SyncBatchNorm"):
        CAM(synced)(images_for(model))
    model.set_distilled_training(True)
    with pytest.raises(RuntimeError, match="second output"):
        CAM(model)(images_for(model))


def test_a_new_classifier_is_followed_and_a_new_kind_of_head_is_noticed():
    model, images = build("test_resnet"), torch.randn(2, 3, 64, 64)
    cam = CAM(model)
    model.reset_classifier(3)
    assert_close(cam(images).maps.mean((2, 3)) + model.fc.bias, model(images))
    model.reset_classifier(3, "max")
    with pytest.raises(RuntimeError, match="build a new CAM"):
        cam(images)


def test_wrapping_disturbs_nothing_and_a_call_is_one_ordinary_forward():
    model = build(*EXACT["levit, two classifiers behind batch norms"]).train()
    model.stem.eval().requires_grad_(False)
    twin, images = copy.deepcopy(model), images_for(model)
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    cam = CAM(model)
    assert torch.equal(random_state, torch.get_rng_state())
    assert [m.training for m in model.modules()] == [m.training for m in twin.modules()]
    for now, before, copied in zip(cam.parameters(), parameters, twin.parameters(), strict=True):
        assert now is before
        assert (now.requires_grad, now.grad) == (copied.requires_grad, None)
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    cam(images), twin(images)
    assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)


def test_nothing_is_kept_between_calls():
    cam, images = CAM(build("test_resnet")), torch.randn(1, 3, 64, 64, requires_grad=True)
    cam(images)
    alive = weakref.ref(images)
    del images
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("detach_weight", [False, True])
def test_gradients_reach_the_backbone_and_the_head_only_if_wanted(detach_weight):
    model = build(*EXACT["convnext"])
    logits, maps = CAM(model, detach_weight=detach_weight)(images_for(model))
    maps.square().mean().backward(retain_graph=True)
    assert model.stem[0].weight.grad.any()
    for parameter in (model.head.fc.weight, model.head.norm.weight, model.head.norm.bias):
        assert (parameter.grad is None) == detach_weight
    logits.sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_the_maps_mean_has_the_gradient_of_the_logits():
    model = build(*EXACT["convnext"]).double()
    images = images_for(model).double().requires_grad_()
    logits, maps = CAM(model, detach_weight=True)(images)
    expected = torch.autograd.grad(logits.sum(), images, retain_graph=True)
    assert_close(torch.autograd.grad(maps.mean((2, 3)).sum(), images), expected)


def test_chosen_classes(device):
    cam = CAM(build(*EXACT["convnext"]).to(device))
    images = torch.randn(2, 3, 64, 96, device=device)
    full = cam(images)
    best = full.logits.topk(2).indices
    with no_host_reads(device):
        listed, each = cam(images, [3, 0, 3]), cam(images, best)
    assert_close(listed, (full.logits, full.maps[:, [3, 0, 3]]))
    assert_close(each.maps, torch.stack([full.maps[b, best[b]] for b in range(2)]))


@pytest.mark.parametrize(
    ("classes", "error"),
    [
        ([K], ValueError),
        ([-1], ValueError),
        (["cat"], ValueError),
        (2, ValueError),
        (torch.zeros(3, 1).long(), ValueError),
        (torch.tensor([-1]), RuntimeError),
        (torch.ones(K).bool(), TypeError),
    ],
)
def test_bad_classes_are_explained(classes, error):
    with pytest.raises(error, match="expected classes"):
        CAM(build("test_resnet"))(torch.randn(2, 3, 32, 32), classes)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_features_in_the_hundreds(dtype, device):
    model = build(*EXACT["convnext"]).to(device)
    nn.init.normal_(model.stages[-1].downsample[1].bias, std=400)
    images = torch.randn(2, 3, 64, 96, device=device)
    expected = CAM(copy.deepcopy(model).double())(images.double()).maps.float()
    with torch.autocast(device.type, dtype):
        mixed = CAM(model)(images).maps
    halved = CAM(model.to(dtype))(images.to(dtype)).maps
    halved.square().mean().backward()
    assert model.stem[0].weight.grad.isfinite().all()
    assert_close((mixed, halved), (expected, expected), atol=0.05, rtol=0)


def test_channels_last_meta_inference_mode_copies_and_pickles():
    model, images = build(*EXACT["convnext"]), torch.randn(2, 3, 64, 96)
    with torch.inference_mode():
        cam = CAM(model)
    expected = cam(images)
    assert_close(pickle.loads(pickle.dumps(cam))(images), expected)
    last = copy.deepcopy(cam).to(memory_format=torch.channels_last)
    assert_close(last(images.to(memory_format=torch.channels_last)), expected)
    assert CAM(model.to("meta"))(images.to("meta"), [1, 2]).maps.shape == (2, 2, 2, 3)


@pytest.mark.slow
def test_one_compiled_graph_serves_every_batch_size():
    cam = CAM(build(*EXACT["vit with registers"]))
    compiled = torch.compile(cam, fullgraph=True, backend="aot_eager")
    for batch in (2, 5):
        images = torch.randn(batch, 3, 64, 96)
        torch._dynamo.mark_dynamic(images, 0)
        with torch._dynamo.config.patch(error_on_recompile=batch > 2):
            assert_close(compiled(images, [4, 1]), cam(images, [4, 1]))
