"""Saved weights outlive the renaming of layers between releases of transformers.

It maps the names of its published checkpoints to today's. So a save notes those names, and loading
goes from them through that same mapping.
"""

from copy import deepcopy
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor, nn

from mlcls.backbone._depth import plain_name
from mlcls.backbone._transformers import owns
from mlcls.backbone.backbone import Backbone

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# DINOv2's layers from release 5.27 on, which earlier releases cannot map to their published names.
_OF_DINOV2 = {
    "attention.q_proj": "attention.attention.query",
    "attention.k_proj": "attention.attention.key",
    "attention.v_proj": "attention.attention.value",
    "attention.o_proj": "attention.output.dense",
    "mlp.down_proj": "mlp.weights_out",
}


def published_names(trunk: nn.Module) -> dict[str, str]:
    """For each key of a trunk's state dict that checkpoints of transformers call otherwise, how."""
    prefix, model = _model_within(trunk)
    if model is None:
        return {}
    from transformers.core_model_loading import PrefixChange, rename_source_key

    renamings, _ = _mapping(model)
    back = [step.reverse_transform() for step in renamings[::-1] if type(step) is not PrefixChange]
    names = {
        key: rename_source_key(key, back, [])[0] for key in map(plain_name, model.state_dict())
    }
    return {prefix + key: prefix + name for key, name in names.items() if name != key}


def current_weights(
    trunk: nn.Module, saved: dict[str, Tensor], published: dict[str, str]
) -> dict[str, Tensor]:
    """A trunk's saved tensors under today's names, given the `published_names` of that save."""
    prefix, model = _model_within(trunk)
    own = {plain_name(key) for key in trunk.state_dict()}
    if isinstance(trunk, Backbone):
        trunk._rename_bare(saved := dict(saved), "")
    if model is None or saved.keys() <= own:
        return saved
    from transformers.core_model_loading import rename_source_key

    renamings, converters = _mapping(model)
    if not renamings and model.config.model_type.startswith("dinov2"):
        return _as_published_dinov2(saved)
    converter_of = {pattern: each for each in converters for pattern in each.source_patterns}
    current, to_convert = {}, dict[str, Any]()
    for key, tensor in saved.items():
        source = published.get(key, key).removeprefix(prefix)
        name, pattern = rename_source_key(source, renamings, converters)
        if prefix + name not in own:
            current[key] = tensor
        elif pattern is None:
            current[prefix + name] = tensor
        else:  # one layer has become several, or several one
            converter = to_convert.setdefault(name, deepcopy(converter_of[pattern]))
            converter.add_tensor(name, source, pattern, tensor)
    for name, converter in to_convert.items():
        converted = converter.convert(name, model=model, config=model.config)
        current |= {
            prefix + key: t[0] if isinstance(t, list) else t for key, t in converted.items()
        }
    return current


def _as_published_dinov2(saved: dict[str, Tensor]) -> dict[str, Tensor]:
    published = {}
    for key, tensor in saved.items():
        if "mlp.gate_proj" in key:
            halves = [tensor, saved[key.replace("gate_proj", "up_proj")]]
            published[key.replace("gate_proj", "weights_in")] = torch.cat(halves)
        elif "mlp.up_proj" not in key:
            for later, name in _OF_DINOV2.items():
                key = key.replace(later, name)
            published[key] = tensor
    return published


def _model_within(trunk: nn.Module) -> tuple[str, "PreTrainedModel | None"]:
    for name, module in trunk.named_modules():
        if owns(module):
            return plain_name(f"{name}.").lstrip("."), cast("PreTrainedModel", module)
    return "", None


def _mapping(model: "PreTrainedModel") -> tuple[list, list]:
    """The steps from published names to today's: those that rename, and those that reshape."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    steps = get_model_conversion_mapping(model, add_legacy=False)
    renamings = [step for step in steps if isinstance(step, WeightRenaming)]
    return renamings, [step for step in steps if step not in renamings]
