"""The two files of a saved model, replaced together or not at all.

A save writes both aside, then renames the config and last the weights. Until then the previous
config waits beside the new weights, where a reader finds it if the save was killed in between.
"""

import hashlib
import json
import os
import re
import shutil
from pathlib import Path
from tempfile import gettempdir, mkdtemp
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import CONFIG_NAME, SAFETENSORS_SINGLE_FILE
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from mlcls.model._config import FORMAT_VERSION

CONFIG, WEIGHTS = CONFIG_NAME, SAFETENSORS_SINGLE_FILE
_ASIDE, _PREVIOUS = ".saving-", "previous.json"


def write(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    # Ranks that all save to one folder take turns, or one would clear what another is writing.
    user_and_folder = os.path.expanduser("~") + str(folder.resolve())
    key = hashlib.sha256(os.fsencode(user_and_folder)).hexdigest()[:16]
    with FileLock(Path(gettempdir(), f"mlcls-{key}.lock")):
        _settle(folder)
        try:
            aside = Path(mkdtemp(prefix=_ASIDE, dir=folder))
            shutil.copymode(folder, aside)  # so that other readers find the previous config
            text = json.dumps(config, indent=2, ensure_ascii=False) + "\n"
            (aside / CONFIG).write_text(text, "utf-8")
            _write_weights(aside / WEIGHTS, tensors, metadata)
            shutil.copymode(aside / CONFIG, aside / WEIGHTS)  # safetensors lets only the owner read
            if (folder / CONFIG).exists():
                shutil.copy(folder / CONFIG, aside / _PREVIOUS)
            for path in aside.iterdir():
                with path.open("r+b") as file:
                    os.fsync(file.fileno())
            os.replace(aside / CONFIG, folder / CONFIG)
            os.replace(aside / WEIGHTS, folder / WEIGHTS)
        finally:
            _settle(folder)


def read(folder: Path) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, str]]:
    """The config, the tensors, and what the weights say of themselves."""
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"expected a folder written by save_pretrained, but there is no {folder / name}"
            )
    return _read_config(_config_of_weights(folder)), *_read_weights(folder / WEIGHTS)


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


def _write_weights(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:  # which it raises for a full disk too
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise


def _read_config(path: Path) -> dict[str, Any]:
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
    if found > FORMAT_VERSION:
        raise ValueError(
            f"expected format version {FORMAT_VERSION} or older, but {path} has the newer "
            f"format {found}; upgrade mlcls to load it"
        )
    return config


def _read_weights(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, framework="pt") as file:
            return {key: file.get_tensor(key) for key in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except SafetensorError as error:
        raise ValueError(
            f"{path} is truncated or is not a safetensors file ({error}); copy it again or, in a "
            "git clone, run `git lfs pull`"
        ) from error
