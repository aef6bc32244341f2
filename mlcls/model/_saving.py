"""From a `Classifier` to its config and tensors, checked to come back as they are."""

import hashlib
import json
import os
import warnings
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from mlcls._checks import repeated
from mlcls.backbone import Backbone, _transformers
from mlcls.backbone.depth import plain_name
from mlcls.backbone.probing import probing, sample_image
from mlcls.heads.registry import recipe_of, sample_features
from mlcls.model import _config, _folder, _predicting
from mlcls.model._config import Json, Tensors
from mlcls.model._weights import of_part, restore, saved_state
from mlcls.model._wrappers import uncompiled

_CALLER = 4  # of save_pretrained, behind its decorator


def save(model: Any, directory: str | os.PathLike[str]) -> Json:
    """Write the folder, and return its config."""
    backbone, head = uncompiled(model.backbone), uncompiled(model.head)
    class_names = model._checked_names(model.class_names)
    preprocessing = _config.describe_preprocessing(backbone)
    tensors = {key: _plain_copy(value) for key, value in saved_state(model).items()}
    concerns = _concerns(model, tensors, class_names)

    parts = {"backbone": _weights_only(backbone), "head": _weights_only(head)}
    with probing(model), torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for part, describe in (("backbone", _backbone_config), ("head", _head_config)):
            try:
                parts[part] = describe(backbone, head, tensors) or parts[part]
            except (TypeError, ValueError) as error:
                concerns.append(
                    f"the {part} cannot be rebuilt from a config: {error}. Its weights are saved; "
                    f"to load them, build it yourself and call from_pretrained(..., {part}=module)"
                )

    calibration = _predicting.checked_calibration(model)
    prediction = {
        "thresholds": model.thresholds,
        "calibration": calibration and {"scale": calibration.scale, "bias": calibration.bias},
    }
    packages = ["timm", "torch"]
    if (parts["backbone"]["name"] or "").startswith(_transformers.PREFIX):
        packages.append("transformers")
    config = {
        "library_name": "mlcls",
        "format_version": _config.FORMAT_VERSION,
        "saved_with": {package: version(package) for package in packages},
        **parts,
        "preprocessing": preprocessing,
        "class_names": class_names,
        "single_label": bool(model.single_label),
        **_config.encode(prediction, "options.prediction", tensors),
    }
    # The weights carry these too, so that an edit or another save's config is recognised.
    config["save_id"] = hashlib.sha256(json.dumps(config).encode()).hexdigest()[:16]
    carried = ("backbone", "head", "preprocessing", "save_id")
    metadata = {"format": "pt"} | {key: json.dumps(config[key]) for key in carried}
    tensors |= {f"options.{k}": _plain_copy(t) for k, t in of_part(tensors, "options").items()}
    _folder.write(Path(directory), config, tensors, metadata)
    for concern in concerns:  # afterwards, so that a filter that raises them loses no training
        warnings.warn(concern, stacklevel=_CALLER)
    return config


def _concerns(model: Any, tensors: Tensors, class_names: list[str] | None) -> list[str]:
    concerns = _predicting.size_concerns(model)
    names = {plain_name(name) for name, _ in model.named_parameters()}
    # A buffer may hold infinities on purpose, as a mask does.
    if broken := [
        key for key, t in tensors.items() if (~t.isfinite() if key in names else t.isnan()).any()
    ]:
        concerns.append(
            f"saved {len(broken)} tensors with NaN or infinity, such as {', '.join(broken[:5])}; "
            "the training has probably diverged"
        )
    if repeats := repeated(class_names or []):
        concerns.append(
            f"saved the class names {repeats} more than once, so predictions mix them up"
        )
    return concerns


def _weights_only(part: nn.Module) -> Json:
    """The class is there for the user to read. Loading never looks it up."""
    return {"name": None, "class": type(part).__name__}


def _backbone_config(backbone: Any, head: nn.Module, tensors: Tensors) -> Json | None:
    if type(backbone) is not Backbone:
        return None
    preprocessing: Any = _config.describe_preprocessing(backbone)
    spec = json.loads(json.dumps(_config.describe_backbone(backbone, tensors)))
    image = sample_image(backbone, backbone._trial_size())
    _check_rebuilds(
        "backbone",
        backbone,
        lambda: _config.build_backbone(spec, preprocessing, tensors),
        image,
        tensors,
    )
    return spec


def _head_config(backbone: nn.Module, head: nn.Module, tensors: Tensors) -> Json | None:
    if (recipe := recipe_of(head)) is None:
        return None
    spec = json.loads(json.dumps(_config.describe_head(head, backbone, tensors)))
    if type(backbone) is Backbone:
        features = backbone(sample_image(backbone, backbone._trial_size()))
    else:
        features = sample_features(recipe._replace(in_channels=spec["in_channels"]))
    _check_rebuilds(
        "head", head, lambda: _config.build_head(spec, backbone, tensors), features, tensors
    )
    return spec


def _check_rebuilds(
    name: str, part: nn.Module, build: Callable[[], nn.Module], inputs: Any, tensors: Tensors
) -> None:
    """Catch even the changes that leave the weights' shapes alone, such as a stride or a hook."""
    with torch.device("cpu"):
        rebuilt = build().eval()
    restore(name, rebuilt, of_part(tensors, name))
    device = next(part.parameters(), torch.empty(0)).device
    try:
        expected = _run(part, inputs)
    except (RuntimeError, ValueError):  # It wants other inputs, so the shapes have to do.
        return
    with probing(rebuilt.to(device)):
        actual = _run(rebuilt, inputs)
    if not all(map(_close, expected, actual)):
        raise ValueError("it was changed after it was built, and gives other outputs")


def _run(module: nn.Module, inputs: Any) -> list[Tensor]:
    """A half-precision backbone may have a float32 head, which autocast reconciles in use."""
    weight = next(module.parameters(), torch.empty(0))
    return tree_leaves(module(tree_map(lambda tensor: tensor.to(weight), inputs)))


def _close(expected: Tensor, actual: Tensor) -> bool:
    # Equal but for the choice of kernels, which follows the memory format and may use TF32.
    tolerance = max(10 * torch.finfo(expected.dtype).eps, 1e-2 if expected.is_cuda else 1e-4)
    expected, actual = (tensor.float().nan_to_num(0, 0, 0) for tensor in (expected, actual))
    return expected.shape == actual.shape and bool(
        (expected - actual).norm() <= tolerance * expected.norm()
    )


def _plain_copy(tensor: Tensor) -> Tensor:
    """A copy as safetensors wants it: dense, on the CPU, and sharing memory with no other."""
    if type(tensor) is not Tensor or tensor.is_meta:
        raise ValueError(
            "expected a state dict of plain tensors, but this model's are sharded, quantised or on "
            "the meta device; load its gathered state dict into a new model, and save that"
        )
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True).contiguous()
