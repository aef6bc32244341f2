"""Exported models in onnxruntime, against `predict`."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close

import mlcls
from mlcls.metrics import Calibration
from tests.backbone.tiny_towers import save_tiny_towers
from tests.backbone.tiny_transformers import tiny_model
from tests.model.saves import tiny

onnxruntime = pytest.importorskip("onnxruntime")

NAMES = ["cat", 'a "dog"', "猫", "NA", "007"]
PHOTOS = [
    Image.fromarray(np.random.default_rng(seed).integers(256, size=(3, 5, 3), dtype=np.uint8))
    for seed in range(6)
]


def small(trunk=None, channels=3, **options):
    """A model that exports in a moment."""
    trunk = trunk or nn.Sequential(nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.Dropout())
    trunk.input_size, trunk.mean, trunk.std = (channels, 8, 12), (0.4,), (0.2,)
    return mlcls.Classifier(trunk, mlcls.create_head("avg_pool", 8, 5, prior=0.5), **options)


def answers(path, photos):
    """The outputs and the names, from nothing but the file."""
    session = onnxruntime.InferenceSession(path.read_bytes())
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    channels, height, width = metadata["input_size"]
    resample = Image.Resampling[metadata["resizing"]["interpolation"].upper()]
    resized = [
        p.convert("RGB" if channels == 3 else "L").resize((width, height), resample) for p in photos
    ]
    return *session.run(None, {"pixels": np.stack([*map(np.atleast_3d, resized)])}), metadata


def assert_agrees(path, model):
    expected, logits = model.predict(PHOTOS, progress=False), model.predict_logits(PHOTOS)
    if model.calibration is not None:
        logits = model.calibration(logits)
    wanted = logits.softmax(1) if model.single_label else logits.sigmoid()
    for count in (1, len(PHOTOS)):
        probabilities, labels, metadata = answers(path, PHOTOS[:count])
        assert_close(torch.from_numpy(probabilities), wanted[:count].float(), rtol=1e-3, atol=1e-5)
        assert labels.dtype == bool
        named = [set(np.array(metadata["class_names"])[row]) for row in labels]
        assert named == [set(dict(row)) for row in expected[:count]]


def assert_exports(model, path):
    logits = model.predict_logits(PHOTOS).sort(dim=0).values
    model.thresholds = (logits[2] + logits[3]) / 2
    model.export_onnx(path)
    assert_agrees(path, model)


@pytest.mark.slow
@pytest.mark.parametrize("head", sorted(set(mlcls.list_heads()) - {"text_match"}))
def test_every_head(head, tmp_path):
    assert_exports(tiny(head), tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["siglip", "clip"])
def test_text_match(family, tmp_path):
    name, names = save_tiny_towers(tmp_path, family), ["cat", "dog", "sofa"]
    model = mlcls.create_model(name, "text_match", class_names=names, pretrained=True)
    assert_exports(model, tmp_path / "model.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["dinov2", "registers", "dinov3", "siglip"])
def test_transformers_with_resampled_positions(family, tmp_path):
    model = mlcls.create_model(tiny_model(family), "lse_pool", num_classes=5, img_size=(24, 40))
    assert_exports(model, tmp_path / "model.onnx")


@pytest.mark.slow
def test_the_file_holds_the_decisions_and_nothing_of_this_machine(tmp_path):
    model, path = small(class_names=NAMES), tmp_path / "new" / "model.onnx"
    model.calibration = Calibration(torch.linspace(0.5, 2, 5).double(), torch.linspace(1, -1, 5))
    model.export_onnx(path)
    assert_agrees(path, model)
    middle = model.predict_logits(PHOTOS).mean(dim=0)
    model.thresholds = torch.tensor([-torch.inf, torch.inf, *middle[2:]])
    model.export_onnx(str(path))
    assert_agrees(path, model)

    assert list(path.parent.iterdir()) == [path]
    for leak in (".py", "stack_trace", str(tmp_path), str(Path(mlcls.__file__).parent)):
        assert leak.encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    assert [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()] == [
        ("pixels", "tensor(uint8)", ["batch", 8, 12, 3]),
        ("probabilities", "tensor(float)", ["batch", 5]),
        ("labels", "tensor(bool)", ["batch", 5]),
    ]
    resizing = {"interpolation": "bilinear", "crop_pct": 1, "crop_mode": "squash", "fill": [0] * 3}
    assert answers(path, PHOTOS)[2] == {
        "class_names": NAMES,
        "single_label": False,
        "input_size": [3, 8, 12],
        "resizing": resizing,
        "value_range": None,
    }


@pytest.mark.slow
def test_the_file_holds_the_rules(tmp_path):
    model, names = small(class_names=list("abcde")), list("abcde")
    model.head.compile(backend="eager")
    implies = {"e": "a", "a": "c"}
    model.rules = mlcls.layers.LabelRules(names, implies=implies, one_of=[names[:2], names[2:4]])
    model.export_onnx(tmp_path / "model.onnx")
    assert_agrees(tmp_path / "model.onnx", model)
    model.thresholds = torch.tensor([torch.inf, 0, torch.inf, torch.inf, -torch.inf])
    model.export_onnx(tmp_path / "model.onnx")
    assert_agrees(tmp_path / "model.onnx", model)
    assert answers(tmp_path / "model.onnx", PHOTOS)[1].sum(axis=1).tolist() == [2] * len(PHOTOS)


@pytest.mark.slow
def test_a_grey_single_label_model_without_names(tmp_path):
    model = small(channels=1, single_label=True)
    with torch.inference_mode():
        model.export_onnx(tmp_path / "model.onnx")
    assert_agrees(tmp_path / "model.onnx", model)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_model_is_left_as_it_was(dtype, device, tmp_path):
    model = small().to(device, dtype, memory_format=torch.channels_last).train()
    model.head.eval()
    before, random_state = copy.deepcopy(model), torch.get_rng_state()
    with torch.autocast(device.type):
        model.export_onnx(tmp_path / "model.onnx")
    assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0, check_stride=True)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert all(weight.requires_grad for weight in model.parameters())
    assert torch.get_rng_state().equal(random_state)
    assert_agrees(tmp_path / "model.onnx", before.cpu().float())


class Odd(nn.Conv2d):
    def __init__(self, change):
        super().__init__(3, 8, 1)
        self.change = change

    def forward(self, images):
        return self.change(super().forward(images))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "data-dependent"),
        (lambda x: 100 * (x - x.mean(dim=0)), "nothing was written"),
        (lambda x: x * torch.nan, "NaN"),
    ],
)
def test_a_failed_export_leaves_the_earlier_file(change, message, tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(b"earlier")
    with pytest.raises((RuntimeError, ValueError), match=message):
        small(Odd(change)).export_onnx(path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"earlier"}


def test_what_cannot_be_written_is_refused_at_once(tmp_path, monkeypatch):
    model = small()
    with pytest.raises(IsADirectoryError, match=r"model\.onnx"):
        model.export_onnx(tmp_path)
    model.backbone.register_buffer("large", torch.zeros(1).expand(2**29))
    with pytest.raises(ValueError, match="2 GiB"):
        model.export_onnx(tmp_path / "model.onnx")
    monkeypatch.setattr("mlcls.inference._export.find_spec", lambda name: name != "onnxscript")
    with pytest.raises(ImportError, match=r"onnxscript.*mlcls\[onnx\]"):
        model.export_onnx(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_stale_thresholds_are_not_exported(tmp_path):
    model = small()
    model.thresholds = torch.arange(5.0)
    model.head.bias.data += 1
    with pytest.raises((RuntimeError, ValueError), match="tune_decisions"):
        model.export_onnx(tmp_path / "model.onnx")
