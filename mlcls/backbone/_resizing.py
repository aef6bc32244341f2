"""A look at another image size, also through a model that was built for one size."""

from copy import deepcopy
from typing import Any

import torch
from timm.models import get_model_input_config
from torch import nn

from mlcls.backbone._sizes import Size
from mlcls.backbone.probing import probing, sample_image


def at_size(model: nn.Module, size: Size) -> nn.Module | None:
    """A module that evaluates as `model` does on images of this size, or None if none can.

    That is the model itself, unless it holds a timm model of another fixed size. Then it is a twin
    in eval mode, which shares the weights and has its positions and windows resampled by timm.
    """
    inner = next((part for part in model.modules() if "pretrained_cfg" in vars(part)), model)
    built_for = get_model_input_config(inner)
    channels, *own_size = built_for["input_size"]
    if not built_for["fixed_input_size"] or own_size == list(size):
        return model
    if not hasattr(inner, "set_input_size"):
        return None
    copies: dict[int, Any] = {id(parameter): parameter for parameter in model.parameters()}
    twin, resized = deepcopy(model, copies), copies[id(inner)]
    try:
        with probing(resized), torch.no_grad():
            resized.set_input_size(img_size=tuple(size))
            resized.forward_features(sample_image(resized, (channels, *size)))
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, ValueError):  # no multiple of its windows
        return None
    return twin.eval()
