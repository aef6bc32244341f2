"""What any trunk says about its photos, be it a `Backbone`, a wrapper of one or a user's module."""

from typing import Protocol

from torch import Tensor, nn

from mlcls.backbone._backbone import Backbone, inner_backbone
from mlcls.backbone._sizes import Size, other_size
from mlcls.backbone.depth import has_attention
from mlcls.backbone.probing import sample_image
from mlcls.photos import Preprocessing

# The attributes by which any other trunk states its `Preprocessing`, besides `resizing`.
_STATED = ("input_size", "mean", "std", "value_range", "tiles")


class Trunk(Protocol):
    """A module from images to features that says how to prepare a photo for it."""

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Tensor, /) -> Tensor | list[Tensor]: ...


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


def _speaker(trunk: nn.Module) -> Backbone | None:
    """The `Backbone` whose size is the trunk's: itself, or one in a wrapper that states none."""
    passes_on = hasattr(trunk, "input_size") and "input_size" not in vars(trunk)
    return inner_backbone(trunk) if passes_on else None


def is_pretrained_transformer(trunk: nn.Module) -> bool:
    """Whether a layer declares attention heads, unless the weights are known to be random."""
    if (backbone := inner_backbone(trunk)) is not None and backbone._is_random:
        return False
    return has_attention(trunk)
