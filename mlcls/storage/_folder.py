"""The two files of a saved model, replaced together or not at all.

A save writes both aside, then renames the config and last the weights. Until then the previous
config waits beside the new weights, where a reader finds it if the save was killed in between.
"""

import hashlib
import json
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir
from uuid import uuid4

from filelock import FileLock
from huggingface_hub.constants import CONFIG_NAME, SAFETENSORS_SINGLE_FILE
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mlcls.storage._values import Json, Tensors

CONFIG, WEIGHTS = CONFIG_NAME, SAFETENSORS_SINGLE_FILE
_ASIDE, _PREVIOUS = ".saving-", "previous.json"


def write(folder: Path, config: Json, tensors: Tensors, metadata: dict[str, str]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks that all save to one folder take turns, or one would clear what another is writing.
    user_and_folder = os.path.expanduser("~") + str(folder.resolve())
    key = hashlib.sha256(os.fsencode(user_and_folder)).hexdigest()[:16]
    with FileLock(Path(gettempdir(), f"mlcls-{key}.lock")):
        _check_is_ours(folder)
        _settle(folder)
        try:
            (aside := folder / f"{_ASIDE}{uuid4().hex}").mkdir()
            text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
            (aside / CONFIG).write_text(text, "utf-8")
            _write_weights(aside / WEIGHTS, tensors, metadata)
            with suppress(
                OSError
            ):  # safetensors lets only the owner read; some drives refuse chmod
                shutil.copymode(aside / CONFIG, aside / WEIGHTS)
            if (folder / CONFIG).exists():
                shutil.copyfile(folder / CONFIG, aside / _PREVIOUS)
            for path in aside.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            os.replace(aside / CONFIG, folder / CONFIG)
            os.replace(aside / WEIGHTS, folder / WEIGHTS)
        finally:
            _settle(folder)


def read(folder: Path) -> tuple[Json, Tensors, dict[str, str]]:
    """The config, the tensors, and what the weights say of themselves, all of one save."""
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"expected a folder written by save_pretrained, but there is no {folder / name}"
            )
    while True:  # again, if a save came in between
        before = _state(folder)
        try:
            found = _read_config(_config_of_weights(folder)), *_read_weights(folder / WEIGHTS)
        except (OSError, RuntimeError, ValueError):
            if _state(folder) == before:
                raise
        else:
            if _state(folder) == before:
                return found


def _state(folder: Path) -> list[object]:
    """Differs after either rename of a save, also one that falls within this call."""
    weights = folder / WEIGHTS
    files = [weights.stat(), (folder / CONFIG).stat()]
    config = _config_of_weights(folder)
    return [config, *((file.st_ino, file.st_mtime_ns) for file in [*files, weights.stat()])]


def _check_is_ours(folder: Path) -> None:
    """Refuse to replace the files of another program."""
    for name in (CONFIG, WEIGHTS):  # the weights speak only where there is no config
        if (path := folder / name).exists():
            with suppress(ValueError):
                entries = _read_config(path) if name == CONFIG else _read_weights(path)[1]
                if entries.keys() >= {"backbone", "head"}:
                    return
            raise FileExistsError(
                f"expected a new folder or an earlier save, but {path} was not written by mlcls, "
                "or is damaged; choose another folder, or delete that file"
            )


def _config_of_weights(folder: Path) -> Path:
    """`config.json`, unless a save replaced it and never got to the weights."""
    for previous in folder.glob(f"{_ASIDE}*/{_PREVIOUS}"):
        if not previous.with_name(CONFIG).exists() and previous.with_name(WEIGHTS).exists():
            return previous
    return folder / CONFIG


def _settle(folder: Path) -> None:
    """Undo a save that stopped halfway, and clear what saves have left."""
    if (config := _config_of_weights(folder)) != folder / CONFIG:
        os.replace(config, folder / CONFIG)
    for leftover in folder.glob(f"{_ASIDE}*"):
        shutil.rmtree(leftover, ignore_errors=True)


def _write_weights(path: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # which it raises for a full disk too
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise


def _read_config(path: Path) -> Json:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON ({error}); copy it again") from error
    found = config.get("format_version") if isinstance(config, dict) else None
    if not isinstance(found, int) or found < 1:
        raise ValueError(
            f"expected a config with a format_version, as save_pretrained writes, but {path} has "
            "none. For a model of timm or transformers, use mlcls.create_model(name, "
            "pretrained=True, ...), with the name 'local-dir:...', 'hf-hub:...' or "
            "'transformers:...'"
        )
    return config


def _read_weights(path: Path) -> tuple[Tensors, dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}); copy it again or, in a "
            "git clone, run `git lfs pull`"
        ) from error
