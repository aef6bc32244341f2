"""How to build, run and describe a timm model. It is a `Library`."""

import math
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from difflib import get_close_matches
from itertools import takewhile
from typing import Any

import timm
from timm.data import resolve_model_data_config
from timm.models import get_model_args, get_model_input_config, resolve_model_input_args
from torch import Tensor, nn

from mlcls.backbone._library import refuse_options
from mlcls.backbone._sizes import Size
from mlcls.backbone.depth import Matcher, plain_name
from mlcls.backbone.layout import TimmModel, is_shuffled, to_nchw
from mlcls.backbone.mending import mend_timm

# Options with which timm would read, fetch or place something, rather than shape the model.
_LOADER_PREFIXES = ("pretrained", "checkpoint", "cache_dir", "model_", "device", "dtype")
_ARCHITECTURE_OPTIONS = ("pretrained_window_size", "pretrained_window_sizes")


def create(name: str, pretrained: bool, size: Size | None, options: dict[str, Any]) -> nn.Module:
    if options.get("features_only") or options.get("num_classes"):
        raise ValueError(
            "expected neither features_only nor num_classes among timm's options; a backbone has "
            "no classifier, and num_stages chooses its maps"
        )
    if ":" not in name and "/" not in name and not timm.is_model(name):
        nearest = get_close_matches(name, timm.list_models(), n=1)
        raise ValueError(
            f"expected a name from timm.list_models(), got {name!r}"
            + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )
    given = options
    try:  # This passes the size on only to the models that take one.
        options = resolve_model_input_args(name, {"img_size": size}, **options)
    except (KeyError, ValueError) as error:
        if "/" not in name or (":" in name and isinstance(error, ValueError)):
            raise
        source = name.split(":", 1)[-1]
        raise ValueError(
            f"expected a model of timm, as 'hf-hub:owner/name' or 'local-dir:folder', got "
            f"{name!r}; for one of transformers, pass 'transformers:{source}'"
        ) from error
    if not options.get("checkpoint_path"):  # whose classifier must be there to be loaded
        options["num_classes"] = 0
    try:
        model = timm.create_model(pretrained=pretrained, **options)
    except AssertionError as error:  # often bare, as when MViT is given two different sides
        if size is None or "img_size" not in options:
            raise
        create(name, False, None, given)  # An error that remains is not the size's fault.
        raise ValueError(
            f"timm cannot build {name} for images of size {size}: {error!r}\nPlease choose another "
            "img_size; some models need a square."
        ) from error
    _check_usable(model)
    mend_timm(model)
    return model


def copy(model: TimmModel, size: Size | None, options: dict[str, Any]) -> nn.Module:
    refuse_options(list(options))
    _check_usable(model)
    twin = deepcopy(model)
    mend_timm(twin)
    built_for = get_model_input_config(twin)
    if size and built_for["fixed_input_size"] and size != built_for["input_size"][1:]:
        if not hasattr(twin, "set_input_size"):
            raise ValueError(
                f"expected img_size={built_for['input_size'][1:]}, the fixed size of this "
                f"{type(twin).__name__}, got {size}; give img_size to timm.create_model instead"
            )
        twin.set_input_size(img_size=size)
    return twin


def _check_usable(model: nn.Module) -> None:
    if not hasattr(model, "forward_intermediates"):
        raise TypeError(
            f"expected a name, or a whole model of timm or transformers, got "
            f"{type(model).__name__}, which has no forward_intermediates. Build it without "
            "features_only or, for any other trunk, use Classifier(trunk, create_head(...))"
        )
    if getattr(getattr(model, "patch_drop", None), "prob", 0):
        raise ValueError(
            "expected patch_drop_rate=0, since dropped patches leave holes in the feature map"
        )


def preprocessing(model: TimmModel) -> dict[str, Any]:
    size = get_model_input_config(model)["input_size"]
    return resolve_model_data_config(model) | {"input_size": size}


def has_fixed_size(model: TimmModel) -> bool:
    return get_model_input_config(model)["fixed_input_size"]


def stride(model: TimmModel) -> int:
    return model.feature_info[-1]["reduction"]


def survey(model: TimmModel, image: Tensor) -> tuple[list[object], bool]:
    final, stages = model.forward_intermediates(image)
    final_is_map = _covers_grid(final, stages[-1])
    if final_is_map and not image.is_meta and is_shuffled(model, final, stages):
        raise ValueError(
            f"expected final tokens in image order, but this {type(model).__name__} "
            "shuffles them; for a Hiera, keep timm's q_pool"
        )
    return [stage.shape for stage in stages], final_is_map


def maps(
    model: TimmModel, images: Tensor, indices: Sequence[int], final_is_map: bool
) -> list[Tensor]:
    final, stages = model.forward_intermediates(images, indices=indices, norm=not final_is_map)
    if not final_is_map:  # the last stage stands in for them, with the final norm
        return stages
    return [*stages[:-1], to_nchw(model, final, stages[-1].shape[2:])]


def embedding(model: TimmModel, images: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)


def drop_pooling(model: TimmModel) -> None:
    """`maps` never runs it, so `drop_unused` finds it."""


def group_matcher(model: TimmModel, coarse: bool) -> Matcher:
    # MetaFormer, PiT and CSATv2 have none, and RDNet no coarse one, so their stages serve.
    with suppress(AttributeError, AssertionError):
        return model.group_matcher(coarse=coarse)
    names = [plain_name(name) for name, _ in model.named_parameters()]
    stages = [f"{stage['module']}." for stage in model.feature_info]
    stem = set(takewhile(lambda name: not name.startswith(tuple(stages)), names))

    def depth(name: str) -> float:
        inside = (index for index, stage in enumerate(stages) if name.startswith(stage))
        return -1 if name in stem else next(inside, math.inf)

    return depth


def no_weight_decay(model: TimmModel) -> set[str]:
    return set()  # The model lists them itself.


def set_grad_checkpointing(model: TimmModel, enable: bool) -> None:
    model.set_grad_checkpointing(enable)


def describe(model: TimmModel) -> tuple[str, dict[str, Any]]:
    """The name in timm's own registry, also for a model from the Hub, and its options."""
    source = getattr(model, "pretrained_cfg", {})
    if "architecture" not in source:
        raise ValueError("it was not built by timm.create_model")
    tagged = f"{source['architecture']}.{source.get('tag')}"
    # `get_model_args` leaves out the drop rates, and adds the lost classifier's size and pooling.
    given = getattr(model, "_model_args", {})
    options = given | get_model_args(model)
    options.pop("num_classes", None)
    if "global_pool" not in given:
        options.pop("global_pool", None)
    return tagged if tagged in timm.list_pretrained() else source["architecture"], options


def rebuild(name: str, options: dict[str, Any], preprocessing: dict[str, Any]) -> nn.Module:
    if any(mark in name for mark in ":/\\") or not timm.is_model(name):
        raise ValueError(f"expected an architecture of timm {timm.__version__}, got {name!r}")
    refused = [
        key
        for key in options
        if key.startswith(_LOADER_PREFIXES) and key not in _ARCHITECTURE_OPTIONS
    ]
    if refused:
        raise ValueError(f"expected only options of the architecture, got {', '.join(refused)}")
    overlay = {"mean": tuple(preprocessing["mean"]), "std": tuple(preprocessing["std"])}
    model: Any = timm.create_model(name, num_classes=0, pretrained_cfg_overlay=overlay, **options)
    built_for, size = get_model_input_config(model)["input_size"], preprocessing["input_size"]
    if has_fixed_size(model) and list(built_for[1:]) != list(size[1:]):
        raise ValueError(f"expected the model's own input_size, {list(built_for)}, got {size}")
    return model


def _covers_grid(final: object, last_stage: Tensor) -> bool:
    """False for PiT, which ends in a class token, and for CrossViT's list of branches."""
    if not isinstance(final, Tensor):
        return False
    return final.ndim == 4 or (final.ndim == 3 and final.shape[1] >= last_stage[0, 0].numel())
