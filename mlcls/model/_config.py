"""The parts of a model as JSON, and the parts built from that.

A config is untrusted: it can choose among known architectures and registered heads, and can never
name a file, a download or an import.
"""

import math
from typing import Any

import numpy as np
import torch
from timm.data.transforms import str_to_interp_mode
from torch import Tensor, nn

from mlcls._checks import check_choice
from mlcls.backbone import Backbone, _timm, _transformers, insert_fused_attention
from mlcls.backbone._backbone import WHOLE_PHOTO
from mlcls.backbone._insertion import inserted_attention
from mlcls.heads.registry import create_head, list_heads, recipe_of, registration
from mlcls.layers import FusedAttention

FORMAT_VERSION = 2
MAX_SIDE = 8192
# A larger side is taken only if the weights were saved at it, or are too old to tell.
MAX_EDITED_SIDE = 2048

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def describe_backbone(backbone: Backbone, tensors: Tensors) -> Json:
    """Its description, which refers to `tensors` for the tensors among its options."""
    name, options = backbone._library.describe(backbone.model)
    attention = inserted_attention(backbone)
    return {
        "name": name,
        "num_stages": backbone.num_stages,
        "embedding": backbone.embedding,
        "options": encode(options, "options.backbone", tensors),
        "fused_attention": {"gate": attention[0].gate} if attention else None,
        "trainable": backbone._frozen_as_asked(),
    }


def build_backbone(spec: Json, preprocessing: Json, tensors: Tensors) -> Backbone:
    library = _transformers if spec["name"].startswith(_transformers.PREFIX) else _timm
    model = library.rebuild(spec["name"], decode(spec["options"], tensors), preprocessing)
    backbone = Backbone(
        model,
        img_size=preprocessing["input_size"][1:],
        num_stages=spec["num_stages"],
        embedding=spec.get("embedding", False),
    )
    if backbone.input_size[0] != preprocessing["input_size"][0]:
        raise ValueError(f"expected an input_size that starts with {backbone.input_size[0]}")
    if spec["fused_attention"] is not None:
        insert_fused_attention(backbone, **spec["fused_attention"])
    return backbone if spec.get("trainable") is None else backbone.freeze(spec["trainable"])


def describe_head(head: nn.Module, trunk: nn.Module, tensors: Tensors) -> Json:
    recipe: Any = recipe_of(head)
    return {
        "name": recipe.name,
        "in_channels": recipe.in_channels or getattr(trunk, "channels", None),
        "num_classes": recipe.num_classes or head.num_classes,
        "options": encode(recipe.options, "options.head", tensors),
    }


def build_head(spec: Json, trunk: nn.Module, tensors: Tensors) -> nn.Module:
    if spec["name"] not in list_heads():
        raise ValueError(
            f"expected head to be one of {', '.join(list_heads())}, got {spec['name']!r}, which is "
            "not registered; import the code that registers it before loading"
        )
    if spec["num_classes"] > sum(tensor.numel() for tensor in tensors.values()):
        raise ValueError(f"expected weights for {spec['num_classes']:,} classes, got fewer")
    options = registration(spec["name"]).upgrade(decode(spec["options"], tensors))
    # Format 1 left the width to the backbone.
    in_channels: Any = spec.get("in_channels") or trunk.channels
    return create_head(spec["name"], in_channels, spec["num_classes"], **options)


def describe_preprocessing(trunk: Any) -> Json | None:
    """What any trunk states in its `input_size`, `mean`, `std` and, if it has one, `resizing`."""
    if not all(hasattr(trunk, name) for name in ("input_size", "mean", "std")):
        return None
    resizing = WHOLE_PHOTO | getattr(trunk, "resizing", {})
    preprocessing = {
        "input_size": [int(side) for side in trunk.input_size],
        "mean": [float(value) for value in trunk.mean],
        "std": [float(value) for value in trunk.std],
        **{key: resizing[key] for key in WHOLE_PHOTO},
    }
    check_preprocessing(preprocessing, MAX_SIDE)
    return preprocessing


def apply_preprocessing(trunk: Any, preprocessing: Json) -> None:
    for name in ("input_size", "mean", "std"):
        setattr(trunk, name, tuple(preprocessing[name]))
    trunk.resizing = {key: preprocessing[key] for key in WHOLE_PHOTO}


def check_preprocessing(preprocessing: Json, max_side: int) -> None:
    mean, std, size = (preprocessing[key] for key in ("mean", "std", "input_size"))
    if len(size) != 3 or not all(type(side) is int and side > 0 for side in size):
        raise ValueError(f"expected input_size to be [channels, height, width], got {size}")
    if max(size) > max_side:
        raise ValueError(f"expected an input_size within the limit of {max_side:,}, got {size}")
    for name, values, lowest in (("mean", mean, -math.inf), ("std", std, 0)):
        if len(values) not in (1, size[0]) or not all(lowest < v < math.inf for v in values):
            raise ValueError(
                f"expected {name} to hold a finite{', positive' * (lowest == 0)} number for each "
                f"of {size[0]} channels, got {values}"
            )
    if preprocessing["crop_pct"] is not None and not 0.1 <= preprocessing["crop_pct"] <= 10:
        raise ValueError(f"expected crop_pct from 0.1 to 10, got {preprocessing['crop_pct']}")
    check_choice(
        "crop_mode", preprocessing["crop_mode"] or "center", ("squash", "center", "border")
    )
    try:
        str_to_interp_mode(preprocessing["interpolation"])
    except KeyError as error:
        raise ValueError(f"expected an interpolation such as 'bilinear', got {error}") from None


def encode(value: Any, path: str, tensors: Tensors) -> Any:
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
    if isinstance(value, np.ndarray):
        return {"$array": encode(torch.tensor(value), path, tensors)}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}.{index}", tensors) for index, item in enumerate(value)]
        return {"$tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: encode(item, f"{path}.{key}", tensors) for key, item in value.items()}
    if value is FusedAttention:
        return {"$layer": "FusedAttention"}
    raise ValueError(
        f"JSON cannot hold {path} = {value!r}; give layers by name, as in act_layer='gelu'"
    )


def decode(value: Any, tensors: Tensors) -> Any:
    match value:
        case {"$float": text}:
            return float(text)
        case {"$tensor": path}:
            return tensors[path]
        case {"$array": tensor}:
            return decode(tensor, tensors).numpy()
        case {"$tuple": items}:
            return tuple(decode(items, tensors))
        case {"$layer": "FusedAttention"}:
            return FusedAttention
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
        case list():
            return [decode(item, tensors) for item in value]
    return value
