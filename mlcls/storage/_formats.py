"""Today's format, and the steps that bring each older one up to it."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mlcls.storage import _folder
from mlcls.storage._values import Json, Tensors, check_same, decode, encode

FORMAT_VERSION = 4
# What each format added, with the values that a save of the one before it stands for.
_ADDED: dict[int, Json] = {
    2: {"single_label": False, "thresholds": None, "calibration": None},
    3: {"tuned_on": None, "training_sizes": []},
    4: {"rules": {"implications": [], "groups": []}},
}
# The weights carry these entries too, so that an edit or another save's config is recognised.
_CARRIED = ("backbone", "head", "preprocessing", "save_id")
# A larger side is taken only if the weights were saved at it, or are too old to tell.
_MAX_EDITED_SIDE = 2048
_OPTIONS = "options"


class Saved(NamedTuple):
    """A config, which may hold tensors, and the weights that go with it."""

    config: Json
    weights: Tensors


def write(folder: Path, saved: Saved) -> None:
    tensors = dict(saved.weights)
    config = {"library_name": "mlcls", "format_version": FORMAT_VERSION}
    config |= encode(saved.config, _OPTIONS, tensors)
    config["save_id"] = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:16]
    metadata = {"format": "pt"} | {key: json.dumps(config[key]) for key in _CARRIED}
    _folder.write(folder, config, {key: _dense(t) for key, t in tensors.items()}, metadata)


def read(folder: Path) -> Saved:
    config, tensors, metadata = _folder.read(folder)
    if (found := config["format_version"]) > FORMAT_VERSION:
        raise ValueError(
            f"expected format version {FORMAT_VERSION} or older, but {folder / _folder.CONFIG} has "
            f"the newer format {found}; upgrade mlcls to load it"
        )
    for version in range(found + 1, FORMAT_VERSION + 1):
        config = _ADDED[version] | config
    with blaming_the_config(folder, config):
        _check_belong_together(config, metadata)
        weights = {key: t for key, t in tensors.items() if not key.startswith(f"{_OPTIONS}.")}
        return Saved(decode(config, tensors), weights)


@contextmanager
def blaming_the_config(folder: Path, config: Json) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError:
        raise
    except Exception as error:  # timm refuses a bad option with errors of every kind
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{folder / _folder.CONFIG} does not match its weights, or is not valid: {reason}. Use "
            "both files of one save, and give changes to from_pretrained as arguments. It was "
            f"saved with {config.get('saved_with')}"
        ) from error


def _check_belong_together(config: Json, metadata: dict[str, str]) -> None:
    """Compare the config with what the weights carry, unless a tool has stripped that."""
    carried = {key: json.loads(metadata[key]) for key in _CARRIED if key in metadata}
    for part in ("backbone", "head"):
        if part in carried:
            check_same(part, config[part], carried[part], "by the config")
    if "head" in carried and config.get("save_id") != carried.get("save_id"):
        raise ValueError("the two files come from different saves")
    size = (config["preprocessing"] or {}).get("input_size")
    if size and size != (carried.get("preprocessing") or {}).get("input_size", size):
        if max(size) > _MAX_EDITED_SIDE:
            raise ValueError(f"expected an input_size within the limit of {_MAX_EDITED_SIDE:,}")
        config["training_sizes"] = None  # Whoever edits the size has stated it.


def _dense(tensor: Tensor) -> Tensor:
    """A copy as safetensors wants it: on the CPU, and sharing memory with no other."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
