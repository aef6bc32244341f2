"""Features are computed once, and never outlive what they came from."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.data import DataLoader

from mlcls import Classifier, create_model
from mlcls.inference import _cache
from tests.backbone.tiny_towers import save_tiny_towers
from tests.model.saves import tiny

HALF = {"rtol": 2e-3, "atol": 1e-3}


@pytest.fixture
def model():
    return tiny()


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "runs" / "features"


def by_hand(model, photos):
    with torch.no_grad():
        images = torch.stack([*map(model.transform(), photos)])
        return model.eval().backbone(images.to(next(model.parameters())))


def count_computed(model, photos, cache):
    """How many photos passed through the backbone. The features must be right in any case."""
    counts = []

    def count(module, args):
        if module is model.backbone:
            counts.append(len(args[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        features = model.encode(photos, cache=cache, batch_size=3, progress=False)
    assert_close(features[:], by_hand(model, photos), **HALF)
    return sum(counts)


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("head", ["lse_pool", "linear", "mladg"])
def test_any_rows_are_what_the_head_takes(head, on_disk, photos, cache, device):
    model = tiny(head).to(device)
    features = model.encode(iter(photos), cache=cache if on_disk else None, batch_size=3)
    assert model.training
    assert len(features) == 7
    expected, mask = by_hand(model, photos), torch.arange(7) % 3 == 0
    for rows in (torch.tensor([5, 0, 5]), torch.tensor([2]), [6, -7], np.array([1]), mask, 4):
        assert_close(features[rows], tree_map(lambda t, rows=rows: t[rows], expected), **HALF)
    assert_close(features[3:3], tree_map(lambda stage: stage[:0], expected))
    with pytest.raises(IndexError):
        features[[7]]
    model.train().head(features[:4]).logits.sum().backward()
    assert all(weight.grad is None for weight in model.backbone.parameters())


def test_only_what_is_missing_is_computed(model, photos, cache, tmp_path):
    assert count_computed(model, photos[:4] + photos[:1], cache) in (4, 5)
    first = model.encode(photos[:4], cache=cache)
    assert count_computed(model, photos[::-1], cache) == 3
    assert_close(first[:], by_hand(model, photos[:4]), **HALF)
    assert sum(file.stat().st_size for file in cache.iterdir()) < 1.3 * 7 * 2 * first[0].numel()

    model.head.bias.data += 1
    model.backbone.freeze()
    model.save_pretrained(tmp_path / "model")
    moved = shutil.copy(photos[0], tmp_path / "moved.png")
    assert count_computed(Classifier.from_pretrained(tmp_path / "model"), [moved], cache) == 0
    model = Classifier.from_pretrained(tmp_path / "model")
    images = [Image.new("RGB", (9, 9), colour) for colour in ("red", "blue")]
    assert [count_computed(model, images, cache) for _ in range(2)] == [2, 0]


CHANGES = {
    "a weight": lambda backbone: backbone.model.conv1[0].weight.data[3, 1, 0, 1].add_(1),
    "statistics": lambda backbone: backbone.train()(torch.randn(2, 3, 32, 64)),
    "size": lambda backbone: setattr(backbone, "input_size", (3, 64, 32)),
    "mean": lambda backbone: setattr(backbone, "mean", (0.1,)),
    "resizing": lambda backbone: backbone.resizing.update(interpolation="nearest"),
    "a stride": lambda backbone: setattr(backbone.model.maxpool, "stride", 1),
    "a layer": lambda backbone: setattr(backbone.model, "act1", torch.nn.Tanh()),
    "a hook": lambda backbone: backbone.model.act1.register_forward_hook(lambda *a: 2 * a[2]),
}


@pytest.mark.parametrize("change", CHANGES)
def test_another_backbone_gets_its_own_features(change, model, photos, cache):
    assert count_computed(model, photos[:2], cache) == 2
    CHANGES[change](model.backbone)
    assert count_computed(model, photos[:2], cache) == 2


def test_a_saved_tagger_finds_the_features_of_the_one_that_was_trained(photos, cache, tmp_path):
    save_tiny_towers(towers := tmp_path / "towers")
    model = create_model(f"transformers:{towers}", "text_match", class_names=["a"], pretrained=True)
    model.encode(photos, cache=cache)
    model.save_pretrained(tmp_path / "saved")
    Classifier.from_pretrained(tmp_path / "saved").encode(photos, cache=cache)
    assert len([*cache.glob("*.features")]) == 1


def test_a_changed_photo_is_noticed_though_it_keeps_its_size_and_date(model, cache, tmp_path):
    Image.new("RGB", (9, 9), "red").save(path := tmp_path / "photo.bmp")
    assert count_computed(model, [path], cache) == 1
    before = path.stat()
    Image.new("RGB", (9, 9), "blue").save(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert count_computed(model, [path], cache) == 1


@pytest.mark.parametrize(("share", "missing"), [(0, 7), (0.002, 7), (0.5, 4), (0.999, 1)])
def test_a_run_that_was_killed_at_any_byte_resumes(share, missing, model, photos, cache):
    model.encode(photos, cache=cache)
    (path,) = cache.glob("*.features")
    os.truncate(path, int(share * path.stat().st_size))
    assert count_computed(model, photos, cache) == missing


def test_an_unreadable_photo_loses_no_finished_batch(model, photos, cache, tmp_path):
    (damaged := tmp_path / "damaged.jpg").write_text("<html>")
    with pytest.raises(OSError, match=r"damaged\.jpg"):
        model.encode([*photos[:6], damaged], cache=cache, batch_size=3)
    assert count_computed(model, photos, cache) == 1


def test_what_cannot_be_right_is_refused(model, photos, cache):
    features = model.encode(photos, cache=cache)
    shutil.rmtree(cache)
    model.encode(photos[::-1], cache=cache)
    with pytest.raises(OSError, match="call encode again"):
        features[:2]
    with pytest.raises(ValueError, match="got none"):
        model.encode([])
    model.backbone.model.layer4[0].bn2.bias.data += 1e6
    with pytest.raises(ValueError, match="range of float16"):
        model.encode(photos, cache=cache)


def test_a_complete_cache_is_only_read(model, photos, cache, monkeypatch):
    model.encode(photos, cache=cache)
    for lock in cache.glob("*.lock"):
        lock.unlink()
    opening = Path.open

    def read_only(path, mode="r", *args, **options):  # Permissions do not hold for root.
        if mode not in ("r", "rb"):
            raise PermissionError(path)
        return opening(path, mode, *args, **options)

    monkeypatch.setattr(Path, "open", read_only)
    assert count_computed(model, photos[::-1], cache) == 0
    assert len([*cache.iterdir()]) == 1
    with pytest.raises(PermissionError):
        model.encode([Image.new("RGB", (9, 9))], cache=cache)


def test_a_cache_works_under_autocast_and_notices_other_pixels(photos, cache, monkeypatch):
    model = tiny("mladg")
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(model.encode(photos, cache=cache)[:], model.encode(photos)[:], **HALF)
    assert count_computed(model, photos, cache) == 7
    monkeypatch.setattr(_cache, "READING_VERSION", 0)
    assert count_computed(model, photos, cache) == 7


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("on_disk", [False, True])
def test_one_run_finds_all_damaged_photos(on_disk, workers, model, photos, cache, tmp_path):
    bad = [tmp_path / "empty.jpg", tmp_path / "also empty.jpg", tmp_path / "missing.jpg"]
    for path in bad[:2]:
        path.touch()
    mixed, found = [bad[0], *photos[:2], *bad[1:], photos[2].read_bytes()], {}
    options = {"cache": cache if on_disk else None, "on_error": found.__setitem__, "batch_size": 2}
    features = model.encode(mixed, workers=workers, **options)
    assert found.keys() == set(bad)
    assert features.readable.tolist() == [False, True, True, False, False, True]
    assert_close(features[features.readable], by_hand(model, photos[:3]), **HALF)
    with pytest.raises(ValueError, match=r"row 3, which was skipped.*features\.readable"):
        features[2:]
    with pytest.raises(ValueError, match="none that can be read"):
        model.encode(bad, **options)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("on_disk", [False, True])
def test_a_dataloaders_workers_read_features_wherever_the_head_is(on_disk, photos, cache, device):
    model = tiny().to(device)
    expected = by_hand(model, photos).cpu()
    model.head.to("meta" if device.type == "cpu" else device)
    features = model.encode(photos, cache=cache if on_disk else None)
    [batch] = DataLoader(features, batch_size=7, num_workers=1, multiprocessing_context="fork")
    assert_close(batch, expected, **HALF)
    assert not features[:2].is_cpu
