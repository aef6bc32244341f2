"""Whatever timm gives takes a head: a whole model, `features_only`, or stages by their numbers."""

from copy import deepcopy

import pytest
import timm
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

from mlcls import Backbone, Classifier, create_head, create_model
from tests.backbone.test_timm import SIZE, TINY_SWIN, assert_all_get_gradients, channels_last
from tests.backbone.tiny_transformers import tiny_model
from tests.model.saves import round_trip

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
MODELS = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_vit": {"img_size": SIZE},
    "swin_tiny_patch4_window7_224": TINY_SWIN,
}
IMAGES = torch.randn(2, 3, *SIZE, generator=torch.Generator().manual_seed(0))
MLADG = {"width": 8, "node_width": 8, "num_heads": 2}


def seeded(name, **options):
    torch.manual_seed(0)
    return timm.create_model(name, **MODELS[name], **options).eval()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("indices", [(1, 2), (1, -2, -1)], ids=str)
def test_stages_are_those_of_features_only_and_are_saved(name, indices, tmp_path):
    whole, features = seeded(name), seeded(name, features_only=True, out_indices=indices)
    same = {key.replace(".", "_"): t for key, t in whole.state_dict().items()}
    features.load_state_dict(
        {k: same[k.removeprefix("model.").replace(".", "_")] for k in features.state_dict()}
    )
    expected = [channels_last(t) if "swin" in name else t for t in features(IMAGES)]
    for backbone in Backbone(features), Backbone(whole, out_indices=indices):
        assert_close(backbone(IMAGES), expected, rtol=0, atol=0)
        assert backbone.channels == features.feature_info.channels()
        assert backbone.stride == SIZE[1] / expected[-1].shape[3]
        assert_all_get_gradients(backbone, backbone(IMAGES))
        trains = [p.requires_grad for p in backbone.freeze(trainable=1).parameters()]
        assert (trains[0], trains[-1]) == (False, True)
        backbone.set_grad_checkpointing()
        model = create_model(backbone, "mladg", num_classes=2, img_size=SIZE, **MLADG)
        assert_close(round_trip(model, tmp_path).backbone(IMAGES), expected)


def test_a_head_gets_all_named_stages_or_the_last(tmp_path):
    def build(head, source="test_resnet", **options):
        return create_model(source, head, num_classes=2, **options)

    named = {"backbone_kwargs": {"out_indices": (0, 1, 2, 3)}}
    features = seeded("test_resnet", features_only=True)
    widths = features.feature_info.channels()
    model = build("mladg", **named, **MLADG)
    assert model.backbone.channels == widths[:4]
    assert build("avg_pool", **named).backbone.channels == widths[3]
    assert build("avg_pool", model.backbone).backbone.channels == widths[3]
    assert build("mladg", features, **MLADG).backbone.channels == widths
    assert build("avg_pool", features).backbone.channels == widths[4]
    model.save_pretrained(tmp_path)
    assert Classifier.from_pretrained(tmp_path, img_size=64).backbone.out_indices == (0, 1, 2, 3)
    with pytest.raises(ValueError, match="took them out"):
        Backbone(model.backbone.model)
    with pytest.raises(ValueError, match="already built"):
        Backbone(features, out_indices=[1])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("options", [{}, {"num_classes": 0, "global_pool": ""}], ids=str)
def test_a_classifier_trains_the_callers_own_model(name, options, tmp_path):
    trunk = seeded(name, **options)
    expected = Backbone(trunk)(IMAGES)
    model = Classifier(trunk, head := create_head("csra", trunk.num_features, 3)).eval()
    assert model.backbone.model is trunk
    assert_close(model(IMAGES), head(expected))
    assert model.transform()(Image.new("RGB", (9, 9))).shape == model.backbone.input_size
    model.backbone.freeze(trainable=1)
    model.train()(IMAGES).logits.sum().backward()
    assert {p.grad is None for p in trunk.parameters()} == {True, False}
    assert all(p.requires_grad == (p.grad is not None) for p in model.parameters())
    model.save_pretrained(tmp_path)
    for given in (None, timm.create_model(name, **MODELS[name], **options)):
        assert_close(
            Classifier.from_pretrained(tmp_path, backbone=given)(IMAGES), model.eval()(IMAGES)
        )


@pytest.mark.parametrize(
    ("name", "options", "head"),
    [
        ("test_resnet", {"num_classes": 0, "global_pool": ""}, "avg_pool"),
        ("test_convnext", {"num_classes": 0, "global_pool": ""}, "avg_pool"),
        ("test_vit", {"num_classes": 0}, "linear"),
        ("test_resnet", {"num_classes": 7}, "linear"),
        ("test_resnet", {"features_only": True}, "mladg"),
        ("test_vit", {"features_only": True}, "mladg"),
    ],
    ids=str,
)
def test_a_model_that_fed_its_head_already_keeps_its_output_and_old_saves(
    name, options, head, tmp_path
):
    trunk = timm.create_model(name, **options).eval()
    features, bare = trunk(IMAGES), deepcopy(trunk)
    width = [stage.shape[1] for stage in features] if head == "mladg" else features.shape[1]
    built = create_head(head, width, 2, **MLADG if head == "mladg" else {}).eval()
    assert_close((model := Classifier(trunk, built))(IMAGES), expected := built(features))

    joined = Classifier(nn.Identity(), built)
    joined.backbone = bare  # as release 0.3 held it
    model.load_state_dict(joined.state_dict())
    joined.save_pretrained(tmp_path)
    loaded = Classifier.from_pretrained(tmp_path, backbone=timm.create_model(name, **options))
    assert_close(loaded(IMAGES), expected)


def test_under_any_other_head_a_model_stays_as_it_is():
    trunk = seeded("test_resnet", num_classes=8)
    assert Classifier(trunk, nn.Linear(8, 2)).backbone is trunk


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [*MODELS, "dinov2", "siglip"])
def test_traces_and_counts_flops(name):
    trunk = seeded(name) if name in MODELS else tiny_model(name)
    model = create_model(trunk, num_classes=2, img_size=SIZE).eval()
    other = torch.randn(3, 3, *SIZE)
    assert_close(torch.jit.trace(model.logits_only(), IMAGES)(other), model(other).logits)
    if name in ("test_resnet", "test_efficientnet"):
        count = pytest.importorskip("fvcore.nn").FlopCountAnalysis
        convolutions = count(model.train().backbone, IMAGES).by_operator()["conv"]
        assert convolutions == count(trunk, IMAGES).by_operator()["conv"] > 0
