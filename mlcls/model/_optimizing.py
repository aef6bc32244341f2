"""Which learning rate and weight decay each parameter of a `Classifier` gets."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from mlcls.backbone import (
    Depths,
    adapter_parameters,
    check_adapters,
    inner_backbone,
    inserted_attention,
    is_adapted,
    is_pretrained_transformer,
    matched_depths,
    trial_image,
)
from mlcls.model._wrappers import uncompiled

# AdamW's steps do not shrink with the gradient. At three times this rate they undo what a
# transformer has learnt, while a CNN still gains from ten times as much.
_SAFE_FOR_TRANSFORMERS = 3e-5


def param_groups(
    model: nn.Module,
    lr: float,
    backbone_lr: float | None,
    weight_decay: float,
    layer_decay: float | None,
) -> list[dict[str, Any]]:
    trunk = model.get_submodule("backbone")
    if backbone_lr is None:
        backbone_lr = lr / 10 if layer_decay is None else lr
        if is_pretrained_transformer(trunk):
            backbone_lr = min(backbone_lr, _SAFE_FOR_TRANSFORMERS)
    if not all(value >= 0 for value in (lr, backbone_lr, weight_decay)):
        raise ValueError(
            f"expected no negative rate or decay, got {lr=}, {backbone_lr=} and {weight_decay=}"
        )
    _check_adapters(trunk, model.get_submodule("head"))
    if layer_decay is None:
        parts = dict.fromkeys(_pretrained(trunk), ("backbone", backbone_lr))
    elif 0 < layer_decay <= 1:
        depth_of, end = layers(trunk, coarse=False)
        parts = {
            parameter: (f"backbone_{depth}", backbone_lr * layer_decay ** (end - depth))
            for parameter, depth in sorted(depth_of.items(), key=lambda item: item[1])
        }
    else:
        raise ValueError(f"expected layer_decay in (0, 1], such as 0.75, got {layer_decay}")

    groups: dict[str, dict[str, Any]] = {
        part + suffix: {"name": part + suffix, "params": [], "lr": rate, "weight_decay": decay}
        for part, rate in [*parts.values(), ("head", lr)]
        for suffix, decay in (("", weight_decay), ("_no_decay", 0.0))
    }
    undecayed = undecayed_parameters(model.modules())
    for parameter in model.parameters():
        if parameter.requires_grad:
            part = parts[parameter][0] if parameter in parts else "head"
            groups[part + "_no_decay" * (parameter in undecayed)]["params"].append(parameter)
    return [group for group in groups.values() if group["params"]]


def layers(trunk: nn.Module, coarse: bool) -> Depths:
    """The depth of each pretrained parameter, and the depth of the head."""
    trunk = uncompiled(trunk)
    if (backbone := inner_backbone(trunk)) is not None:
        depth_of, end = backbone.depths(coarse)
    elif (matcher := getattr(trunk, "group_matcher", None)) is not None:
        depth_of, end = matched_depths(trunk, matcher(coarse=coarse))
    else:
        children = [weights for child in trunk.children() if (weights := list(child.parameters()))]
        depth_of = {weight: depth for depth, weights in enumerate(children) for weight in weights}
        end = len(children)
    return {parameter: depth_of.get(parameter, end) for parameter in _pretrained(trunk)}, end


def undecayed_parameters(modules: Iterable[nn.Module]) -> set[nn.Parameter]:
    undecayed: set[nn.Parameter] = set()
    for module in modules:
        is_norm = isinstance(module, nn.LayerNorm | nn.RMSNorm)  # whose weights may have more axes
        undecayed.update(
            parameter
            for name, parameter in module.named_parameters(recurse=False)
            if is_norm or parameter.ndim <= 1 or name == "bias"
        )
        # timm lists parameters, whole modules and wildcard patterns.
        patterns: Iterable[str] = getattr(module, "no_weight_decay", tuple)()
        if patterns:
            undecayed.update(
                parameter
                for name, parameter in module.named_parameters()
                if any(fnmatchcase(name, p) or name.startswith(f"{p}.") for p in patterns)
            )
    return undecayed


def _check_adapters(trunk: nn.Module, head: nn.Module) -> None:
    """The parts run by their own `forward`, since compiling hides unused parameters."""
    trunk, head = uncompiled(trunk), uncompiled(head)
    if (image := trial_image(trunk)) is None:
        return
    if any(map(is_adapted, head.modules())):
        check_adapters(nn.ModuleList([trunk, head]), lambda: head.forward(trunk.forward(image)))
    else:
        check_adapters(trunk, lambda: trunk.forward(image))


def _pretrained(trunk: nn.Module) -> list[nn.Parameter]:
    """The trunk's parameters, less those that start afresh: inserted attention, peft's adapters."""
    fresh = {p for layer in inserted_attention(trunk) for p in layer.parameters()}
    fresh |= {p for layer in trunk.modules() for p in adapter_parameters(layer)}
    return [parameter for parameter in trunk.parameters() if parameter not in fresh]
