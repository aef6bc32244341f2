"""The folder of a saved model: `config.json` and `model.safetensors`."""

import json
import os
import shutil
from functools import reduce
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import huggingface_hub
import torch
from huggingface_hub.constants import CONFIG_NAME, SAFETENSORS_SINGLE_FILE
from huggingface_hub.errors import HFValidationError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from mlcls import _config
from mlcls._probing import probing, sample_image

_FILES = [CONFIG_NAME, SAFETENSORS_SINGLE_FILE]
_PARTS = ("backbone", "head")


def save(model: Any, class_names: list[str] | None, directory: str | os.PathLike[str]) -> None:
    try:
        config, options = _config.describe(model)
        tensors = {key: _plain_copy(value) for key, value in (model.state_dict() | options).items()}
        _check_rebuilds(model, json.loads(json.dumps(config)), tensors)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"cannot save this model: {error}. A model loads only if create_model can build it "
            "again; save any other with torch.save(model.state_dict(), path)"
        ) from error
    # The weights carry the description too, so that another model's config is recognised.
    metadata = {"format": "pt"} | {part: json.dumps(config[part]) for part in _PARTS}
    config = {
        "library_name": "mlcls",
        "format_version": _config.FORMAT_VERSION,
        "saved_with": {package: version(package) for package in ("timm", "torch")},
        **config,
        "class_names": class_names,
    }
    _write(Path(directory), config, tensors, metadata)


def locate(dir_or_hub_id: str | os.PathLike[str], **hub_options: Any) -> Path:
    """The folder itself or, for a string that is no path here, a download from the Hub."""
    if not isinstance(dir_or_hub_id, str) or os.path.exists(dir_or_hub_id):
        return Path(dir_or_hub_id)
    try:
        return Path(
            huggingface_hub.snapshot_download(dir_or_hub_id, allow_patterns=_FILES, **hub_options)
        )
    except (HFValidationError, RepositoryNotFoundError, FileNotFoundError) as error:
        raise FileNotFoundError(
            f"expected a folder or a Hub repository, but found neither at {dir_or_hub_id!r}: "
            f"{error}"
        ) from error


def load(folder: Path) -> tuple[Any, Any, list[str] | None]:
    """The backbone, the head and the class names."""
    for name in _FILES:
        if not (folder / name).is_file():
            raise FileNotFoundError(
                f"expected a folder written by save_pretrained, but there is no {folder / name}"
            )
    config = _read_config(folder / CONFIG_NAME)
    tensors, metadata = _read_weights(folder / SAFETENSORS_SINGLE_FILE)
    try:
        for part in _PARTS:
            if part in metadata:
                _check_same(part, config[part], json.loads(metadata[part]))
        model = _rebuild(config, tensors)
        return model.backbone, model.head, config["class_names"]
    except Exception as error:  # timm refuses a bad option with errors of every kind
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ValueError(
            f"{folder / CONFIG_NAME} does not match its weights, or is not valid: {reason}. Use "
            "both files of one save, and give changes to from_pretrained as arguments"
        ) from error


def _plain_copy(tensor: Tensor) -> Tensor:
    """A copy as safetensors wants it: dense, on the CPU, and sharing memory with no other."""
    if tensor.is_meta or type(tensor) is not Tensor:
        raise ValueError("its weights are sharded or on the meta device; gather them first")
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()


def _rebuild(config: dict[str, Any], tensors: dict[str, Tensor]) -> nn.ModuleDict:
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = nn.ModuleDict(dict(zip(_PARTS, _config.build(config, tensors), strict=True)))
    saved = {key: value for key, value in tensors.items() if not key.startswith("options.")}
    shapes = [
        {k: tuple(v.shape) for k, v in state.items()} for state in (model.state_dict(), saved)
    ]
    _check_same("weights", *shapes)
    for name, part in model.items():
        dtypes = [saved[key].dtype for key, _ in part.named_parameters(prefix=name)]
        part.to(reduce(torch.promote_types, dtypes))
    model.load_state_dict(saved)
    return model


def _check_same(path: str, described: Any, found: Any) -> None:
    """Name the first place at which two nested dictionaries differ."""
    if isinstance(described, dict) and isinstance(found, dict):
        for key in described | found:
            _check_same(f"{path}.{key}", described.get(key, "absent"), found.get(key, "absent"))
    elif described != found:
        raise ValueError(f"{path} is {described} by the config but {found} in the model")


def _check_rebuilds(model: Any, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Catch the changes that leave the weights' shapes alone, such as a new stride or a hook."""
    rebuilt = _rebuild(config, tensors).eval()
    size = model.backbone.input_size
    with probing(model), torch.no_grad():
        features = model.backbone(sample_image(model.backbone, size))
        backbone = rebuilt["backbone"].to(next(model.backbone.parameters()).device)
        _check_outputs("backbone", features, backbone(sample_image(backbone, size)))
        head = rebuilt["head"].to(next(model.head.parameters()).device)
        expected = model.head(_cast_for(model.head, features))
        _check_outputs("head", expected, head(_cast_for(head, features)))


def _cast_for(head: nn.Module, features: Any) -> Any:
    """A half-precision backbone may have a float32 head, which autocast reconciles in use."""
    weight = next(head.parameters())
    return features.to(weight) if isinstance(features, Tensor) else [f.to(weight) for f in features]


def _check_outputs(part: str, expected: Any, actual: Any) -> None:
    if not all(map(_close, expected, actual)):
        raise ValueError(f"its {part} was changed after it was built, and gives other outputs")


def _close(expected: Tensor, actual: Tensor) -> bool:
    # Equal but for the choice of kernels, which follows the memory format and may use TF32.
    tolerance = max(10 * torch.finfo(expected.dtype).eps, 1e-2 if expected.is_cuda else 1e-4)
    expected, actual = (tensor.float().nan_to_num(0, 0, 0) for tensor in (expected, actual))
    return expected.shape == actual.shape and bool(
        (expected - actual).norm() <= tolerance * expected.norm()
    )


def _write(
    folder: Path, config: dict[str, Any], tensors: dict[str, Tensor], metadata: dict[str, str]
) -> None:
    """Write both files aside, then rename them into place."""
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".saving-", dir=folder) as temporary:
        new_config, new_weights, old_config = (Path(temporary, name) for name in [*_FILES, "old"])
        new_config.write_text(json.dumps(config, indent=2, ensure_ascii=False) + "\n", "utf-8")
        save_file(tensors, new_weights, metadata)
        shutil.copymode(new_config, new_weights)  # safetensors makes files for the owner alone
        for path in (new_config, new_weights):
            with path.open("r+b") as file:
                os.fsync(file.fileno())
        if (folder / CONFIG_NAME).exists():
            shutil.copy(folder / CONFIG_NAME, old_config)
        try:
            os.replace(new_config, folder / CONFIG_NAME)
            os.replace(new_weights, folder / SAFETENSORS_SINGLE_FILE)
        finally:
            if old_config.exists() and new_weights.exists() and not new_config.exists():
                os.replace(old_config, folder / CONFIG_NAME)


def _read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is truncated or is not JSON ({error}); copy it again") from error
    found = config.get("format_version") if isinstance(config, dict) else None
    if not isinstance(found, int) or found < 1:
        raise ValueError(
            f"expected a config with a format_version, as save_pretrained writes, but {path} has "
            "none; for a timm model, use mlcls.create_model('hf-hub:...' or 'local-dir:...')"
        )
    if found > _config.FORMAT_VERSION:
        raise ValueError(
            f"expected format version {_config.FORMAT_VERSION} or older, but {path} has the newer "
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
