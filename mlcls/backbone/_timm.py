"""How to build, run and describe a timm model. It is a `Library`."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from difflib import get_close_matches
from typing import Any, cast

import timm
import torch
from timm.data import resolve_model_data_config
from timm.models import (
    FeatureInfo,
    get_model_args,
    get_model_input_config,
    resolve_model_input_args,
)
from torch import Tensor, nn

from mlcls.backbone._depth import Depths, matched_depths, plain_name
from mlcls.backbone._library import refuse_options
from mlcls.backbone._mending import mend_timm
from mlcls.backbone._probing import probing, sample_image
from mlcls.backbone._sizes import Size

# Options with which timm would read, fetch or place something, rather than shape the model.
_LOADER_PREFIXES = ("pretrained", "checkpoint", "cache_dir", "model_", "device", "dtype")
_ARCHITECTURE_OPTIONS = ("pretrained_window_size", "pretrained_window_sizes")


class TimmModel(nn.Module):
    """For annotations: what is used of timm's models, which have no base class of their own."""

    feature_info: list[dict[str, Any]]
    forward_features: Callable[[Tensor], Tensor]
    forward_head: Callable[..., Tensor]
    forward_intermediates: Callable[..., tuple[Tensor, list[Tensor]]]
    group_matcher: Callable[..., dict[str, Any]]
    set_grad_checkpointing: Callable[[bool], None]
    set_input_size: Callable[..., None]


def to_nchw(model: nn.Module, features: Tensor, grid: Sequence[int]) -> Tensor:
    """A timm model's final features as (B, D, H, W). The grid matters only for tokens."""
    if features.ndim == 3:  # class and register tokens come first
        return features[:, -grid[0] * grid[1] :].unflatten(1, grid).permute(0, 3, 1, 2)
    channels_last = getattr(model, "output_fmt", "NCHW") == "NHWC"
    return features.permute(0, 3, 1, 2) if channels_last else features


def is_shuffled(model: nn.Module, final: Tensor, stages: Sequence[Tensor]) -> bool:
    """Whether the final features are the last stage in another order, which no mean would show."""
    ours, theirs = to_nchw(model, final, stages[-1].shape[2:]).flatten(2), stages[-1].flatten(2)
    return not ours.equal(theirs) and ours.sort().values.equal(theirs.sort().values)


def owns(model: nn.Module) -> bool:
    """Whether `timm.create_model` built this, whole or with `features_only`."""
    is_whole = hasattr(model, "forward_intermediates")
    return "pretrained_cfg" in vars(model) and (is_whole or is_features_only(model))


def is_features_only(model: nn.Module) -> bool:
    return isinstance(getattr(model, "feature_info", None), FeatureInfo)


def create(name: str, pretrained: bool, size: Size | None, options: dict[str, Any]) -> nn.Module:
    if options.get("features_only") or options.get("num_classes"):
        raise ValueError(
            "expected neither features_only nor num_classes among timm's options; a backbone has "
            "no classifier, and num_stages or out_indices chooses its maps"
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


def adopt(model: TimmModel, size: Size | None, options: dict[str, Any], copy: bool) -> nn.Module:
    refuse_options(list(options))
    _check_usable(model)
    built_for = get_model_input_config(model)
    resizes = size and built_for["fixed_input_size"] and size != built_for["input_size"][1:]
    if resizes and not hasattr(model, "set_input_size"):
        raise ValueError(
            f"expected img_size={built_for['input_size'][1:]}, the fixed size of this "
            f"{type(model).__name__}, got {size}; give img_size to timm.create_model instead"
        )
    model = deepcopy(model) if copy else model
    mend_timm(model)
    if resizes:
        model.set_input_size(img_size=size)
    return model


def _check_usable(model: nn.Module) -> None:
    if not (hasattr(model, "forward_intermediates") or is_features_only(model)):
        raise TypeError(
            f"expected a name, or a model of timm or transformers, got {type(model).__name__}; "
            "for any other trunk, use Classifier(trunk, create_head(...))"
        )
    if getattr(getattr(_unwrapped(model), "patch_drop", None), "prob", 0):
        raise ValueError(
            "expected patch_drop_rate=0, since dropped patches leave holes in the feature map"
        )


def preprocessing(model: TimmModel) -> dict[str, Any]:
    size = get_model_input_config(model)["input_size"]
    return resolve_model_data_config(model) | {"input_size": size}


def has_fixed_size(model: nn.Module) -> bool:
    return get_model_input_config(model)["fixed_input_size"]


def stride(model: TimmModel, stage: int = -1) -> int:
    return model.feature_info[stage]["reduction"]


def chosen_stages(model: TimmModel, out_indices: Sequence[int] | None) -> tuple[int, ...] | None:
    """The stages that the caller or a `features_only` model names, counted from zero."""
    if is_features_only(model):
        refuse_options([] if out_indices is None else ["out_indices"])
        out_indices = cast(FeatureInfo, model.feature_info).out_indices
    if out_indices is None:
        return None
    count = len(model.feature_info)
    given = list(out_indices) if isinstance(out_indices, Iterable) else []
    indices = [int(index) % count for index in given if index in range(-count, count)]
    if not given or len(indices) < len(given) or indices != sorted(set(indices)):
        raise ValueError(
            f"expected out_indices to be a list of rising numbers from 0 to {count - 1}, got "
            f"{out_indices!r}; for the last few stages, pass num_stages"
        )
    return tuple(indices)


def stages(model: TimmModel, images: Tensor, indices: Sequence[int]) -> list[Tensor]:
    """These stages as `features_only` gives them, but always as NCHW."""
    if is_features_only(model):
        outputs = model(images)
        outputs = list(outputs.values()) if isinstance(outputs, dict) else outputs
        return [to_nchw(model, output, ()) for output in outputs[-len(indices) :]]
    # Counted from the end, since some models number a stem that `feature_info` leaves out.
    from_end = [index - len(model.feature_info) for index in indices]
    options = {"stop_early": True, "intermediates_only": True}
    return cast(list[Tensor], model.forward_intermediates(images, indices=from_end, **options))


def survey(model: TimmModel, image: Tensor) -> tuple[list[object], bool]:
    final, outputs = model.forward_intermediates(image)
    final_is_map = _covers_grid(final, outputs[-1])
    if final_is_map and not image.is_meta and is_shuffled(model, final, outputs):
        raise ValueError(
            f"expected final tokens in image order, but this {type(model).__name__} "
            "shuffles them; for a Hiera, keep timm's q_pool"
        )
    return [stage.shape for stage in outputs], final_is_map


def maps(
    model: TimmModel, images: Tensor, indices: Sequence[int], final_is_map: bool
) -> list[Tensor]:
    final, outputs = model.forward_intermediates(images, indices=indices, norm=not final_is_map)
    if not final_is_map:  # the last stage stands in for them, with the final norm
        return outputs
    return [*outputs[:-1], to_nchw(model, final, outputs[-1].shape[2:])]


def embedding(model: TimmModel, images: Tensor) -> Tensor:
    return model.forward_head(model.forward_features(images), pre_logits=True)


def adds_layers(model: TimmModel, width: int, pooled: bool) -> bool:
    """Whether its `forward` gives a vector or map of this width, but not the one that we read."""
    if is_features_only(model):
        return False
    image = sample_image(model, get_model_input_config(model)["input_size"])
    with probing(model), torch.no_grad():
        output = model(image)
        if not isinstance(output, Tensor) or image.is_meta:
            return False
        if (output.ndim, output.shape[1]) != (2 if pooled else 4, width):
            return False
        return not output.equal(
            embedding(model, image) if pooled else model.forward_features(image)
        )


def drop_pooling(model: TimmModel) -> None:
    """`maps` never runs it, so `drop_unused` finds it."""


def depths(model: TimmModel, coarse: bool) -> Depths:
    model = _unwrapped(model)
    # MetaFormer, PiT and CSATv2 have none, and RDNet no coarse one, so their stages serve.
    with suppress(AttributeError, AssertionError):
        return matched_depths(model, model.group_matcher(coarse=coarse))
    return matched_depths(model, _by_stages(model))


def _by_stages(model: TimmModel) -> Callable[[str], float]:
    """The stem, each stage, and what follows the last. A layer between two joins the later one."""
    # With `features_only`, timm writes `_` for some of the dots in these names.
    stages = [f"{stage['module']}.".replace(".", "_") for stage in model.feature_info]
    depth_of, pending, begun = dict[str, float](), list[str](), False
    for name, layer in model.named_modules():
        own = [plain_name(key) for key, _ in layer.named_parameters(name, recurse=False)]
        path = plain_name(f"{name}.").replace(".", "_")
        if inside := [index for index, stage in enumerate(stages) if path.startswith(stage)]:
            depth_of |= dict.fromkeys(pending, inside[0] if begun else -1)
            depth_of |= dict.fromkeys(own, inside[0])
            pending, begun = [], True
        else:
            pending += own
    return lambda name: depth_of.get(name, math.inf)


def no_weight_decay(model: TimmModel) -> set[str]:
    return set()  # The model lists them itself.


def set_grad_checkpointing(model: TimmModel, enable: bool) -> None:
    _unwrapped(model).set_grad_checkpointing(enable)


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
    model = timm.create_model(name, num_classes=0, pretrained_cfg_overlay=overlay, **options)
    built_for, size = get_model_input_config(model)["input_size"], preprocessing["input_size"]
    if has_fixed_size(model) and list(built_for[1:]) != list(size[1:]):
        raise ValueError(f"expected the model's own input_size, {list(built_for)}, got {size}")
    return model


def _unwrapped(model: nn.Module) -> TimmModel:
    """With `features_only`, timm keeps some models whole inside a wrapper."""
    inner = getattr(model, "model", getattr(model, "body", model))
    return cast(TimmModel, inner if is_features_only(model) else model)


def _covers_grid(final: object, last_stage: Tensor) -> bool:
    """False for PiT, which ends in a class token, and for CrossViT's list of branches."""
    if not isinstance(final, Tensor):
        return False
    return final.ndim == 4 or (final.ndim == 3 and final.shape[1] >= last_stage[0, 0].numel())
