"""What any trunk says about its photos, be it a `Backbone`, a wrapper of one or a user's module."""

from copy import deepcopy
from typing import Any, Protocol, cast
from weakref import WeakKeyDictionary

import torch
from timm.models import get_model_input_config
from torch import Tensor, nn

from mlcls.backbone import _timm
from mlcls.backbone._depth import has_attention
from mlcls.backbone._probing import probing, sample_image
from mlcls.backbone._sizes import Size, other_size
from mlcls.backbone._timm import TimmModel
from mlcls.backbone.backbone import Backbone, inner_backbone
from mlcls.heads.registry import recipe_of, registration
from mlcls.photos import Preprocessing

# The attributes by which any other trunk states its `Preprocessing`, besides `resizing`.
_STATED = ("input_size", "mean", "std", "value_range", "tiles")
# The sizes at which a model has passed. Some, such as HaloNet, take only certain sizes.
_passed: WeakKeyDictionary[nn.Module, set[Size]] = WeakKeyDictionary()


class Trunk(Protocol):
    """A module from images to features that says how to prepare a photo for it."""

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Tensor, /) -> Tensor | list[Tensor]: ...


def as_trunk(module: nn.Module, head: nn.Module) -> nn.Module:
    """A timm model itself in a `Backbone` that gives a registered head what it reads.

    Any other module stays as it is. So does a timm model that states its own preprocessing, or that
    feeds this head through layers of its classifier, which a `Backbone` would take out.
    """
    recipe = recipe_of(head)
    if recipe is None or not _timm.owns(module) or preprocessing_of(module):
        return module
    reads = registration(recipe.name).backbone_options(recipe.options)
    width = recipe.in_channels
    if isinstance(width, list | tuple):
        reads["num_stages"] = len(width)
    else:
        reads["num_stages"] = 1
        if _timm.adds_layers(cast(TimmModel, module), width, reads["embedding"]):
            return module
    return Backbone(module, copy=False, **reads)


def preprocessing_of(trunk: nn.Module) -> Preprocessing | None:
    """What the trunk states. Wrappers such as peft's show the attributes of their `Backbone`."""
    if isinstance(trunk, Backbone):
        return trunk.preprocessing
    if not all(hasattr(trunk, name) for name in Trunk.__annotations__):
        return None
    stated = {name: getattr(trunk, name) for name in _STATED if hasattr(trunk, name)}
    return Preprocessing(**stated, **getattr(trunk, "resizing", {}))


def settled_preprocessing(trunk: nn.Module, *, to_train: bool = False) -> Preprocessing:
    """The same, or an error if there is none or, unless `to_train`, its size is in doubt."""
    if (preprocessing := preprocessing_of(trunk)) is None:
        raise ValueError(
            f"expected a backbone that says how to prepare an image, got a "
            f"{type(trunk).__name__}; set its input_size=(C, H, W), mean and std"
        )
    if not to_train and (size := rival_size(trunk)):
        channels, own = preprocessing.input_size[0], preprocessing.input_size[1:]
        raise ValueError(
            f"expected an img_size to predict at, since the checkpoint's is {own} and the model "
            f"last trained at {'other sizes too' if size == own else size}; give it to "
            "create_model or from_pretrained, or set model.backbone.input_size = "
            f"({channels}, H, W)"
        )
    return preprocessing


def set_preprocessing(trunk: nn.Module, preprocessing: Preprocessing) -> None:
    if (backbone := _speaker(trunk)) is not None:
        backbone.preprocessing = preprocessing
    else:
        for name in (*_STATED, "resizing"):
            setattr(trunk, name, getattr(preprocessing, name))


def size_is_stated(trunk: nn.Module) -> bool:
    return (backbone := _speaker(trunk)) is None or backbone._size_is_stated


def rival_size(trunk: nn.Module) -> Size | None:
    """The size of the last training pass, if that leaves open at which one to predict."""
    if (backbone := _speaker(trunk)) is None or backbone._size_is_stated:
        return None
    return other_size(backbone.training_size, backbone.input_size[1:])


def trial_image(trunk: nn.Module) -> Tensor | None:
    """One image, always the same, that the trunk takes, if it says what it takes."""
    if (backbone := inner_backbone(trunk)) is not None:
        return sample_image(backbone, backbone._trial_size())
    preprocessing = preprocessing_of(trunk)
    return sample_image(trunk, preprocessing.input_size) if preprocessing else None


def at_size(model: nn.Module, size: Size) -> nn.Module | None:
    """A module that evaluates as `model` does on images of this size, or None if none can.

    That is the model itself, unless it holds a timm model of another fixed size. Then it is a twin
    in eval mode, which shares the weights and has its positions and windows resampled by timm.
    """
    built_by_timm = (part for part in model.modules() if "pretrained_cfg" in vars(part))
    inner = cast(TimmModel | None, next(built_by_timm, None))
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


def _speaker(trunk: nn.Module) -> Backbone | None:
    """The `Backbone` whose size is the trunk's: itself, or one in a wrapper that states none."""
    passes_on = hasattr(trunk, "input_size") and "input_size" not in vars(trunk)
    return inner_backbone(trunk) if passes_on else None


def is_pretrained_transformer(trunk: nn.Module) -> bool:
    """Whether it has attention layers, unless the weights are known to be random."""
    if (backbone := inner_backbone(trunk)) is not None and backbone._is_random:
        return False
    return has_attention(trunk)
