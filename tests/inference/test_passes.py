"""Float16, and memory that runs out. The CPU stands in for a GPU where there is none."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from mlcls import Classifier, create_head
from mlcls.inference import _passes
from tests.model.saves import tiny
from tests.support import no_host_reads


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_passes, "AMP_DEVICES", ("cpu", "cuda"))
    monkeypatch.setattr(_passes, "FEW_PIXELS", 2 * 8 * 8)


@pytest.fixture
def model(device):
    trunk = nn.Conv2d(3, 4, 1)
    trunk.input_size, trunk.mean, trunk.std = (3, 8, 8), (0,), (1,)
    return Classifier(trunk, create_head("avg_pool", 4, 3, prior=0.5)).to(device)


def watch(model):
    """The number of images and the precision of each pass."""
    seen = []
    model.backbone.register_forward_hook(lambda _, __, out: seen.append((len(out), out.dtype)))
    return seen


def test_float16_is_the_default_and_yields_to_the_caller(model, photos, device):
    seen = watch(model)
    exact = model.predict_logits(photos, amp=False)
    assert_close(model.predict_logits(photos), exact, atol=5e-3, rtol=0)
    model.predict_logits(photos[:1])
    with torch.autocast(device.type, torch.bfloat16):
        model.predict_logits(photos)
    model.bfloat16().predict_logits(photos)
    kinds = [torch.float32, torch.float16, torch.float32, torch.bfloat16, torch.bfloat16]
    assert [dtype for _, dtype in seen] == kinds


def test_only_a_batch_that_overflows_is_done_again(model, photos):
    model.backbone.weight.data.fill_(3e4)  # White gives 90,000, and float16 ends at 65,504.
    dark, white = (torch.full((8, 8, 3), level, dtype=torch.uint8).numpy() for level in (9, 255))
    images, options = [dark, dark, dark, white, dark, dark], {"batch_size": 2}
    exact, seen = model.predict_logits(images, amp=False), watch(model)
    assert_close(model.predict_logits(images, **options), exact, rtol=1e-2, atol=1)
    assert sorted(str(dtype) for _, dtype in seen) == ["torch.float16"] * 3 + ["torch.float32"]
    features = model.encode(images, **options)
    assert_close(features[:], model.encode(images, amp=False)[:], rtol=1e-2, atol=1)
    assert all(found["scores"].isfinite().all() for found in model.locate(images, **options))


def test_a_cache_tells_float16_from_float32(model, photos, tmp_path):
    for amp in (True, False, True):
        model.encode(photos, cache=tmp_path / "cache", amp=amp)
    assert len([*tmp_path.glob("cache/*.features")]) == 2


def test_batches_are_halved_while_memory_runs_out(model, photos, device):
    def limit(_, inputs):
        if len(inputs[0]) > most and device.type == "cuda":
            torch.empty(2**40, device=device)
        elif len(inputs[0]) > most:
            raise torch.OutOfMemoryError

    options = {"batch_size": 8, "amp": False}
    expected, most, seen = model.predict_logits(photos * 3, **options), 3, watch(model)
    model.backbone.register_forward_pre_hook(limit)
    assert_close(model.predict_logits(photos * 3, **options), expected)
    assert [size for size, _ in seen] == [2] * 10 + [1]
    most = 0
    with pytest.raises(torch.OutOfMemoryError):
        model.predict(photos)


@pytest.mark.cuda
def test_a_gpu_gets_the_next_batch_before_anything_is_read_back(photos):
    model, device = tiny().cuda(), torch.device("cuda")
    exact, seen = model.predict_logits(photos * 100, amp=False), watch(model)
    stream = model.predict_stream(photos * 100, batch_size=100)
    with no_host_reads(device):  # Waiting for one batch's event is no read.
        first = next(stream)
    assert len(seen) == 2
    rows = torch.stack([prediction.probabilities for prediction in [first, *stream]])
    assert_close(rows, exact.sigmoid(), atol=5e-3, rtol=0)
