"""Rules and tiles as a model keeps them: predicted with, saved, renamed and transferred."""

import pytest
import torch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

from mlcls import Classifier, create_model
from mlcls.layers import LabelRules
from tests.model.saves import edit_config, round_trip, tiny

NAMES = ["poodle", "dog", "animal", "indoors", "outdoors"]
RULES = {"implies": {"poodle": ["dog"], "dog": ["animal"]}, "one_of": [["indoors", "outdoors"]]}


@pytest.fixture
def model():
    model = tiny(class_names=NAMES, **RULES).eval()
    model.thresholds = torch.tensor([-99, 99, 99, 99, -99.0])
    return model


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "model")
    return tmp_path / "model"


def named(model, photos, **options):
    return set(dict(model.predict(photos[:1], progress=False, **options)[0]))


def stated(model):
    return {"implies": model.rules.implies, "one_of": model.rules.one_of}


def assert_stale(model, photos):
    with pytest.raises(ValueError, match="thresholds predate"):
        named(model, photos)


def test_predicting_applies_them_and_forward_does_not(model, photos, device):
    model.to(device)
    images = torch.stack([*map(model.transform(), photos[:2])]).to(device)
    raw = model(images).logits
    assert_close(raw, model.head(model.backbone(images)).logits)
    logits = model.predict_logits(photos[:2], progress=False)
    assert_close(logits, model.rules(raw).cpu(), atol=2e-2, rtol=0)
    assert_close(logits[:, 3], -logits[:, 4])
    probabilities = dict(zip(NAMES, logits[0].sigmoid().tolist(), strict=True))
    del probabilities["indoors"]
    assert dict(model.predict(photos[:2], progress=False)[0]) == pytest.approx(probabilities)
    assert "outdoors" in named(model, photos, top_k=1)
    assert model.predict_logits([], progress=False).shape == (0, 5)


def test_an_average_of_the_weights_keeps_them(model):
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True)
    for _ in range(3):
        average.update_parameters(model)
    logits = torch.randn(4, 5)
    assert average.module.half().rules(logits).equal(model.rules(logits))


def test_without_rules_the_module_passes_logits_on():
    logits = torch.randn(2, 5)
    assert tiny().rules(logits) is logits


def test_they_are_saved_and_follow_a_rename(model, photos, tmp_path):
    assert model.state_dict().keys() == tiny().state_dict().keys()
    model.class_names = [name.upper() for name in NAMES]
    assert model.rules.one_of == [["INDOORS", "OUTDOORS"]]
    assert named(round_trip(model, tmp_path / "a"), photos) == {
        "POODLE",
        "DOG",
        "ANIMAL",
        "OUTDOORS",
    }
    edit_config(tmp_path / "a", "class_names", value=NAMES)
    assert stated(Classifier.from_pretrained(tmp_path / "a")) == RULES
    model.class_names = None
    loaded = round_trip(model, tmp_path / "b")
    assert named(loaded, photos) == set("0124")
    loaded.class_names = NAMES
    assert stated(loaded) == RULES


def test_they_follow_a_change_of_classes(model, folder, photos):
    moved = Classifier.from_pretrained(folder, class_names=["cat", *NAMES[::-1]])
    assert moved.rules.implies == RULES["implies"]
    assert named(moved, photos) - {"cat"} == named(model, photos)
    with pytest.warns(UserWarning, match="left out the groups.*indoors") as caught:
        fewer = Classifier.from_pretrained(folder, class_names=["animal", "poodle", "indoors"])
    assert caught[0].filename == __file__
    assert stated(fewer) == {"implies": {"poodle": ["animal"]}, "one_of": []}
    assert_stale(fewer, photos)
    assert not isinstance(Classifier.from_pretrained(folder, num_classes=2).rules, LabelRules)


def test_other_rules_make_the_decisions_stale(model, folder, photos):
    same = {"one_of": [("outdoors", "indoors")], "implies": {"dog": "animal", "poodle": "dog"}}
    assert named(Classifier.from_pretrained(folder, **same), photos) == named(model, photos)
    other = Classifier.from_pretrained(folder, one_of=[])
    assert stated(other) == RULES | {"one_of": []}
    assert_stale(other, photos)
    model.rules = LabelRules(NAMES, one_of=RULES["one_of"])
    assert_stale(model, photos)
    assert_stale(round_trip(model, folder), photos)


def test_tuning_wants_logits_that_have_passed_the_rules(model):
    logits, targets = 3 * torch.randn(60, 5), torch.rand(60, 5) < 0.4
    with pytest.raises(ValueError, match=r"model\.rules\(logits\)"):
        model.tune_decisions(logits, targets)
    model.tune_decisions(model.rules(logits).bfloat16(), targets)
    assert model.calibration is not None


def test_what_does_not_fit_is_refused(model, folder, photos):
    with pytest.raises(ValueError, match="class_names, since implies"):
        create_model("test_resnet", num_classes=5, **RULES)
    with pytest.raises(ValueError, match="no rules on a single-label"):
        create_model("test_resnet", class_names=NAMES, single_label=True, **RULES)
    with pytest.raises(ValueError, match="'cat', which is none"):
        Classifier.from_pretrained(folder, implies={"cat": ["animal"]})
    model.thresholds = None
    with pytest.raises(ValueError, match="no rules on a single-label"):
        model.single_label = True
    model.rules = LabelRules(NAMES[::-1], **RULES)
    for use in (model.predict, model.predict_logits, lambda _: model.save_pretrained(folder)):
        with pytest.raises(ValueError, match="in their order"):
            use(photos)


def test_tiles_are_saved_and_make_the_decisions_stale(folder, photos, tmp_path):
    tiled = Classifier.from_pretrained(folder, tiles=2)
    assert_stale(tiled, photos)
    assert round_trip(tiled, folder).tiles == 2
    assert named(Classifier.from_pretrained(folder, tiles=1), photos)
    assert create_model(tiled.backbone, num_classes=2).tiles == 2
    tiled.thresholds = None
    with pytest.raises(ValueError, match=r"model\.tiles = 1"):
        tiled.export_onnx(tmp_path / "model.onnx")


def test_tiles_are_for_multi_label_models():
    with pytest.raises(ValueError, match="tiles=1 on a single-label"):
        tiny(single_label=True, tiles=2)
    model = tiny(tiles=3)
    with pytest.raises(ValueError, match="tiles=1 on a single-label"):
        model.single_label = True
    with pytest.raises(ValueError, match="positive integer"):
        model.tiles = 0
    assert (model.tiles, model.single_label) == (3, False)


def test_tuning_on_a_table_that_leaves_out_implied_labels(model):
    poodle, indoors = (torch.rand(2, 200, 1) < 0.4).float()
    whole = torch.cat([poodle, poodle, poodle, indoors, 1 - indoors], dim=1)
    logits = model.rules(4 * whole - 2 + torch.randn(200, 5))
    model.tune_decisions(logits, whole)
    expected = model.thresholds
    model.tune_decisions(logits, whole * torch.tensor([1, 0, 0, 1, 1]))
    assert_close(model.thresholds, expected)
    with pytest.raises(RuntimeError, match="ignore_index"):
        model.tune_decisions(logits, 2 * whole - 1)
