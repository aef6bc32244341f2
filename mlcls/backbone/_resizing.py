"""A look at another image size, also through a model that was built for one size."""

from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from timm.models import get_model_input_config
from torch import nn

from mlcls.backbone._sizes import Size
from mlcls.backbone.probing import probing, sample_image

# The sizes at which a model has passed. Some, such as HaloNet, take only certain sizes.
_passed: WeakKeyDictionary[nn.Module, set[Size]] = WeakKeyDictionary()


def at_size(model: nn.Module, size: Size) -> nn.Module | None:
    """A module that evaluates as `model` does on images of this size, or None if none can.

    That is the model itself, unless it holds a timm model of another fixed size. Then it is a twin
    in eval mode, which shares the weights and has its positions and windows resampled by timm.
    """
    inner: Any = next((part for part in model.modules() if "pretrained_cfg" in vars(part)), None)
    if inner is None:
        return model
    built_for, passed = get_model_input_config(inner), _passed.setdefault(inner, set())
    channels, *own_size = built_for["input_size"]
    if own_size == list(size):
        return model
    try:
        with probing(inner), torch.no_grad():
            if built_for["fixed_input_size"]:
                if not hasattr(inner, "set_input_size"):
                    return None
                copies: dict[int, Any] = {id(weight): weight for weight in model.parameters()}
                model, inner = deepcopy(model, copies).eval(), copies[id(inner)]
                inner.set_input_size(img_size=size)
            if size not in passed:
                getattr(inner, "forward_features", inner)(sample_image(inner, (channels, *size)))
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, RuntimeError, ValueError):  # no multiple of its windows
        return None
    passed.add(size)
    return model
