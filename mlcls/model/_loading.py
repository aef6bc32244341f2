"""From a saved folder, of any format so far, to a `Classifier`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlcls.backbone import inner_backbone
from mlcls.metrics import Calibration
from mlcls.model import _config, _folder
from mlcls.model._config import Json, Tensors
from mlcls.model._weights import check_fits, check_same, fill, of_part, restore, saved_state

_ADDED_IN_FORMAT_2 = {"single_label": False, "thresholds": None, "calibration": None}


def load(cls: type, folder: Path, backbone: nn.Module | None, head: nn.Module | None) -> Any:
    """Build the parts that were not given, and fill the others once all is known to fit."""
    config, tensors, metadata = _folder.read(folder)
    config = _ADDED_IN_FORMAT_2 | config
    given = {"backbone": backbone, "head": head}
    with _blaming_the_config(folder, config):
        _check_belong_together(config, metadata)
        weights_only = {part: config[part]["class"] for part in given if not config[part]["name"]}
    for part, module in given.items():
        if module is not None:
            _check_given(part, module, tensors)
        elif part in weights_only:
            raise ValueError(
                f"the {part} in {folder} is a {weights_only[part]}, which a config cannot "
                f"describe; build one, and have it filled by from_pretrained(..., {part}=module)"
            )

    with _blaming_the_config(folder, config), torch.random.fork_rng(devices=[]):
        preprocessing = config["preprocessing"]
        if backbone is None:
            backbone = _config.build_backbone(config["backbone"], preprocessing, tensors)
            restore("backbone", backbone, of_part(tensors, "backbone"))
        if head is None:
            head = _config.build_head(config["head"], backbone, tensors)
            restore("head", head, of_part(tensors, "head"))
            head.to(next(backbone.parameters(), torch.empty(0)).device)
        model = cls(backbone, head, class_names=config["class_names"])
        _restore_prediction(model, config, tensors)
        # Only a subclass can have tensors outside the two parts.
        state = saved_state(model) | {k: t for k, t in tensors.items() if not _is_option(k)}
        check_fits("model", model, state, f"in a {cls.__name__}")
    fill(model, state)
    if preprocessing is not None:
        _config.apply_preprocessing(inner_backbone(backbone) or backbone, preprocessing)
    return model


def _is_option(key: str) -> bool:
    return key.startswith("options.")


def _check_belong_together(config: Json, metadata: dict[str, str]) -> None:
    """Compare the config with what the weights carry, unless a tool has stripped that."""
    carried = {key: json.loads(value) for key, value in metadata.items() if key in config}
    for part in ("backbone", "head"):
        if part in carried:
            check_same(part, config[part], carried[part], "by the config")
    if "head" in carried and json.dumps(config.get("save_id")) != metadata.get("save_id", "null"):
        raise ValueError("the two files come from different saves")
    if (preprocessing := config["preprocessing"]) is not None:
        size = preprocessing.get("input_size")
        saved_size = (carried.get("preprocessing") or preprocessing).get("input_size")
        limit = _config.MAX_SIDE if size == saved_size else _config.MAX_EDITED_SIDE
        _config.check_preprocessing(preprocessing, limit)


def _check_given(part: str, module: nn.Module, tensors: Tensors) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(
            f"expected {part} to be a module to fill, got {type(module).__name__}; for a new head, "
            "load the model and call create_model(model.backbone, name, ...)"
        )
    try:
        check_fits(part, module, of_part(tensors, part), "in the given module")
    except ValueError as error:
        raise ValueError(f"expected a {part} like the one that was saved, but {error}") from None


def _restore_prediction(model: Any, config: Json, tensors: Tensors) -> None:
    if not isinstance(config["single_label"], bool):
        raise ValueError(f"expected single_label to be true or false, got {config['single_label']}")
    model.single_label = config["single_label"]
    model.thresholds = _config.decode(config["thresholds"], tensors)
    if config["calibration"] is not None:
        model.calibration = Calibration(**_config.decode(config["calibration"], tensors))


@contextmanager
def _blaming_the_config(folder: Path, config: Json) -> Iterator[None]:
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
