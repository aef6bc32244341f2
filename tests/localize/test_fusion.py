from typing import NamedTuple

import pytest
import timm
import timm.utils
import torch
import torch.distributed as dist
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import mlcls
from mlcls.localize import class_maps
from tests.support import no_host_reads, randomised


class Output(NamedTuple):
    maps: torch.Tensor


class Mapper(nn.Module):
    """Gives any function of the images as its maps, and records the sizes that it saw."""

    def __init__(self, function):
        super().__init__()
        self.function, self.sizes = function, []

    def forward(self, images):
        self.sizes.append(tuple(images.shape[2:]))
        return Output(self.function(images))


def classifier(head="avg_pool", num_classes=5, **options):
    trunk = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.Conv2d(8, 8, 3, padding=1))
    return mlcls.Classifier(trunk, mlcls.create_head(head, 8, num_classes, **options))


def test_the_formula():
    model, images = randomised(classifier()).eval(), torch.randn(2, 3, 16, 24).double()
    total = 0
    for size in [(8, 12), (16, 24), (32, 48)]:
        view = F.interpolate(images, size, mode="bilinear", antialias=True)
        for maps in model(view).maps, model(view.flip(3)).maps.flip(3):
            total = total + F.interpolate(maps, (16, 24), mode="bilinear").clamp(min=0)
    fused = class_maps(model, images, scales=(0.5, 1, 2))
    for got, one in zip(fused.flatten(0, 1), total.flatten(0, 1), strict=True):
        torch.testing.assert_close(got, (one - one.min()) / ((one.max() - one.min()) or 1))
    assert fused.any()
    assert not fused.requires_grad


@given(st.integers(1, 30), st.integers(1, 30), st.floats(0.1, 3), st.integers(0, 99))
def test_maps_fill_the_unit_range_and_mirror_with_the_image(height, width, scale, seed):
    torch.manual_seed(seed)
    model = Mapper(nn.Conv2d(3, 2, 3, 2, 1).double())
    images = torch.randn(1, 3, height, width).double()
    maps = class_maps(model, images, scales=[1, scale])
    assert maps.shape == (1, 2, height, width)
    assert (maps.amin((2, 3)) == 0).all()
    assert set(maps.amax((2, 3)).flatten().tolist()) <= {0, 1}
    torch.testing.assert_close(class_maps(model, images.flip(3), scales=[1, scale]), maps.flip(3))


@pytest.mark.parametrize("value", [0.0, -2.0, 0.3, 1234.567])
def test_a_flat_map_becomes_zero_whatever_resizing_rounds(value):
    model = Mapper(lambda images: torch.full((len(images), 1, 7, 7), value))
    assert not class_maps(model, torch.rand(1, 3, 45, 61)).any()


def test_a_negative_map_becomes_zero_and_an_offset_comes_off():
    images, once = torch.rand(1, 3, 8, 8), {"scales": [1], "flip": False}
    assert not class_maps(Mapper(lambda x: x - 2), images, **once).any()
    plain, raised = (class_maps(Mapper(f), images, **once) for f in (torch.clone, lambda x: x + 50))
    torch.testing.assert_close(raised, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_chosen_classes_are_rows_of_all(wrapped):
    model = mlcls.CAM(timm.create_model("test_resnet", num_classes=5)) if wrapped else classifier()
    images = torch.randn(2, 3, 64, 64)
    everything = class_maps(model, images)
    torch.testing.assert_close(class_maps(model, images, classes=[4, 1]), everything[:, [4, 1]])
    own = class_maps(model, images, classes=torch.tensor([[0], [3]]))
    torch.testing.assert_close(own[:, 0], everything[[0, 1], [0, 3]])
    for none in [], torch.zeros(0, dtype=torch.int64):
        assert class_maps(model, images, classes=none).shape == (2, 0, 64, 64)


def test_only_the_chosen_classes_are_enlarged():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.size = max(self.size, result.numel() if torch.is_tensor(result) else 0)
            return result

    model = classifier(num_classes=500)
    with Largest() as largest:
        class_maps(model, torch.randn(1, 3, 32, 32), classes=[3], scales=[1])
    assert largest.size == 500 * 8 * 8


@pytest.mark.parametrize("head", ["ml_decoder", "query2label"])
def test_a_decoder_gives_its_attention(head):
    model, images = classifier(head, width=16).eval(), torch.randn(1, 3, 16, 16)
    attention = Mapper(lambda view: model.head.attention_maps(model.backbone(view)))
    maps = class_maps(model, images)
    assert maps.max() == 1
    torch.testing.assert_close(maps, class_maps(attention, images))


def test_views_are_whole_patches():
    model = Mapper(nn.Conv2d(3, 2, 14, 14))
    class_maps(model, torch.randn(1, 3, 56, 84), scales=[0.01, 0.7], flip=False)
    assert model.sizes[-2:] == [(14, 14), (42, 56)]


def test_a_vision_transformer_takes_any_scale():
    model = mlcls.create_model("test_vit", num_classes=2)
    assert class_maps(model, torch.randn(1, 3, 64, 96), scales=[0.3, 1.1]).shape == (1, 2, 64, 96)


def test_a_model_of_one_size_is_resampled_for_each_view():
    options = {"global_pool": "avg", "img_size": 32, "num_classes": 2}
    fixed, free = (
        timm.create_model("test_vit", dynamic_img_size=d, **options) for d in (False, True)
    )
    free.load_state_dict(fixed.state_dict())
    images = torch.randn(1, 3, 32, 32)
    torch.testing.assert_close(
        *(class_maps(mlcls.CAM(model), images) for model in (fixed, free)), atol=1e-3, rtol=0
    )


def test_a_scale_at_which_a_model_cannot_run_is_left_out():
    model, images = Mapper(torch.clone), torch.rand(1, 3, 8, 8)
    model.pretrained_cfg = {"input_size": (3, 8, 8), "fixed_input_size": True}
    assert torch.equal(class_maps(model, images), class_maps(model, images, scales=[1]))
    with pytest.raises(ValueError, match=r"scales=\[1\]"):
        class_maps(model, images, scales=[1.5])


def test_a_training_model_is_left_as_it_was():
    model, images = classifier(dropout=0.5).train(), torch.randn(2, 3, 16, 16)
    maps = class_maps(model, images)
    assert all(module.training for module in model.modules())
    assert model.backbone[1].num_batches_tracked == 0
    assert torch.equal(maps, class_maps(model.eval(), images))


def test_half_precision_gives_float32_on_the_device(device):
    model, images = classifier().to(device), torch.randn(2, 3, 16, 16, device=device)
    with no_host_reads(device), torch.autocast(device.type, torch.bfloat16):
        maps = class_maps(model, images)
    assert (maps.dtype, maps.device) == (torch.float32, images.device)
    assert (maps - class_maps(model, images)).abs().mean() < 0.02


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scales": []}, "list of factors"),
        ({"scales": 1.5}, "list of factors"),
        ({"scales": [0]}, "list of factors"),
        ({"scales": [224, 448]}, "sizes in pixels"),
        ({"classes": [5]}, "^expected classes to be indices from 0 to 4"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        class_maps(classifier(), torch.randn(1, 3, 16, 16), **options)


def test_bad_models_and_images():
    images = torch.rand(1, 3, 16, 16)
    with pytest.raises(TypeError, match=r"mlcls\.CAM"):
        class_maps(classifier().logits_only(), images)
    with pytest.raises(TypeError, match="a model and then its images"):
        class_maps(images, classifier())
    with pytest.raises(TypeError, match="float images"):
        class_maps(classifier(), images.byte())


def test_add_gcn_has_maps_even_where_all_its_scores_are_negative():
    model = mlcls.Classifier(nn.Identity(), randomised(mlcls.create_head("add_gcn", 3, 2))).eval()
    model.head.map_bias.data -= 100
    images = torch.randn(2, 3, 5, 7, dtype=torch.float64)
    raw = model(images).maps.detach()
    assert raw.max() < 0
    lifted = raw - raw.amin((2, 3), keepdim=True)
    expected = lifted / lifted.amax((2, 3), keepdim=True)
    torch.testing.assert_close(class_maps(model, images, scales=[1], flip=False), expected)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize("head", ["add_gcn", "ml_decoder"])
def test_wrappers_change_no_map(head, process_group):
    model, images = randomised(classifier(head)), torch.randn(2, 3, 16, 16).double()
    if head == "add_gcn":
        model.head.map_bias.data -= 1000
    expected = class_maps(model, images)
    assert (expected.amax((2, 3)) == 1).all()
    wrapped = [
        nn.parallel.DistributedDataParallel(torch.compile(model, backend="eager")),
        torch.compile(torch.optim.swa_utils.AveragedModel(model), backend="eager"),
        timm.utils.ModelEmaV3(model),
        *([] if torch.cuda.is_available() else [nn.DataParallel(model)]),
        *([nn.Sequential(model)] if head == "add_gcn" else []),
    ]
    for wrapper in wrapped:
        torch.testing.assert_close(class_maps(wrapper, images), expected)
