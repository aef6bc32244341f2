"""A model predicts at the size that was stated, or else at the one it was trained at."""

import pytest
import torch
from torch import nn

from mlcls import Classifier, create_head, create_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def model():
    return create_model("test_resnet", num_classes=2, pretrained=False)


def images(*size):
    return torch.randn(2, 3, *size)


def size_of_prediction(model, photos):
    seen = []
    with model.backbone.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[2:])):
        model.predict(photos[:1], progress=False)
    return seen[-1]


def with_backbone_in_eval(model):
    model.backbone.eval()
    return model


TRAINERS = {
    "plain": lambda model: model,
    "backbone in eval": with_backbone_in_eval,
    "cached features": lambda model: torch.no_grad()(model.backbone.eval()),
    "compiled": lambda model: torch.compile(model, backend="eager", fullgraph=True),
}


@pytest.mark.parametrize("how", TRAINERS)
def test_the_one_training_size_is_adopted_and_saved(how, model, photos, tmp_path):
    TRAINERS[how](model)(images(96, 64))
    with torch.no_grad():
        model.eval()(images(32, 32))
    model.locate(photos[:1], progress=False)
    model.save_pretrained(tmp_path / "model")
    for each in (model, Classifier.from_pretrained(tmp_path / "model")):
        assert size_of_prediction(each, photos) == (96, 64)
        assert each.transform()(photos[0]).shape == each.backbone.input_size == (3, 96, 64)


@pytest.mark.parametrize("how", TRAINERS)
@pytest.mark.slow
def test_after_several_sizes_predicting_asks_also_after_a_save(how, model, photos, tmp_path):
    torch.compiler.reset()
    train = TRAINERS[how](model)
    for side in (64, 96):
        train(images(side, side))
    model.save_pretrained(tmp_path / "model")
    for each in (model, Classifier.from_pretrained(tmp_path / "model")):
        for use in (
            each.predict,
            each.predict_logits,
            each.encode,
            lambda _, m=each: m.transform(),
        ):
            with pytest.raises(ValueError, match=r"\(64, 64\), \(96, 96\).*input_size"):
                use(photos)
        each.backbone.input_size = (3, 64, 64)
        assert size_of_prediction(each, photos) == (64, 64)
    stated = Classifier.from_pretrained(tmp_path / "model", img_size=160)
    assert size_of_prediction(stated, photos) == (160, 160)


def test_training_at_the_default_size_and_another_keeps_its_transform(model, photos):
    model(images(160, 160)), model(images(64, 64))
    assert model.transform()(photos[0]).shape == (3, 160, 160)
    with pytest.raises(ValueError, match="img_size"):
        model.predict(photos)


@pytest.mark.parametrize("stated", [None, 32])
def test_a_stated_size_outlasts_training_after_a_save(stated, photos, tmp_path):
    create_model("test_resnet", num_classes=2, img_size=stated).save_pretrained(tmp_path / "model")
    loaded = Classifier.from_pretrained(tmp_path / "model")
    with torch.no_grad():
        loaded.backbone(images(96, 96))
    assert size_of_prediction(loaded, photos) == (stated or 160,) * 2
    loaded.train()(images(64, 64))
    assert size_of_prediction(loaded, photos) == (stated or 64,) * 2


def test_a_size_past_the_limit_is_refused_at_once_and_never_fails_a_save(model, photos, tmp_path):
    with pytest.raises(ValueError, match="limit of 8,192"):
        create_model("test_resnet", num_classes=2, img_size=9000)
    model(images(8, 9000))
    model.save_pretrained(tmp_path / "model")
    with pytest.raises(ValueError, match="one image size"):
        Classifier.from_pretrained(tmp_path / "model").predict(photos)


def test_the_backbones_attributes_are_views_of_one_value(model):
    backbone, before = model.backbone, model.transform()
    backbone.resizing["crop_pct"] = 0.5
    backbone.resizing.update(crop_mode="center")
    backbone.mean = [0.1, 0.2, 0.3]
    now = backbone.preprocessing
    assert (now.crop_pct, now.crop_mode, now.mean) == (0.5, "center", (0.1, 0.2, 0.3))
    assert tuple(before.transforms[-1].mean) != now.mean
    for name, wrong in [("std", (1, 0, 1)), ("input_size", (8, 8)), ("resizing", {"crop": 1})]:
        with pytest.raises((TypeError, ValueError), match=name if name != "resizing" else "crop"):
            setattr(backbone, name, wrong)
    assert backbone.preprocessing == now


def test_a_module_around_a_backbone_states_its_own_preprocessing(model, photos, tmp_path):
    joined = Classifier(nn.Sequential(model.backbone), create_head("avg_pool", 96, 2))
    with pytest.raises(ValueError, match="set its input_size"):
        joined.predict(photos)
    joined.backbone.input_size, joined.backbone.mean, joined.backbone.std = (3, 32, 32), [0], [1]
    joined.save_pretrained(tmp_path / "model")
    loaded = Classifier.from_pretrained(tmp_path / "model", backbone=nn.Sequential(model.backbone))
    assert loaded.transform()(photos[0]).equal(joined.transform()(photos[0]))
