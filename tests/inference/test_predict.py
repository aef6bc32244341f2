"""From photos to labels."""

import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import mlcls
from mlcls import Classifier, create_head
from mlcls.inference import _workers
from mlcls.metrics import Calibration, predict_labels, tune_thresholds
from tests.model.saves import FORMAT_1, config_of, round_trip, tiny

NAMES = ["cat", "dog", "sofa", "NA", "007"]
PIXELS = np.random.default_rng(0).integers(256, size=(32, 64, 3), dtype=np.uint8)


@pytest.fixture
def model():
    return tiny(class_names=NAMES, prior=0.5)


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
    model.thresholds = tune_thresholds(logits, targets, shrink=False)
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


def test_predict_reads_at_most_one_batch_ahead(model, photos, monkeypatch):
    taken, ahead = [], []
    model.head.register_forward_hook(lambda *_: ahead.append(len(taken)))

    def closing():
        for path in photos:
            taken.append(path)
            with Image.open(path) as image:
                yield image

    monkeypatch.setattr(_workers, "usable_cores", lambda: 2)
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
    for wrong, message in [
        *((one, r"pass \[photo\]") for one in (photos[0], photos[0].read_bytes(), PIXELS)),
        ([photos[0], PIXELS / 255], "uint8"),
    ]:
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


def test_logits_are_the_models_own_and_follow_the_callers_autocast(model, photos, device):
    expected = logits_of(model, photos)
    assert_close(model.to(device).predict_logits(photos, batch_size=3), expected, atol=1e-3, rtol=0)
    assert model.predict_logits([]).shape == (0, 5)
    with torch.autocast(device.type, torch.bfloat16):
        coarse = model.predict_logits(photos)
    assert coarse.dtype == torch.float32
    assert 1e-4 < (coarse - expected).abs().max() < 0.3


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_skipped_photo_costs_one_row_and_is_named(batch_size, model, photos, tmp_path):
    (damaged := tmp_path / "damaged.jpg").write_text("<html>")
    mixed, failures = [damaged, *photos[:2], tmp_path / "missing.jpg", photos[2]], []
    options = {"batch_size": batch_size, "progress": False}
    with pytest.warns(UserWarning, match="skipped") as caught:
        first, *pair, fourth, last = model.predict(mixed, on_error="skip", **options)
    assert first is fourth is None
    assert_same_labels([*pair, last], model.predict(photos[:3]))
    assert "damaged.jpg" in str(caught[0].message)
    assert "missing.jpg" in str(caught[1].message)

    options["on_error"] = lambda photo, error: failures.append((photo, type(error)))
    logits = model.predict_logits(mixed, **options)
    assert failures == [(damaged, OSError), (mixed[3], FileNotFoundError)]
    assert logits[[0, 3]].isnan().all()
    assert_close(logits[[1, 2, 4]], logits_of(model, photos[:3]))
    assert model.predict_logits([damaged], **options).isnan().tolist() == [[True] * 5]
    located = model.locate(mixed, scales=[1], refine=False, **options)
    assert [found is None for found in located] == [True, False, False, True, False]
    with pytest.raises(ValueError, match="did you mean 'skip'"):
        model.predict(mixed, on_error="Skip")


def test_large_images_from_a_generator_are_freed_one_by_one(model):
    made, alive = [], []

    def images():
        for _ in range(6):
            alive.append(sum(reference() is not None for reference in made))
            made.append(weakref.ref(image := Image.new("RGB", (200, 100))))
            yield image

    assert len(model.predict(images(), batch_size=6)) == 6
    assert max(alive) == 1


def test_a_model_in_eval_mode_never_leaves_it(model, photos, monkeypatch, tmp_path):
    model.eval().thresholds = torch.zeros(5)
    switched, assign = [], nn.Module.__setattr__

    def watching(module, name, value):
        if name == "training" and value and module in own:
            switched.append(module)
        assign(module, name, value)

    own = set(model.modules())
    monkeypatch.setattr(nn.Module, "__setattr__", watching)
    model.predict(photos)
    model.locate(photos[:1])
    model.encode(photos)
    model.save_pretrained(tmp_path / "model")
    assert not switched


@pytest.mark.parametrize("training", [False, True])
def test_threads_can_share_a_model(training, model, photos):
    expected = [model.predict([photo], progress=False) for photo in photos]
    state = {key: value.clone() for key, value in model.train(training).state_dict().items()}
    with ThreadPoolExecutor(8) as threads:
        answers = threads.map(lambda photo: model.predict([photo], progress=False), photos * 8)
        assert list(answers) == expected * 8
    assert {module.training for module in model.modules()} == {training}
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_augmentation_sees_the_whole_photo_before_the_resizing(model, photos):
    sizes = []

    def mirror(image):
        sizes.append(image.size)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)

    assert_close(model.transform(mirror)(photos[0]), model.transform()(photos[0]).flip(-1))
    assert sizes == [(5, 3)]
