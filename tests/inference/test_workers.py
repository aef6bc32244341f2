"""Photos are read ahead in threads or processes, and nothing else shows which."""

import multiprocessing
import os
import select
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import count, cycle, islice

import numpy as np
import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from mlcls.inference import _workers
from mlcls.photos import Preprocessing
from tests.model.saves import tiny

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there are workers processes")
SMALL = Preprocessing((3, 4, 6), (0,), (1,))


@pytest.fixture
def model():
    return tiny(prior=0.5).eval()


def children_while(stream):
    """How many more child processes there are as each item arrives."""
    before = len(multiprocessing.active_children())
    return [len(multiprocessing.active_children()) - before for _ in stream]


@pytest.mark.parametrize("tiles", [1, 2])
@pytest.mark.parametrize("workers", [0, None, 1, 3])
def test_order_and_errors_survive_many_turns_of_the_ring(workers, tiles, photos, tmp_path):
    preprocessing = Preprocessing((3, 4, 6), (0,), (1,), tiles=tiles)
    (damaged := tmp_path / "damaged.jpg").write_text("<html>")
    kinds = [*photos, *map(str, photos), photos[0].read_bytes(), Image.open(photos[1])]
    kinds += [damaged, tmp_path / "missing.jpg", tmp_path, b""]
    chosen = np.random.default_rng(0).integers(len(kinds), size=300)
    readings = _workers.read_ahead([kinds[n] for n in chosen], preprocessing, workers, 5, False)
    for n, reading in zip(chosen, readings, strict=True):
        if n < 16:
            assert_close(tuple(reading), tuple(preprocessing.frame(kinds[n])))
        else:
            assert reading[0] is kinds[n]
            assert isinstance(reading[1], FileNotFoundError if n == 17 else OSError)


@pytest.mark.parametrize("workers", [None, 2])
def test_a_video_loop_may_reuse_its_array(workers, model, photos):
    def frames():
        frame = np.empty((3, 5, 3), np.uint8)
        for path in photos:
            frame[:] = Image.open(path)
            yield frame

    expected = model.predict_logits(photos, workers=0)
    assert_close(model.predict_logits(frames(), workers=workers), expected)
    assert_close(model.predict_logits(np.stack([*map(np.copy, frames())])), expected)


@pytest.mark.parametrize("workers", [0, None, 2])
def test_an_endless_stream_is_read_a_bounded_way_ahead(workers, model, photos, monkeypatch):
    monkeypatch.setattr(_workers, "usable_cores", lambda: 2)
    taken, before = count(), multiprocessing.active_children()
    endless = (photo for photo, _ in zip(cycle(photos), taken, strict=False))
    stream = model.predict_stream(endless, batch_size=8, workers=workers)
    rows = [prediction.probabilities for prediction in islice(stream, 210)]
    assert next(taken) <= 210 + 8 + 96
    assert torch.is_grad_enabled()
    stream.close()
    assert multiprocessing.active_children() == before
    assert_close(torch.stack(rows), model.predict_logits(photos).sigmoid().repeat(30, 1))


@on_linux
def test_by_default_only_a_long_list_on_a_gpu_gets_processes(photos, monkeypatch):
    monkeypatch.setattr(_workers, "usable_cores", lambda: 2)
    monkeypatch.setattr(_workers, "LONG", 10)

    def children(photos, on_gpu=True):
        return children_while(_workers.read_ahead(photos, SMALL, None, 4, on_gpu))

    assert children(photos * 2) == [2] * 14
    assert children(photos * 2, on_gpu=False) == [0] * 14
    assert children(photos) == children(photo for photo in photos) == [0] * 7
    assert children(photo for photo in photos * 2) == [0] * 10 + [2] * 4


@on_linux
def test_ranks_share_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert _workers.usable_cores() == 4


@pytest.mark.parametrize("platform", ["darwin", "win32"])
def test_other_systems_start_no_process(platform, photos, monkeypatch):
    monkeypatch.setattr(_workers.sys, "platform", platform)
    assert children_while(_workers.read_ahead(photos, SMALL, 2, 4, True)) == [0] * 7


def test_a_servers_threads_start_no_process(model, photos, monkeypatch):
    expected = model.predict(photos, progress=False)
    monkeypatch.delattr(os, "fork", raising=False)
    with ThreadPoolExecutor(4) as threads:
        answers = threads.map(lambda _: model.predict(photos, workers=2, progress=False), range(8))
        assert list(answers) == [expected] * 8


@on_linux
def test_a_dataloaders_worker_may_predict(model, photos):
    def predict(paths):
        return model.predict_logits(paths, workers=2, progress=False)

    [logits] = torch.utils.data.DataLoader(
        photos, batch_size=7, collate_fn=predict, num_workers=1, multiprocessing_context="fork"
    )
    assert_close(logits, model.predict_logits(photos))


@on_linux
def test_a_worker_that_dies_gives_an_error(model, photos, monkeypatch):
    frame, parent = Preprocessing.frame, os.getpid()

    def crashing(preprocessing, photo):
        if photo == str(photos[5]) and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return frame(preprocessing, photo)

    monkeypatch.setattr(Preprocessing, "frame", crashing)
    before = multiprocessing.active_children()
    with pytest.raises(RuntimeError, match=r"died.*workers=0"):
        model.predict([*photos, *[bytes(2**20)] * 60], workers=2, on_error="skip")
    assert multiprocessing.active_children() == before
    assert len(model.predict(photos[:5], workers=2)) == 5


UNGUARDED = """
import itertools, multiprocessing, os, signal, sys
import mlcls

multiprocessing.set_start_method("spawn")
model = mlcls.create_model("test_resnet", num_classes=2, img_size=32)
print(len(model.predict(sys.argv[1:], workers=2)), flush=True)
for _ in model.predict_stream(itertools.cycle(sys.argv[1:]), workers=2):
    print(len(multiprocessing.active_children()), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@on_linux
@pytest.mark.slow
def test_an_unguarded_script_runs_once_under_spawn_and_leaves_no_orphan(photos, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    with subprocess.Popen([sys.executable, script, *photos], stdout=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == [b"7\n", b"2\n"]
        # The pipe ends once every process that has inherited it is gone.
        assert select.select([process.stdout], [], [], 30)[0]
        assert process.stdout.read() == b""


def test_a_stream_gives_all_that_precedes_a_damaged_photo(model, photos):
    stream = model.predict_stream([*photos[:3], "nowhere.jpg", *photos], batch_size=8)
    assert [prediction.labels for prediction in islice(stream, 3)] == model.predict(
        [*photos[:3], *photos], batch_size=10
    )[:3]
    with pytest.raises(FileNotFoundError):
        next(stream)


@pytest.mark.parametrize("workers", [-1, 1.5, True, "2"])
def test_a_wrong_number_of_workers_is_refused_at_the_call(workers, model):
    with pytest.raises(ValueError, match="workers"):
        model.predict_stream([], workers=workers)
