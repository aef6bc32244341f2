"""A model's description as JSON, and the model built from one.

A config is untrusted: it can choose among timm's architectures and this package's heads, and can
never name a file, a download or an import.
"""

import math
from typing import Any

import numpy as np
import timm
from timm.models import get_model_args
from torch import Tensor, nn

from mlcls._insertion import insert_fused_attention, inserted_attention
from mlcls._recipe import build_head, recipe_of
from mlcls.backbone import Backbone
from mlcls.layers import FusedAttention

FORMAT_VERSION = 1

_RESIZING = ("interpolation", "crop_pct", "crop_mode")
# Options with which timm would read, fetch or place something, rather than shape the model.
_LOADER_PREFIXES = ("pretrained", "checkpoint", "cache_dir", "model_", "device", "dtype")


def describe(model: Any) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config of a `Classifier`, and the tensors among its options, to which it refers."""
    backbone, recipe = model.backbone, recipe_of(model.head)
    if type(backbone) is not Backbone:
        raise ValueError(f"its backbone is a {type(backbone).__name__}, not an mlcls.Backbone")
    if recipe is None:
        raise ValueError("its head was not built by create_model, so its options are unknown")
    tensors: dict[str, Tensor] = {}
    attention = inserted_attention(backbone)
    config = {
        "backbone": {
            "name": _registered_name(backbone.model),
            "num_stages": backbone.num_stages,
            "options": _encode(_timm_options(backbone.model), "options.backbone", tensors),
            "fused_attention": {"gate": attention[0].gate} if attention else None,
        },
        "head": {
            "name": recipe.name,
            "num_classes": int(model.head.num_classes),
            "options": _encode(recipe.options, "options.head", tensors),
        },
        "preprocessing": {
            "input_size": list(backbone.input_size),
            "mean": [float(value) for value in backbone.mean],
            "std": [float(value) for value in backbone.std],
            **{key: backbone.resizing[key] for key in _RESIZING},
        },
    }
    return config, tensors


def build(config: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[Backbone, nn.Module]:
    """The backbone and head that a config describes, with random weights."""
    spec, preprocessing = config["backbone"], config["preprocessing"]
    name, options = spec["name"], _decode(spec["options"], tensors)
    if any(mark in name for mark in ":/\\") or not timm.is_model(name):
        raise ValueError(f"expected an architecture of timm {timm.__version__}, got {name!r}")
    if refused := [key for key in options if key.startswith(_LOADER_PREFIXES)]:
        raise ValueError(f"expected only options of the architecture, got {', '.join(refused)}")
    overlay = {"mean": tuple(preprocessing["mean"]), "std": tuple(preprocessing["std"])}
    model = timm.create_model(name, num_classes=0, pretrained_cfg_overlay=overlay, **options)
    size = preprocessing["input_size"][1:]
    backbone = Backbone(model, img_size=size, num_stages=spec["num_stages"])
    backbone.resizing = {key: preprocessing[key] for key in _RESIZING}
    if spec["fused_attention"] is not None:
        insert_fused_attention(backbone, **spec["fused_attention"])
    spec = config["head"]
    options = _decode(spec["options"], tensors)
    return backbone, build_head(spec["name"], backbone, spec["num_classes"], options)


def _registered_name(model: Any) -> str:
    """The name in timm's own registry, also for a model that came from the Hub or a folder."""
    source = getattr(model, "pretrained_cfg", {})
    if "architecture" not in source:
        raise ValueError("its backbone was not built by timm.create_model")
    tagged = f"{source['architecture']}.{source.get('tag')}"
    return tagged if tagged in timm.list_pretrained() else source["architecture"]


def _timm_options(model: Any) -> dict[str, Any]:
    # `get_model_args` leaves out the drop rates, and adds the lost classifier's size and pooling.
    given = getattr(model, "_model_args", {})
    options = given | get_model_args(model)
    options.pop("num_classes", None)
    if "global_pool" not in given:
        options.pop("global_pool", None)
    return options


def _encode(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """Plain JSON, in which `{"$kind": ...}` stands for what JSON lacks."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor):
        tensors[path] = value
        return {"$tensor": path}
    if isinstance(value, list | tuple):
        items = [_encode(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _encode(item, f"{path}.{key}", tensors) for key, item in value.items()}
    if value is FusedAttention:
        return {"$layer": "FusedAttention"}
    raise ValueError(
        f"JSON cannot hold {path} = {value!r}; give layers by name, as in act_layer='gelu'"
    )


def _decode(value: Any, tensors: dict[str, Tensor]) -> Any:
    match value:
        case {"$float": text}:
            return float(text)
        case {"$tensor": path}:
            return tensors[path]
        case {"$tuple": items}:
            return tuple(_decode(items, tensors))
        case {"$layer": "FusedAttention"}:
            return FusedAttention
        case dict():
            return {key: _decode(item, tensors) for key, item in value.items()}
        case list():
            return [_decode(item, tensors) for item in value]
    return value
