"""A folder holds the old model or the new one, whatever stops a save."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from mlcls import Classifier
from mlcls.metrics import Calibration
from mlcls.storage import _folder
from tests.model.saves import contents, edit_config, tiny


def assert_holds(folder, model):
    loaded = Classifier.from_pretrained(folder)
    assert loaded.class_names == model.class_names
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def snapshots_of_save(model, folder, monkeypatch):
    """Copies of the folder before and after each rename: all that a kill can leave."""
    copies, replace = [], os.replace

    def snapshot():
        copies.append(shutil.copytree(folder, folder.with_name(f"{folder.name}-{len(copies)}")))

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *paths: (snapshot(), replace(*paths), snapshot()))
        model.save_pretrained(folder)
    return copies


@pytest.mark.parametrize("previous", ["format 1", "the same architecture"])
def test_a_kill_leaves_one_whole_model(previous, saved, monkeypatch):
    if previous != "format 1":
        tiny(class_names=list("abcde")).save_pretrained(saved)
        edit_config(saved, "class_names", value=list("edits"))
    old, new = Classifier.from_pretrained(saved), tiny(class_names=list("vwxyz"))
    *unfinished, finished = snapshots_of_save(new, saved, monkeypatch)
    assert len(unfinished) == 3
    for folder in unfinished:
        assert_holds(folder, old)
    assert_holds(finished, new)

    # The next save starts from between the two renames, and may be killed too.
    *unfinished, _ = snapshots_of_save(new, between := unfinished[1], monkeypatch)
    for folder in unfinished:
        assert_holds(folder, old)
    assert_holds(between, new)
    assert {path.name for path in between.iterdir()} == {path.name for path in saved.iterdir()}
    assert not list(between.glob(".*"))


def test_the_config_of_another_save_is_refused(tmp_path):
    for names in ("abcde", "vwxyz"):
        tiny(class_names=list(names)).save_pretrained(tmp_path / names)
    shutil.copy(tmp_path / "vwxyz" / "config.json", tmp_path / "abcde")
    with pytest.raises(ValueError, match="different saves"):
        Classifier.from_pretrained(tmp_path / "abcde")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_an_interrupted_rename_leaves_the_previous_save(name, saved, monkeypatch):
    def interrupt(source, target, replace=os.replace):
        if Path(source).name == name:
            raise KeyboardInterrupt
        replace(source, target)

    before = contents(saved)
    monkeypatch.setattr(os, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tiny().save_pretrained(saved)
    assert contents(saved) == before


def test_a_write_that_the_system_refuses_is_an_os_error_and_loses_nothing(saved):
    resource = pytest.importorskip("resource")
    model, before = tiny(), contents(saved)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
    try:
        with pytest.raises(OSError, match=r"model\.safetensors") as caught:
            model.save_pretrained(saved)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert caught.value.errno == errno.EFBIG
    assert contents(saved) == before


def test_writers_of_one_folder_take_turns(tmp_path):
    def write(number):
        config = {"format_version": 2, "number": number, "backbone": {}, "head": {}}
        _folder.write(tmp_path, config, {"number": torch.full((10**5,), number)}, {})

    with ThreadPoolExecutor(4) as writers:
        list(writers.map(write, range(8)))
    config, tensors, _ = _folder.read(tmp_path)
    assert tensors["number"][0] == config["number"]


@pytest.mark.parametrize("renames", [1, 2])
@pytest.mark.parametrize("before", ["_read_config", "_read_weights"])
def test_a_load_that_a_save_interrupts_gets_one_whole_model(before, renames, tmp_path, monkeypatch):
    folder, models = tmp_path / "model", [tiny(class_names=list(n)) for n in ("abcde", "vwxyz")]
    models[0].save_pretrained(folder)
    later = snapshots_of_save(models[1], shutil.copytree(folder, tmp_path / "next"), monkeypatch)
    read = getattr(_folder, before)

    def overtaken(path):
        monkeypatch.setattr(_folder, before, read)
        shutil.rmtree(folder)
        later[2 * renames - 1].rename(folder)
        return read(path)

    monkeypatch.setattr(_folder, before, overtaken)
    assert_holds(folder, models[renames - 1])


@pytest.mark.parametrize("config", ['{"model_type": "vit"}', '{"format_version": 1}', "a: 1", None])
def test_the_files_of_another_program_are_not_replaced(config, tmp_path):
    if config is not None:
        (tmp_path / "config.json").write_text(config)
    save_file({"weight": torch.ones(1)}, tmp_path / "model.safetensors")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="not written by mlcls"):
        tiny().save_pretrained(tmp_path)
    assert contents(tmp_path) == before


def test_a_drive_that_refuses_chmod_takes_a_save(saved, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "chmod", refuse)
    (model := tiny()).save_pretrained(saved)
    assert_holds(saved, model)


def test_a_loaded_model_does_not_depend_on_its_file(tmp_path):
    model = tiny("ml_gcn", hidden=8, graph=torch.rand(5, 5))
    model.thresholds, model.calibration = torch.ones(5), Calibration(torch.ones(5), torch.ones(5))
    model.save_pretrained(tmp_path)
    loaded, path = Classifier.from_pretrained(tmp_path), tmp_path / "model.safetensors"
    with path.open("r+b") as file:  # as cp does
        file.write(bytes(path.stat().st_size))
    assert torch.cat([loaded.thresholds, loaded.calibration.scale, loaded.calibration.bias]).all()
    assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
