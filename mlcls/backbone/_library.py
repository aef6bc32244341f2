"""What a `Backbone` asks of the library that its model comes from."""

from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

from mlcls.backbone._depth import Depths
from mlcls.backbone._sizes import Size

Model = TypeVar("Model", contravariant=True)
Options = dict[str, Any]


class Library(Protocol[Model]):
    """The functions of the modules `_timm` and `_transformers`."""

    def create(self, name: str, pretrained: bool, size: Size | None, options: Options) -> nn.Module:
        """The model of a name that the user gave."""

    def adopt(self, model: Model, size: Size | None, options: Options, copy: bool) -> nn.Module:
        """The user's model, or a copy of it, made fit for use."""

    def rebuild(self, name: str, options: Options, preprocessing: Options) -> nn.Module:
        """The model of an untrusted description, which can name no file and no download."""

    def preprocessing(self, model: Model) -> Options:
        """The model's own `input_size`, `mean`, `std` and `interpolation`."""

    def survey(self, model: Model, image: Tensor) -> tuple[list[object], bool]:
        """For each intermediate a mark of its stage, and whether the final features are a map."""

    def maps(
        self, model: Model, images: Tensor, indices: Sequence[int], final_is_map: bool
    ) -> list[Tensor]:
        """These intermediates, with the final features in place of the last, as NCHW."""

    def embedding(self, model: Model, images: Tensor) -> Tensor: ...
    def describe(self, model: Model) -> tuple[str, Options]: ...
    def has_fixed_size(self, model: Model) -> bool: ...
    def stride(self, model: Model) -> int: ...
    def drop_pooling(self, model: Model) -> None: ...
    def depths(self, model: Model, coarse: bool) -> Depths: ...
    def no_weight_decay(self, model: Model) -> set[str]: ...
    def set_grad_checkpointing(self, model: Model, enable: bool) -> None: ...


def refuse_options(options: list[str]) -> None:
    if options:
        raise ValueError(
            f"expected a name with {', '.join(options)}, got a model that is already built; give "
            "the option to what builds it instead"
        )
