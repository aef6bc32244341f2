"""What any trunk says about its photos, be it a `Backbone`, a wrapper of one or a user's module."""

from typing import Protocol

from torch import Tensor, nn

from mlcls.backbone._backbone import inner_backbone
from mlcls.backbone._sizes import Size
from mlcls.backbone._views import VIEWS
from mlcls.backbone.probing import sample_image
from mlcls.photos import Preprocessing


class Trunk(Protocol):
    """A module from images to features that says how to prepare a photo for it."""

    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __call__(self, images: Tensor, /) -> Tensor | list[Tensor]: ...


def preprocessing_of(trunk: nn.Module) -> Preprocessing | None:
    """What the trunk's attributes state. Wrappers such as peft's show those of their `Backbone`."""
    if not all(hasattr(trunk, name) for name in Trunk.__annotations__):
        return None
    own = {name: getattr(trunk, name) for name in VIEWS if hasattr(trunk, name)}
    resizing = dict(own.pop("resizing", {}))
    return Preprocessing(**own, **resizing)


def settled_preprocessing(trunk: nn.Module, *, to_train: bool = False) -> Preprocessing:
    """The same, or an error if it is in doubt. Training may go on at any one of its sizes."""
    if (preprocessing := preprocessing_of(trunk)) is None:
        raise ValueError(
            f"expected a backbone that says how to prepare a photo, got a "
            f"{type(trunk).__name__}; set its input_size=(C, H, W), mean and std"
        )
    channels, *size = preprocessing.input_size
    if (sizes := rival_sizes(trunk)) and not (to_train and tuple(size) in sizes):
        raise ValueError(
            f"expected one image size to predict at, but the model was trained at "
            f"{', '.join(map(str, sizes[-4:]))}; give create_model or from_pretrained an img_size, "
            f"or set model.backbone.input_size = {(channels, *sizes[-1])}"
        )
    return preprocessing


def set_preprocessing(trunk: nn.Module, preprocessing: Preprocessing) -> None:
    passes_on = hasattr(trunk, "input_size") and "input_size" not in vars(trunk)
    owner = (passes_on and inner_backbone(trunk)) or trunk
    for name in VIEWS:
        setattr(owner, name, getattr(preprocessing, name))


def rival_sizes(trunk: nn.Module) -> list[Size]:
    """The sizes of training, if they leave open at which one to predict."""
    backbone = inner_backbone(trunk)
    if backbone is None or "input_size" in vars(trunk):
        return []
    sizes = backbone._sizes_in_use()
    return [] if sizes == [backbone.input_size[1:]] else sizes


def trial_image(trunk: nn.Module) -> Tensor | None:
    """One image, always the same, that the trunk takes, if it says what it takes."""
    if (backbone := inner_backbone(trunk)) is not None:
        return sample_image(backbone, backbone._trial_size())
    preprocessing = preprocessing_of(trunk)
    return sample_image(trunk, preprocessing.input_size) if preprocessing else None
