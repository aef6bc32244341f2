"""Any timm model as a source of NCHW feature maps."""

from copy import deepcopy
from difflib import get_close_matches
from itertools import groupby
from statistics import fmean
from typing import Any

import timm
import torch
from timm.data import resolve_model_data_config
from timm.models import get_model_input_config, resolve_model_input_args
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes
from mlcls._layout import is_shuffled, to_nchw
from mlcls._probing import drop_unused, probing, sample_image, tracing


class Backbone(nn.Module):
    """A timm model that gives its final feature map, or its last few stages, as NCHW.

    The final map is what the model's own classifier would pool, after the last convolution and
    norm. Tokens are put back on their grid, without class and register tokens. Parameters that
    do not reach the maps, such as the classifier's, are taken out, so the rest all get gradients.

    Args:
        model_or_name: A name for `timm.create_model`, or a timm model. A model is copied, with
            its weights, device, precision and frozen parameters; the original stays as it is.
        pretrained: Load timm's pretrained weights for the name.
        img_size: The side, or height and width, of the images. Models with a fixed input size
            are built for it; the others only report it as `input_size`.
        num_stages: How many maps to give: one per stage, or evenly spaced blocks if the model
            has one stage, as a ViT does. A model with fewer gives those it has.
        **timm_kwargs: Options for `timm.create_model`, such as `in_chans` or `drop_path_rate`.

    Attributes:
        model: The timm model, without its classifier.
        channels: The width of the map, or a list of widths if `num_stages` is above one.
        input_size: The `(C, H, W)` that the model was built for.
        mean: The mean to subtract from each channel of images in [0, 1].
        std: The deviation to divide each channel by.
        resizing: How photos are brought to `input_size`, as arguments of timm's
            `create_transform`. The default keeps the whole photo, since a crop can cut a label off.

    Shape:
        `(B, C, H, W)` to `(B, D, H′, W′)`, or to a list of such maps from shallow to deep.

    Examples:
        >>> import torch
        >>> from mlcls import Backbone
        >>> backbone = Backbone("vit_tiny_patch16_224", img_size=(64, 96))
        >>> backbone(torch.rand(2, 3, 64, 96)).shape
        torch.Size([2, 192, 4, 6])
        >>> Backbone("resnet18", num_stages=3).channels
        [128, 256, 512]
    """

    @torch.inference_mode(False)  # the trial run needs autograd
    def __init__(
        self,
        model_or_name: str | nn.Module,
        *,
        pretrained: bool = False,
        img_size: int | tuple[int, int] | None = None,
        num_stages: int = 1,
        **timm_kwargs: Any,
    ) -> None:
        super().__init__()
        check_sizes(num_stages=num_stages)
        size = None if img_size is None else _height_and_width(img_size)
        self.model: Any
        if isinstance(model_or_name, str):
            self.model = _create(model_or_name, pretrained, size, timm_kwargs)
        elif pretrained or timm_kwargs:
            raise ValueError(
                f"expected a timm name with {', '.join(timm_kwargs) or 'pretrained=True'}, got a "
                "model that is already built; give the option to timm.create_model instead"
            )
        else:
            self.model = _copy(model_or_name, size)

        in_chans, *native_size = get_model_input_config(self.model)["input_size"]
        height, width = size or native_size
        self.input_size: tuple[int, int, int] = (in_chans, height, width)
        preprocessing = resolve_model_data_config(self.model)
        self.mean = _per_channel(preprocessing["mean"], in_chans)
        self.std = _per_channel(preprocessing["std"], in_chans)
        self.resizing = {"interpolation": "bilinear", "crop_pct": 1.0, "crop_mode": "squash"}
        self.num_stages = num_stages

        widths = [stage.shape[1] for stage in self._fit_to_model()]
        self.channels: int | list[int] = widths if num_stages > 1 else widths[0]
        self.training = self.model.training

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        hint = "pass a channels-first batch; in_chans sets the number of channels"
        check_shape("images", images, "B", self.input_size[0], "H", "W", hint=hint)
        if not images.is_floating_point():
            raise TypeError(
                f"expected floating-point images, got {images.dtype}; scale them to [0, 1] and "
                "normalise them with the backbone's mean and std"
            )
        try:
            final, stages = self.model.forward_intermediates(
                images, indices=self._indices, norm=not self._final_is_map
            )
        except (AssertionError, RuntimeError) as error:
            size = tuple(images.shape[2:])
            if size == self.input_size[1:] or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"the backbone was built for images of size {self.input_size[1:]} and failed on "
                f"{size}: {error}\nIf the size is the cause, build it with img_size={size}. "
                "Most ViTs take any multiple of their patch size with dynamic_img_size=True."
            ) from error
        maps = self._maps(final, stages)
        return maps if self.num_stages > 1 else maps[0]

    def _maps(self, final: Any, stages: list[Tensor]) -> list[Tensor]:
        """The stages, with the final features in place of the last, which may stop short."""
        if not self._final_is_map:
            return stages
        return [*stages[:-1], to_nchw(self.model, final, stages[-1].shape[2:])]

    def _fit_to_model(self) -> list[Tensor]:
        """Run one image to choose the stages, and drop the parameters that do not reach them."""
        image = sample_image(self.model, self.input_size)
        with probing(self.model), tracing(self.model) as called:
            try:
                final, stages = self.model.forward_intermediates(image)
            except (AssertionError, RuntimeError) as error:
                raise ValueError(
                    f"{type(self.model).__name__} failed on a trial image of size "
                    f"{self.input_size}: {error}\nIf the size is the cause, choose another "
                    "img_size; most models need a multiple of their stride or window."
                ) from error
            self._final_is_map = _covers_grid(final, stages[-1])
            if not self._final_is_map:  # the last stage stands in for it, with the final norm
                final, stages = self.model.forward_intermediates(image, norm=True)
            elif not image.is_meta and is_shuffled(self.model, final, stages):
                raise ValueError(
                    f"expected final tokens in image order, but this {type(self.model).__name__} "
                    "shuffles them; for a Hiera, keep timm's q_pool"
                )
            chosen = _choose_stages(stages, self.num_stages)
            maps = self._maps(final, [stages[index] for index in chosen])
        # Counted from the end, since some models number a stem that they leave out by default.
        self._indices = [index - len(stages) for index in chosen]
        drop_unused(self.model, maps, called)
        return maps


def _create(
    name: str, pretrained: bool, size: tuple[int, int] | None, options: dict[str, Any]
) -> nn.Module:
    if options.get("features_only") or options.get("num_classes"):
        raise ValueError(
            "expected neither features_only nor num_classes among timm's options; a backbone has "
            "no classifier, and num_stages chooses its maps"
        )
    if ":" not in name and "/" not in name and not timm.is_model(name):
        nearest = get_close_matches(name, timm.list_models(), n=1)
        raise ValueError(
            f"expected a name from timm.list_models(), got {name!r}"
            + (f"; did you mean {nearest[0]!r}?" if nearest else "")
        )
    # This passes the size on only to the models that take one.
    options = resolve_model_input_args(name, {"img_size": size}, **options)
    if not options.get("checkpoint_path"):  # whose classifier must be there to be loaded
        options["num_classes"] = 0
    try:
        model = timm.create_model(pretrained=pretrained, **options)
    except AssertionError as error:  # often bare, as when MViT is given two different sides
        if "img_size" not in options:
            raise
        raise ValueError(
            f"timm cannot build {name} with these options: {error!r}\nIf the size is the cause, "
            f"choose another img_size than {size}; some models need a square."
        ) from error
    _check_usable(model)
    return model


def _copy(model: nn.Module, size: tuple[int, int] | None) -> nn.Module:
    _check_usable(model)
    copy: Any = deepcopy(model)
    built_for = get_model_input_config(copy)
    if size and built_for["fixed_input_size"] and size != built_for["input_size"][1:]:
        if not hasattr(copy, "set_input_size"):
            raise ValueError(
                f"expected img_size={built_for['input_size'][1:]}, the fixed size of this "
                f"{type(copy).__name__}, got {size}; give img_size to timm.create_model instead"
            )
        copy.set_input_size(img_size=size)
    return copy


def _check_usable(model: nn.Module) -> None:
    if not hasattr(model, "forward_intermediates"):
        raise TypeError(
            f"expected a timm name or a whole timm model, got {type(model).__name__}, which has "
            "no forward_intermediates. Build it without features_only or, for any other trunk, "
            "use Classifier(trunk, create_head(...))"
        )
    if getattr(getattr(model, "patch_drop", None), "prob", 0):
        raise ValueError(
            "expected patch_drop_rate=0, since dropped patches leave holes in the feature map"
        )


def _height_and_width(img_size: int | tuple[int, int]) -> tuple[int, int]:
    sides = img_size if isinstance(img_size, tuple | list) else (img_size, img_size)
    if len(sides) != 2:
        raise ValueError(f"expected img_size to be a side or (height, width), got {img_size!r}")
    for side in sides:
        check_sizes(img_size=side)
    return int(sides[0]), int(sides[1])


def _per_channel(values: tuple[float, ...], in_chans: int) -> tuple[float, ...]:
    """Statistics that match timm's adapted first layer: RGB summed for grey, repeated for more."""
    if in_chans == 1:
        return (fmean(values),)
    return tuple(values[channel % len(values)] for channel in range(in_chans))


def _covers_grid(final: Any, last_stage: Tensor) -> bool:
    """False for PiT, which ends in a class token, and for CrossViT's list of branches."""
    if not isinstance(final, Tensor):
        return False
    return final.ndim == 4 or (final.ndim == 3 and final.shape[1] >= last_stage[0, 0].numel())


def _choose_stages(stages: list[Tensor], count: int) -> list[int]:
    """The end of each of the last runs of one shape or, if all are alike, even steps of depth."""
    depth = len(stages)
    ends = [max(run) for _, run in groupby(range(depth), lambda index: stages[index].shape)]
    if len(ends) > 1:
        return ends[-count:]
    count = min(count, depth)
    return [depth * step // count - 1 for step in range(1, count + 1)]
