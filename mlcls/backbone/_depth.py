"""A trunk's parameters by depth, for freezing it and for layer-wise learning rates."""

from collections.abc import Callable
from typing import Any

from timm.models._manipulate import group_with_matcher
from torch import nn

Matcher = dict[str, Any] | Callable[[str], float]
Depths = tuple[dict[nn.Parameter, int], int]

_COMPILED = "_orig_mod."
# No pattern matches this name, so it joins what follows the last layer, as a classifier does.
_CLASSIFIER = "?"
# The attention layers of torch, timm and transformers each have one of these settings.
_OF_ATTENTION = ("num_heads", "num_attention_heads", "fused_attn")


def plain_name(name: str) -> str:
    """The name of a tensor without the wrappers that `torch.compile` adds."""
    return name.replace(_COMPILED, "")


def matched_depths(model: nn.Module, matcher: Matcher) -> Depths:
    """The layer of each parameter by a `group_matcher` of timm's, and the layer after the last."""
    named = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    pairs: Any = [*named.items(), (_CLASSIFIER, None)]
    layer_of = group_with_matcher(pairs, matcher, reverse=True)
    return {parameter: layer_of[name] for name, parameter in named.items()}, layer_of[_CLASSIFIER]


def hold_frozen(module: nn.Module) -> None:
    """Put in eval mode every part that has parameters and trains none of them.

    A layer without parameters, such as a dropout, is held if it follows only parts that are.
    """
    if not any(parameter.requires_grad for parameter in module.parameters()):
        module.eval()
    elif not is_adapted(module):  # whose dropout belongs to its adapters
        before: list[bool] = []
        for child in module.children():
            trains = [parameter.requires_grad for parameter in child.parameters()]
            if trains or (before and not any(before)):
                hold_frozen(child)
            before += trains


def has_attention(model: nn.Module) -> bool:
    return any(hasattr(layer, name) for layer in model.modules() for name in _OF_ATTENTION)


def is_adapted(layer: nn.Module) -> bool:
    """Whether this is one of peft's layers, which hold an original layer and its adapters."""
    return hasattr(type(layer), "adapter_layer_names")


def adapter_parameters(layer: nn.Module) -> list[nn.Parameter]:
    """The parameters that peft has added to this layer, if any."""
    names = getattr(layer, "adapter_layer_names", ())
    return [p for name in names for p in getattr(layer, name).parameters()]
