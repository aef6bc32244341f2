"""From a saved config and its weights to a model.

A config is untrusted: it can choose among known architectures and registered heads, and can never
name a file, a download or an import.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from mlcls import storage
from mlcls._checks import checked_class_names, repeated
from mlcls.backbone import (
    as_trunk,
    current_weights,
    rebuild_backbone,
    restore_sizes,
    set_preprocessing,
)
from mlcls.heads.registry import create_head, list_heads, registration
from mlcls.inference import Decisions, Fingerprint
from mlcls.layers.label_rules import Indexed
from mlcls.metrics import Calibration
from mlcls.model._old_decisions import Mark, judged_as_before
from mlcls.model._transfer import count_classes, rules_for
from mlcls.model._weights import ZeroStart, check_fits, fill, make_ready, of_part, saved_state
from mlcls.photos import Preprocessing
from mlcls.storage import Json, Tensors

Model = TypeVar("Model", bound=nn.Module)


def load(
    join: Callable[..., Model], folder: Path, trunk: nn.Module | None, head: nn.Module | None
) -> tuple[Model, Decisions]:
    """Build the parts that were not given, and fill all once all is known to fit."""
    config, weights = storage.read(folder)
    as_saved = dict(sorted(weights.items()))
    with storage.blaming_the_config(folder, config):
        decisions, stated = _decisions(config), config["preprocessing"]
        preprocessing = None if stated is None else Preprocessing(**stated)
        weights_only = {
            part: config[part]["class"] for part in ("backbone", "head") if not config[part]["name"]
        }
    for part, module in (("backbone", trunk), ("head", head)):
        if not isinstance(module, nn.Module | None):
            raise TypeError(
                f"expected {part} to be a module to fill, got {type(module).__name__}; for a new "
                "head, load the model and call create_model(model.backbone, name, ...)"
            )
        if module is None and part in weights_only:
            raise ValueError(
                f"the {part} in {folder} is a {weights_only[part]}, which a config cannot "
                f"describe; build one, and have it filled by from_pretrained(..., {part}=module)"
            )
    if head is not None:
        weights = _fitted_to_given("head", head, config, weights)

    trunk_is_given = trunk is not None
    with storage.blaming_the_config(folder, config), torch.random.fork_rng(devices=[]), ZeroStart():
        if trunk is None:
            trunk = rebuild_backbone(config["backbone"], preprocessing or Preprocessing(**stated))
            weights = _renamed(trunk, config, weights)
            make_ready("backbone", trunk, of_part(weights, "backbone"))
        if head is None:
            head = rebuild_head(config["head"], trunk, weights)
            make_ready("head", head, of_part(weights, "head"))
            head.to(next(trunk.parameters(), torch.empty(0)).device)
    if trunk_is_given:
        trunk = as_trunk(trunk, head)
        weights = _fitted_to_given("backbone", trunk, config, weights)

    with storage.blaming_the_config(folder, config), torch.random.fork_rng(devices=[]):
        Decisions(decisions.class_names).check(config["head"].get("num_classes"))
        names = decisions.class_names
        if repeated(names or []):  # as earlier releases could save them
            names = None
        model = join(trunk, head, class_names=names)
        if any(rules := _indexed(config["rules"])):
            names = names or tuple(map(str, range(count_classes(head) or 0)))
            model.rules = rules_for(names, rules.implies(names), rules.one_of(names))
        marks = config["tuned_on"] or {}
        if config["format_version"] < 4:
            marks = {name: Mark(**mark) for name, mark in marks.items()}
        else:
            marks = {name: _fingerprint(**mark) for name, mark in marks.items()}
        # Only a subclass can have tensors outside the two parts.
        weights = saved_state(model) | weights
        check_fits("model", model, weights, f"in a {type(model).__name__}")
        if preprocessing is not None:
            set_preprocessing(trunk, preprocessing)
        restore_sizes(trunk, config["training_sizes"])
    fill(model, weights)
    if "maps_have_offset" in config["head"]:
        vars(head)["maps_have_offset"] = config["head"]["maps_have_offset"]
    if config["format_version"] < 3:  # These formats took the decisions to hold.
        return model, decisions.declared_for(model)
    if config["format_version"] == 3:
        return model, decisions.declared_for(model, judged_as_before(marks, model))
    return model, replace(decisions, tuned_on=marks).moved(as_saved, model.state_dict())


def rebuild_head(spec: Json, trunk: nn.Module, weights: Tensors) -> nn.Module:
    if spec["name"] not in list_heads():
        raise ValueError(
            f"expected head to be one of {', '.join(list_heads())}, got {spec['name']!r}, which is "
            "not registered; import the code that registers it before loading"
        )
    if spec["num_classes"] > sum(tensor.numel() for tensor in weights.values()):
        raise ValueError(f"expected weights for {spec['num_classes']:,} classes, got fewer")
    options = registration(spec["name"]).upgrade(dict(spec["options"]))
    # Format 1 left the width to the backbone.
    in_channels = spec["in_channels"] if spec.get("in_channels") else vars(trunk)["channels"]
    return create_head(spec["name"], in_channels, spec["num_classes"], **options)


def _decisions(config: Json) -> Decisions:
    names = config["class_names"]
    return Decisions(
        None if names is None else tuple(checked_class_names(names)),
        config["thresholds"],
        config["calibration"] and Calibration(**config["calibration"]),
        config["single_label"],
    )


def _fingerprint(preprocessing: Json | None, rules: Json, weights: Tensor) -> Fingerprint:
    stated = None if preprocessing is None else Preprocessing(**preprocessing)
    return Fingerprint(stated, _indexed(rules), weights)


def _indexed(rules: Json) -> Indexed:
    return Indexed(*(tuple(map(tuple, rules[part])) for part in Indexed._fields))


def _renamed(trunk: nn.Module, config: Json, weights: Tensors) -> Tensors:
    published = config["backbone"].get("published_names", {})
    own = current_weights(trunk, of_part(weights, "backbone"), published)
    others = {key: tensor for key, tensor in weights.items() if not key.startswith("backbone.")}
    return {f"backbone.{key}": tensor for key, tensor in own.items()} | others


def _fitted_to_given(part: str, module: nn.Module, config: Json, weights: Tensors) -> Tensors:
    try:
        weights = _renamed(module, config, weights) if part == "backbone" else weights
        check_fits(part, module, of_part(weights, part), "in the given module")
    except ValueError as error:
        raise ValueError(f"expected a {part} like the one that was saved, but {error}") from None
    return weights
