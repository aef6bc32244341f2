"""Options as plain JSON, with their tensors kept apart. Decoding runs and imports nothing."""

import json
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlcls.layers import FusedAttention

Json = dict[str, Any]
Tensors = dict[str, Tensor]


def as_stored(options: Json, name: str) -> Json:
    """These options as they would be read back, or a `ValueError` that names one that cannot be."""
    tensors: Tensors = {}
    return decode(json.loads(json.dumps(encode(options, name, tensors))), tensors)


def check_same(path: str, first: object, second: object, source: str) -> None:
    """Name the first place at which two nested dictionaries differ."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in first | second:
            check_same(f"{path}.{key}", first.get(key, "absent"), second.get(key, "absent"), source)
    elif first != second:
        raise ValueError(f"{path} is {first} {source} but {second} in the weights")


def encode(value: object, path: str, tensors: Tensors) -> Any:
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


def decode(value: object, tensors: Tensors) -> Any:
    match value:
        case {"$float": text}:
            return float(text)
        case {"$tensor": path}:
            return tensors[path].clone()  # or it would stay mapped to its file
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
