"""A trunk's parameters by depth, for freezing it and for layer-wise learning rates."""

from typing import Any

from timm.models._manipulate import group_with_matcher
from torch import nn

_COMPILED = "_orig_mod."
# No pattern matches this name, so it joins what follows the last layer, as a classifier does.
_CLASSIFIER = "?"


def plain_name(name: str) -> str:
    """The name of a tensor without the wrappers that `torch.compile` adds."""
    return name.replace(_COMPILED, "")


def depths(model: nn.Module, matcher: Any) -> tuple[dict[nn.Parameter, int], int]:
    """The layer of each parameter by a `group_matcher` of timm's, and the layer after the last."""
    named = {plain_name(name): parameter for name, parameter in model.named_parameters()}
    pairs: Any = [*named.items(), (_CLASSIFIER, None)]
    layer_of = group_with_matcher(pairs, matcher, reverse=True)
    return {parameter: layer_of[name] for name, parameter in named.items()}, layer_of[_CLASSIFIER]


def hold_frozen(module: nn.Module) -> None:
    """Put in eval mode every part that has parameters and trains none of them."""
    trains = [parameter.requires_grad for parameter in module.parameters()]
    if trains and not any(trains):
        module.eval()
    elif trains:
        for child in module.children():
            hold_frozen(child)
