"""From photos to labels, and from a model to the Hub."""

import re
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import mlcls
from mlcls import Classifier, create_head
from mlcls.metrics import Calibration, multilabel_metrics, predict_labels, tune_thresholds
from tests.model.saves import FORMAT_1, config_of, round_trip, tiny

NAMES = ["cat", "dog", "sofa", "NA", "007"]
PIXELS = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)


@pytest.fixture
def model():
    return tiny(class_names=NAMES, prior=0.5)


@pytest.fixture
def photos(tmp_path):
    rng, paths = np.random.default_rng(1), [tmp_path / f"{number}.png" for number in range(7)]
    for path in paths:
        Image.fromarray(rng.integers(256, size=(3, 5, 3), dtype=np.uint8)).save(path)
    return paths


def logits_of(model, photos):
    with torch.no_grad():
        return model.eval()(torch.stack([*map(model.transform(), photos)])).logits


def assert_same_labels(actual, expected, tolerance=1e-5):
    assert [[name for name, _ in row] for row in actual] == [
        [n for n, _ in row] for row in expected
    ]
    for ours, theirs in zip(actual, expected, strict=True):
        assert dict(ours) == pytest.approx(dict(theirs), abs=tolerance)


def test_predict_gives_the_decisions_that_the_metrics_judge(model, photos, tmp_path, device):
    logits = logits_of(model, photos)
    targets = logits > logits.median(0).values
    assert_same_labels(model.predict(photos), predict_labels(logits, NAMES))
    model.thresholds = tune_thresholds(logits, targets)
    loaded = round_trip(model, tmp_path / "model").to(device)
    assert loaded.thresholds.equal(model.thresholds)
    mixed = [str(photos[0]), Image.open(photos[1]), *photos[2:]]
    for top_k in (None, 2):
        expected = predict_labels(logits, NAMES, threshold=model.thresholds, top_k=top_k)
        actual = loaded.predict(iter(mixed), batch_size=3, top_k=top_k)
        assert_same_labels(actual, expected, 1e-5 if device.type == "cpu" else 1e-2)
    named = mlcls.labels.multi_hot([dict(row).keys() for row in loaded.predict(photos)], NAMES)
    assert named.equal(targets.float())


def test_calibration_changes_the_probabilities_and_leaves_the_thresholds(model, photos, tmp_path):
    logits = logits_of(model, photos)
    model.calibration = Calibration(torch.linspace(0.5, 2, 5), torch.linspace(1, -1, 5))
    calibrated = logits * model.calibration.scale + model.calibration.bias
    assert_same_labels(
        round_trip(model, tmp_path).predict(photos), predict_labels(calibrated, NAMES)
    )
    model.thresholds = [-torch.inf, torch.inf, *logits.mean(0)[2:]]
    expected = predict_labels(calibrated, NAMES, threshold=model.calibration(model.thresholds))
    assert_same_labels(round_trip(model, tmp_path).predict(photos), expected)
    moved = Classifier.from_pretrained(tmp_path, num_classes=4)
    assert moved.thresholds is moved.calibration is None


def test_a_single_label_model_says_so_and_uses_a_softmax(photos, tmp_path):
    model = tiny("interventional", num_maps=2, single_label=True, prior=1e-4)
    loaded = round_trip(model, tmp_path)
    assert config_of(tmp_path)["single_label"] is True
    best = logits_of(model, photos).softmax(1).topk(3)
    expected = [
        list(zip(map(str, classes), values, strict=True))
        for values, classes in zip(best.values.tolist(), best.indices.tolist(), strict=True)
    ]
    assert_same_labels(loaded.predict(photos, top_k=3), expected, 1e-4)
    assert_same_labels(loaded.predict(photos), [row[:1] for row in expected], 1e-4)
    with pytest.raises(ValueError, match="single-label"):
        loaded.thresholds = torch.zeros(5)


def test_predict_keeps_modes_follows_the_dtype_and_shows_progress(model, photos, capsys):
    model.train().double().backbone.model.layer1.eval()
    modes, state = (
        [m.training for m in model.modules()],
        model.backbone.model.bn1.running_mean.clone(),
    )
    assert len(model.predict(photos)) == 7
    assert "7/7" in capsys.readouterr().err
    with pytest.raises(FileNotFoundError, match="nowhere"):
        model.predict([*photos, "nowhere.jpg"], progress=False)
    assert not capsys.readouterr().err
    assert [m.training for m in model.modules()] == modes
    assert model.backbone.model.bn1.running_mean.equal(state)
    assert model.predict([], progress=False) == []


def test_predict_reads_at_most_one_batch_ahead(model, photos):
    taken, ahead = [], []
    model.head.register_forward_hook(lambda *_: ahead.append(len(taken)))

    def closing():
        for path in photos:
            taken.append(path)
            with Image.open(path) as image:
                yield image

    assert_same_labels(model.predict(closing(), batch_size=2), model.predict(photos))
    assert ahead[:4] == [4, 6, 7, 7]


def test_a_grey_model_of_format_1_predicts_with_its_own_crop(photos):
    model = Classifier.from_pretrained(FORMAT_1)
    assert model.transform()(photos[0]).shape == (1, 32, 64)
    assert_same_labels(
        model.predict(photos), predict_labels(logits_of(model, photos), model.class_names)
    )


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-900], lambda data: b"<html>"]
)
def test_an_unreadable_file_is_named(damage, model, photos, tmp_path):
    Image.fromarray(PIXELS).save(path := tmp_path / "bad photo.jpg", quality=95)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(OSError, match=r"cannot read the photo .*bad photo\.jpg"):
        model.predict([*photos, path])


def test_mistakes_are_named(model, photos):
    for wrong, message in [(photos[0], r"pass \[photo\]"), ([PIXELS], "Image.fromarray")]:
        with pytest.raises(TypeError, match=message):
            model.predict(wrong)
    for wrong, message in [
        (0.5, r"shape \(5,\)"),
        ([0.0] * 4, "each class"),
        ([torch.nan] * 5, "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.thresholds = wrong
    with pytest.raises(ValueError, match="set its input_size"):
        Classifier(nn.Conv2d(3, 4, 1), create_head("avg_pool", 4, 2)).predict(photos)
    with pytest.raises(ValueError, match="got one for 4 channels"):
        tiny(backbone_kwargs={"in_chans": 4}).transform()
    model.head.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="logits without NaN"):
        model.predict(photos)


def test_push_to_hub_uploads_a_loadable_model_and_a_card_of_plain_text(model, monkeypatch):
    model.class_names = ["a|b", "<img src=x>", "```\n# big", "---", "猫"]
    model.thresholds = torch.arange(5.0)
    report, uploaded = multilabel_metrics(torch.eye(5), torch.eye(5)), {}
    hub = mock.create_autospec(huggingface_hub.HfApi)
    hub.return_value.create_repo.return_value.repo_id = "lab/pets"

    def upload(*, repo_id, folder_path, commit_message):
        uploaded["card"] = Path(folder_path, "README.md").read_text("utf-8")
        uploaded["model"] = Classifier.from_pretrained(folder_path)
        return mock.Mock(commit_url=f"{repo_id}/commit/1")

    hub.return_value.upload_folder.side_effect = upload
    monkeypatch.setattr(huggingface_hub, "HfApi", hub)
    assert model.push_to_hub("pets", metrics=report, private=True) == "lab/pets/commit/1"
    hub.return_value.create_repo.assert_called_once_with("pets", private=True, exist_ok=True)
    assert uploaded["model"].class_names == model.class_names
    card = huggingface_hub.ModelCard(uploaded["card"])
    assert card.data.library_name == "mlcls"
    for fact in [
        '"lab/pets"',
        "[3, 32, 64]",
        '100.0  "mAP"',
        '"猫"  above a logit of 4',
        "<img src=x>",
    ]:
        assert fact in card.text
    markup = re.sub(r"^```\w+\n.*?^```$", "", card.text, flags=re.S | re.M)
    assert not re.search(r"img|big|a\|b|```", markup)
