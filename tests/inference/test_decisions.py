"""Thresholds and a calibration are applied only to the model that they were tuned on."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from mlcls import Classifier, create_head, insert_fused_attention
from mlcls.metrics import calibrate, tune_thresholds
from tests.model.saves import edit_config, tiny

NAMES = list("abcde")
TARGETS = torch.rand(200, 5, generator=torch.Generator().manual_seed(0)) < 0.3
LOGITS = torch.randn(200, 5, generator=torch.Generator().manual_seed(1)) + 2 * TARGETS - 3


@pytest.fixture
def model():
    model = tiny(class_names=NAMES).eval()
    model.tune_decisions(LOGITS, TARGETS)
    return model


def step(model, lr=1e-3, part=None):
    optimizer = torch.optim.AdamW((part or model).parameters(), lr=lr, fused=True)
    images = torch.randn(2, 3, 32, 64).to(next(model.parameters()))
    model(images).logits.float().sum().backward()
    optimizer.step()


def assert_stale(model, photos, what="thresholds and calibration"):
    for predict in (model.predict, model.locate):
        with pytest.raises(ValueError, match=f"model's {what} predate.*tune_decisions"):
            predict(photos[:1], progress=False)


def assert_holds(model, photos):
    assert model.thresholds is not None
    assert len(model.predict(photos[:1], progress=False)) == 1


@pytest.mark.parametrize("options", [{}, {"min_precision": 0.6, "confidence": 0.8}])
def test_one_call_sets_both_as_the_functions_give_them(options):
    model, targets = tiny(), TARGETS.long().index_fill(0, torch.arange(20), -1)
    model.tune_decisions(LOGITS, targets, ignore_index=-1, **options)
    assert_close(model.thresholds, tune_thresholds(LOGITS[20:], TARGETS[20:], **options))
    assert_close(model.calibration(LOGITS), calibrate(LOGITS[20:], TARGETS[20:])(LOGITS))


def set_size(model):
    model.backbone.input_size = (3, 64, 64)


CHANGES = {
    "a step": step,
    "a step of the head": lambda model: step(model, part=model.head),
    "a step of one layer": lambda model: step(model, part=model.backbone.model.layer2),
    "a step in bfloat16": lambda model: step(model.bfloat16()),
    "statistics": lambda model: model.train()(torch.randn(2, 3, 32, 64)),
    "one class, through data": lambda model: model.head.bias.data[3].add_(0.1),
    "size": set_size,
    "mean": lambda model: setattr(model.backbone, "mean", (0.1,) * 3),
    "crop": lambda model: setattr(model.backbone, "resizing", {"crop_pct": 0.8}),
    "interpolation": lambda model: model.backbone.resizing.update(interpolation="nearest"),
    "range": lambda model: setattr(model.backbone, "value_range", (0, 4095)),
    "attention": insert_fused_attention,
    "a like head": lambda model: setattr(model, "head", create_head("avg_pool", 96, 5)),
    "another head": lambda model: setattr(model, "head", create_head("csra", 96, 5)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_refuses_them_also_after_a_save(change, model, photos, tmp_path):
    CHANGES[change](model)
    assert_stale(model, photos)
    assert model.predict_logits(photos, progress=False).shape == (7, 5)
    model.save_pretrained(tmp_path / "model")
    loaded = Classifier.from_pretrained(tmp_path / "model")
    assert_stale(loaded, photos)
    assert loaded.thresholds.equal(model.thresholds)
    loaded.tune_decisions(LOGITS, TARGETS)
    assert_holds(loaded, photos)


def test_setting_one_again_vouches_for_that_one_alone(model, photos):
    step(model)
    model.thresholds = model.thresholds
    assert_stale(model, photos, "calibration")
    model.calibration = None
    assert_holds(model, photos)


def test_a_head_with_other_classes_can_be_named_saved_and_tuned(model, photos, tmp_path):
    model.head = create_head("avg_pool", 96, 3)
    model.class_names = NAMES[:3]
    model.save_pretrained(tmp_path / "model")
    assert_stale(Classifier.from_pretrained(tmp_path / "model"), photos)
    model.tune_decisions(LOGITS[:, :3], TARGETS[:, :3])
    assert_holds(model, photos)


KEEPERS = {
    "float16": lambda model: model.half(),
    "bfloat16 and back": lambda model: model.bfloat16().float(),
    "float64": lambda model: model.double(),
    "channels last": lambda model: model.to(memory_format=torch.channels_last),
    "a copy": deepcopy,
    "a pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "frozen": lambda model: model.train() if model.backbone.freeze() else None,
    "synchronised norms": nn.SyncBatchNorm.convert_sync_batchnorm,
}


@pytest.mark.parametrize("change", KEEPERS)
def test_the_same_model_in_another_form_keeps_them(change, model, photos, tmp_path, device):
    model = KEEPERS[change](model).to(device)
    model.save_pretrained(tmp_path / "model")
    assert_holds(model, photos)
    assert_holds(Classifier.from_pretrained(tmp_path / "model"), photos)


def test_restoring_the_tuned_weights_brings_them_back(model, photos):
    best = deepcopy(model.state_dict())
    step(model)
    assert_stale(model, photos)
    model.load_state_dict(best)
    assert_holds(model, photos)


def test_after_merging_adapters_they_are_set_again(photos):
    model = tiny(backbone="test_vit").eval()
    config = peft.LoraConfig(r=2, target_modules=["fc1"], init_lora_weights=False)
    model.backbone = peft.get_peft_model(model.backbone, config)
    model.tune_decisions(LOGITS, TARGETS)
    model.backbone = model.backbone.merge_and_unload()
    assert_stale(model, photos)
    model.thresholds, model.calibration = model.thresholds, model.calibration
    assert_holds(model, photos)


def test_setting_them_runs_no_layer_and_nothing_that_mps_lacks(model):
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            used.add(operator.overloadpacket.__name__)
            return operator(*args, **kwargs or {})

    used = set()
    with Record():
        model.thresholds = torch.zeros(5)
    assert "index" in used
    assert not used & {"take", "convolution", "addmm"}


def test_threads_leave_compiling_switched_on(model, tmp_path, monkeypatch):
    def use(number):
        model.thresholds = torch.zeros(5)
        model.save_pretrained(tmp_path / str(number))

    graphs = []
    model.backbone.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.delattr(torch.compiler, "set_stance")
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(use, range(2)))
    assert not graphs
    model(torch.randn(1, 3, 32, 64))
    assert graphs


def test_after_adding_a_class_a_cast_neither_hides_training_nor_passes_for_it(
    model, photos, tmp_path
):
    model.save_pretrained(tmp_path / "model")
    wider = Classifier.from_pretrained(tmp_path / "model", class_names=[*NAMES, "f"])
    assert_holds(deepcopy(wider).bfloat16().float(), photos)
    step(wider)
    assert_stale(wider.bfloat16(), photos)


def test_edited_files_make_them_stale(model, photos, tmp_path):
    model.save_pretrained(folder := tmp_path / "model")
    edit_config(folder, "preprocessing", "crop_pct", value=0.9)
    assert_stale(Classifier.from_pretrained(folder), photos)
    model.save_pretrained(folder)
    weights = {key: t.clone() for key, t in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"head.bias": weights["head.bias"] + 1}, folder / "model.safetensors")
    assert_stale(Classifier.from_pretrained(folder), photos)


def test_tuning_leaves_out_the_rows_of_skipped_images(model):
    logits = LOGITS.index_fill(0, torch.arange(20), torch.nan)
    model.tune_decisions(logits, TARGETS)
    assert_close(model.thresholds, tune_thresholds(LOGITS[20:], TARGETS[20:]))
    for diverged in (LOGITS * torch.nan, LOGITS.index_fill(1, torch.tensor(0), torch.nan)):
        with pytest.raises(ValueError, match="diverged"):
            model.tune_decisions(diverged, TARGETS)


def test_a_trunk_may_state_its_preprocessing_after_the_tuning(photos):
    model = Classifier(nn.Conv2d(3, 4, 1), create_head("avg_pool", 4, 5))
    model.tune_decisions(LOGITS, TARGETS)
    model.backbone.input_size, model.backbone.mean, model.backbone.std = (3, 8, 8), [0], [1]
    assert_holds(model, photos)
    step(model)
    assert_stale(model, photos)


def test_probabilities_are_refused_in_place_of_logits(model):
    before = model.thresholds
    for wrong in (
        [0.5] * 5,
        np.full(5, 0.3),
        [0.2, 0.4, 0.6, 0.8, torch.inf],
        [0.65, 0.8] * 2 + [1],
    ):
        with pytest.raises(ValueError, match=r"thresholds that all lie in \[0, 1\]"):
            model.thresholds = wrong
    for wrong in [(LOGITS.sigmoid(), TARGETS), (TARGETS, LOGITS), (LOGITS[:, :4], TARGETS[:, :4])]:
        with pytest.raises(ValueError, match=r"model's logits|class_names"):
            model.tune_decisions(*wrong)
    assert model.thresholds is before
    for right in (torch.full((5,), 0.5), [-9, 9, 0.5, 0.5, 0.5], [0] * 5):
        model.thresholds = right
        assert model.thresholds.tolist() == list(right)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("class_names", list("abc"), "5 class_names"),
        ("class_names", list("aacde"), "distinct"),
        ("class_names", list("bacde"), "from_pretrained"),
        ("single_label", True, "single-label"),
        ("calibration", calibrate(LOGITS[:, :2], TARGETS[:, :2]), "5 calibrated classes"),
        ("calibration", torch.ones(5), "what mlcls.metrics.calibrate returns"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_and_changes_nothing(name, value, message, model):
    before = getattr(model, name)
    with pytest.raises((TypeError, ValueError), match=message):
        setattr(model, name, value)
    assert getattr(model, name) == before
