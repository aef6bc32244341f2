"""A model of timm or transformers as a source of NCHW feature maps."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from itertools import groupby
from statistics import fmean
from typing import Any, Generic, TypeVar, cast

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, check_sizes
from mlcls.backbone import _timm, _transformers
from mlcls.backbone._depth import Depths, has_attention, hold_frozen
from mlcls.backbone._guards import is_frozen, mark_as_random, refuse_frozen
from mlcls.backbone._library import Library, refuse_options
from mlcls.backbone._mending import deterministic_resampling
from mlcls.backbone._probing import (
    LOST_LAYERS,
    Removed,
    drop_unused,
    empty_caches,
    probing,
    sample_image,
    tracing,
)
from mlcls.backbone._sizes import SIZE_NOTE, height_and_width, is_traced, new_note, write_note
from mlcls.backbone._timm import TimmModel
from mlcls.photos import Preprocessing
from mlcls.text import in_text_space

# Past this, a model that takes any size is tried on a small image, which tells as much.
_LARGEST_TRIAL_SIDE = 1024
_SMALL_TRIAL_SIDE = 448  # a multiple of the usual strides, patches and windows

Value = TypeVar("Value")


class _Field(Generic[Value]):
    """An attribute of a backbone that is a field of its `preprocessing`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, backbone: "Backbone | None", owner: type) -> Value:
        return getattr(backbone.preprocessing, self.name) if backbone is not None else self  # type: ignore[return-value]

    def __set__(self, backbone: "Backbone", value: Value) -> None:
        change: dict[str, Any] = {self.name: value}
        backbone.preprocessing = replace(backbone.preprocessing, **change)
        backbone._size_is_stated |= self.name == "input_size"


class _Resizing(dict):
    """A dict whose changes reach the backbone. Its copies and pickles are plain."""

    def __init__(self, backbone: "Backbone") -> None:
        super().__init__(backbone.preprocessing.resizing)
        self.backbone = backbone

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    def update(self, *changes: Mapping, **more: object) -> None:  # type: ignore[override]
        self.backbone.resizing = dict(*changes, **more)
        super().update(*changes, **more)

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


class Backbone(nn.Module):
    """A model that gives its final feature map, or its last few stages, as NCHW.

    The final map is what the model's own classifier would pool, after the last convolution and
    norm. Tokens are put back on their grid, without class and register tokens. Parameters that
    do not reach the output, such as the classifier's, are taken out, so the rest all get gradients.

    Args:
        model_or_name: A name for `timm.create_model`, `"transformers:owner/name"`, or a model of
            either library, timm's `features_only` included. A model is copied, with its weights,
            device, precision and frozen parameters; the original stays as it is.
        pretrained: Load the pretrained weights for the name. If it is left out, the weights are
            random and must not be frozen; `False` says that random weights are meant.
        img_size: The side, or height and width, of the images. Models with a fixed input size
            are built for it; the others only report it as `input_size`.
        num_stages: How many maps to give: one per stage, or evenly spaced blocks if the model
            has one stage, as a ViT does. A model with fewer gives those it has. The default is
            one, or all that `out_indices` names, of which this keeps the last so many.
        out_indices: Give these stages of a timm model, numbered and computed as by its
            `features_only`: without the final convolution or norm. One index gives one map.
        embedding: Give the model's pooled vector, such as its class token, in place of a map.
        text_space: For SigLIP and CLIP, give what the model compares with text: a list of the
            whole image, `(B, D, 1, 1)`, and its patches, `(B, D, H′, W′)`.
        copy: `False` takes the given model itself, which loses its classifier.
        **timm_kwargs: Options for `timm.create_model`, such as `in_chans` or `drop_path_rate`.
            For transformers: entries of the model's config, `revision`, `token` and the like, and
            `image_mean` and `image_std` for a checkpoint without an image processor.

    Attributes:
        model: The model, without its classifier.
        channels: The width of the output, or a list of widths if it is a list.
        preprocessing: How an image becomes its input. The next four read and change this value.
        input_size: The `(C, H, W)` of its images: the size that you stated, or else the
            checkpoint's. No forward pass changes it.
        mean: The mean to subtract from each channel of images in [0, 1].
        std: The deviation to divide each channel by.
        resizing: How photos are brought to `input_size`, as arguments of timm's
            `create_transform`. The default keeps the whole photo, since a crop can cut a label off.

    Shape:
        `(B, C, H, W)` to `(B, D, H′, W′)`, to a list of such maps from shallow to deep, or to an
        embedding `(B, E)`.

    Examples:
        >>> import torch
        >>> from mlcls import Backbone
        >>> backbone = Backbone("vit_tiny_patch16_224", img_size=(64, 96))
        >>> backbone(torch.rand(2, 3, 64, 96)).shape
        torch.Size([2, 192, 4, 6])
        >>> Backbone("resnet18", num_stages=3).channels
        [128, 256, 512]
        >>> Backbone("resnet18", out_indices=(1, 3)).channels
        [64, 256]
    """

    model: nn.Module
    training_size: Tensor
    input_size = _Field[tuple[int, int, int]]()
    mean = _Field[tuple[float, ...]]()
    std = _Field[tuple[float, ...]]()
    value_range = _Field[tuple[float, float] | None]()
    tiles = _Field[int]()
    # Each rank keeps its own note, so a model without other buffers needs no broadcast.
    _ddp_params_and_buffers_to_ignore = (SIZE_NOTE,)

    @torch.inference_mode(False)  # the trial run needs autograd
    def __init__(
        self,
        model_or_name: str | nn.Module,
        *,
        pretrained: bool | None = None,
        img_size: int | tuple[int, int] | None = None,
        num_stages: int | None = None,
        out_indices: Sequence[int] | None = None,
        embedding: bool = False,
        text_space: bool = False,
        copy: bool = True,
        **timm_kwargs: Any,
    ) -> None:
        super().__init__()
        if num_stages is not None:
            check_sizes(num_stages=num_stages)
        size = None if img_size is None else height_and_width(img_size)
        if size is not None:
            Preprocessing((1, *size), (0,), (1,))  # refuses a size past the limit before any work
        if isinstance(model_or_name, str):
            self._is_timm = not model_or_name.startswith(_transformers.PREFIX)
            self.model = self._library.create(model_or_name, bool(pretrained), size, timm_kwargs)
            is_random = not (pretrained or timm_kwargs.get("checkpoint_path"))
        else:
            refuse_options(["pretrained=True"] if pretrained else [])
            self._is_timm = not _transformers.owns(model_or_name)
            self.model = self._library.adopt(model_or_name, size, timm_kwargs, copy)
            is_random = False

        if self._is_timm:
            out_indices = _timm.chosen_stages(cast(TimmModel, self.model), out_indices)
        elif out_indices is not None:
            raise ValueError("expected out_indices for a model of timm only; pass num_stages")
        self.num_stages = num_stages or len(out_indices or [-1])
        self.out_indices = out_indices and tuple(out_indices[-self.num_stages :])
        if embedding + text_space + bool(self.num_stages > 1 or out_indices) > 1:
            raise ValueError("expected either an embedding, text_space or stages, got more")

        own = self._library.preprocessing(self.model)
        in_chans, *native_size = own["input_size"]
        height, width = size or native_size
        mean, std = (_per_channel(own[name], in_chans) for name in ("mean", "std"))
        self._preprocessing = Preprocessing(
            (in_chans, height, width), mean, std, own.get("interpolation", "bilinear")
        )
        self.embedding = embedding
        self.text_space = text_space
        self._size_is_stated = size is not None
        self.register_buffer(SIZE_NOTE, new_note((height, width), next(self.parameters()).device))
        self._is_transformer = has_attention(self.model)
        self._trainable: int | None = None

        widths = [output.shape[1] for output in self._fit_to_model()]
        gives_list = self.num_stages > 1 or text_space
        self.channels: int | list[int] = widths if gives_list else widths[0]
        self.training = self.model.training
        mark_as_random(self.model, is_random)
        # Some stems are fixed by design.
        self._may_freeze = pretrained is not None or is_frozen(self.model)

    def forward(self, images: Tensor) -> Tensor | list[Tensor]:
        hint = "pass a channels-first batch; in_chans sets the number of channels"
        check_shape("images", images, "B", self._preprocessing.input_size[0], "H", "W", hint=hint)
        if not images.is_floating_point():
            raise TypeError(
                f"expected floating-point images, got {images.dtype}; scale them to [0, 1] and "
                "normalise them with the backbone's mean and std"
            )
        if self.training:
            self._note_training(images)
        try:
            with deterministic_resampling() if self._is_transformer else nullcontext():
                outputs = self._outputs(images)
        except (AssertionError, RuntimeError) as error:
            size, built_for = tuple(images.shape[2:]), self.input_size[1:]
            is_bound = self._library.has_fixed_size(self.model) and size != built_for
            if not is_bound or isinstance(error, torch.OutOfMemoryError):
                raise
            raise ValueError(
                f"the backbone was built for images of size {built_for} and fails on {size}: "
                f"{error}\nBuild it with img_size={size}. Most ViTs take any multiple of their "
                "patch size with dynamic_img_size=True."
            ) from error
        return outputs if isinstance(self.channels, list) else outputs[0]

    @property
    def preprocessing(self) -> Preprocessing:
        """How an image becomes this backbone's input."""
        return self._preprocessing

    @preprocessing.setter
    def preprocessing(self, value: Preprocessing) -> None:
        if value.input_size[0] != self.input_size[0]:
            raise ValueError(f"expected an input_size that starts with {self.input_size[0]}")
        self._size_is_stated |= value.input_size != self.input_size
        self._preprocessing = value

    @property
    def resizing(self) -> dict[str, Any]:
        """The `interpolation`, `crop_pct` and `crop_mode` of `preprocessing`."""
        return _Resizing(self)

    @resizing.setter
    def resizing(self, changes: Mapping[str, Any]) -> None:
        self.preprocessing = replace(self.preprocessing, **changes)

    @property
    def stride(self) -> int:
        """The side of one cell of the final map, in pixels: a ViT's patch size."""
        if self.out_indices:
            return _timm.stride(cast(TimmModel, self.model), self.out_indices[-1])
        return self._library.stride(self.model)

    @property
    def is_transformer(self) -> bool:
        """Whether it has attention layers. `param_groups` then gives it a lower rate."""
        return self._is_transformer

    def freeze(self, trainable: int = 0) -> "Backbone":
        """Train only the last few stages of a CNN, or blocks of a ViT, and return the backbone.

        The rest gets no gradient and stays in eval mode, even after `train()`, so its BatchNorm
        statistics and its output hold still. `requires_grad_(True)`, then `train()`, undoes this.

        Args:
            trainable: How many stages or blocks go on training, with whatever follows them.
        """
        _, end = self.depths(coarse=True)
        if isinstance(trainable, bool) or trainable not in range(end + 1):
            raise ValueError(
                f"expected trainable to be a number of stages or blocks from 0 to {end}, of which "
                f"the stem is one, got {trainable!r}"
            )
        for parameter, trains in self._trains(trainable).items():
            parameter.requires_grad_(trains)
        self._trainable = int(trainable)
        return self.train(self.training)

    def train(self, mode: bool = True) -> "Backbone":
        super().train(mode)
        if mode and self._trainable is not None:
            hold_frozen(self.model)
        return self

    def no_weight_decay(self) -> set[str]:
        return {f"model.{name}" for name in self._library.no_weight_decay(self.model)}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Recompute the blocks' activations in the backward pass, to save memory."""
        self._library.set_grad_checkpointing(self.model, enable)

    def depths(self, coarse: bool) -> Depths:
        """The layer of each parameter, as timm groups them, and the layer after the last."""
        return self._library.depths(self.model, coarse)

    def _note_training(self, images: Tensor) -> None:
        if not self._may_freeze and self._is_random:
            refuse_frozen(self.model)
        if not is_traced():
            size = images.shape[2], images.shape[3]
            write_note(self.training_size, size, self._preprocessing.input_size[1:])

    def _note_in_eval(self, images: Tensor) -> None:
        if not self.training:  # or `forward` has done so
            self._note_training(images)

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        if prefix + SIZE_NOTE not in state:  # as before release 0.4, or in a part of a state dict
            self._rename_bare(state, prefix)
            has_weights = any(key.startswith(prefix) for key in state)
            like = next(iter(state.values())) if has_weights else self.training_size
            unknown = new_note(self.input_size[1:], like.device)
            state[prefix + SIZE_NOTE] = unknown if has_weights else self.training_size
        super()._load_from_state_dict(state, prefix, *rest)

    def _rename_bare(self, state: dict[str, Tensor], prefix: str) -> None:
        """If these are the weights of the bare model, move them to where this holds them."""
        first = next(iter(self.model.state_dict()))
        if prefix + first in state and f"{prefix}model.{first}" not in state:
            bare = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
            state.update({f"{prefix}model.{k.removeprefix(prefix)}": t for k, t in bare.items()})

    @property
    def _is_random(self) -> bool:
        return getattr(self.model, "_is_random", False)

    @property
    def _library(self) -> Library[Any]:
        return _timm if self._is_timm else _transformers

    def _trains(self, trainable: int) -> dict[nn.Parameter, bool]:
        depth_of, end = self.depths(coarse=True)
        return {p: trainable > 0 and depth >= end - trainable for p, depth in depth_of.items()}

    def _frozen_as_asked(self) -> int | None:
        """The argument of the last `freeze`, unless parameters have been set otherwise since."""
        if self._trainable is None:
            return None
        wanted = self._trains(self._trainable).items()
        return self._trainable if all(p.requires_grad == trains for p, trains in wanted) else None

    def _outputs(self, images: Tensor) -> list[Tensor]:
        if self.text_space:
            return in_text_space(self.model, images)
        if self.embedding:
            return [self._library.embedding(self.model, images)]
        if self.out_indices:
            return _timm.stages(cast(TimmModel, self.model), images, self.out_indices)
        return self._library.maps(self.model, images, self._indices, self._final_is_map)

    def _trial_size(self) -> tuple[int, ...]:
        is_small = max(self.input_size[1:]) <= _LARGEST_TRIAL_SIDE
        if is_small or self._library.has_fixed_size(self.model):
            return self.input_size
        return self.input_size[0], _SMALL_TRIAL_SIDE, _SMALL_TRIAL_SIDE

    def _fit_to_model(self) -> list[Tensor]:
        """Run one image to choose the stages, and drop the parameters that do not reach them."""
        size = self._trial_size()
        image = sample_image(self.model, size)
        self._indices, self._final_is_map = [-1], False  # until the stages are chosen
        with probing(self.model), tracing(self.model) as called:
            try:
                if not (self.embedding or self.text_space or self.out_indices):
                    self._choose_stages(image)
                    called.clear()
                outputs = self._outputs(image)
            except (AssertionError, RuntimeError) as error:
                _refuse_lost_layers(called, error)
                if not self._size_is_stated or isinstance(error, torch.OutOfMemoryError):
                    raise
                raise ValueError(
                    f"{type(self.model).__name__} fails on an image of size {size}: {error}\n"
                    "Most models need a multiple of their stride or window; if that is the cause, "
                    "choose another img_size."
                ) from error
        _refuse_lost_layers(called)
        if self.embedding:
            check_shape("an embedding", outputs[0], 1, "E", hint="choose a global_pool that pools")
        drop_unused(self.model, outputs, called)
        empty_caches(self.model)
        return outputs

    @torch.no_grad()
    def _choose_stages(self, image: Tensor) -> None:
        """The end of each of the last stages or, if there is one stage, even steps of depth."""
        self._library.drop_pooling(self.model)
        shapes, self._final_is_map = self._library.survey(self.model, image)
        depth, count = len(shapes), min(self.num_stages, len(shapes))
        ends = [max(run) for _, run in groupby(range(depth), shapes.__getitem__)]
        if len(ends) == 1:
            ends = [depth * step // count - 1 for step in range(1, count + 1)]
        # Counted from the end, since some models number a stem that they leave out by default.
        self._indices = [index - depth for index in ends[-count:]]


def features_for_head(trunk: nn.Module, images: Tensor, head_trains: bool) -> Tensor | list[Tensor]:
    """Run a trunk. Under a head that trains, that is a training pass even in eval mode."""
    features = trunk(images)
    if head_trains and hasattr(trunk, "_note_in_eval"):  # Wrappers pass the call on.
        cast(Backbone, trunk)._note_in_eval(images)
    return features


def inner_backbone(trunk: nn.Module) -> Backbone | None:
    """The `Backbone` that a trunk is or, like the wrappers of peft and `torch.compile`, holds."""
    found = [module for module in trunk.modules() if isinstance(module, Backbone)]
    return found[0] if len(found) == 1 else None


def _refuse_lost_layers(called: set[nn.Module], cause: Exception | None = None) -> None:
    if any(isinstance(module, Removed) for module in called):
        raise ValueError(LOST_LAYERS) from cause


def _per_channel(values: tuple[float, ...], in_chans: int) -> tuple[float, ...]:
    """Statistics that match timm's adapted first layer: RGB summed for grey, repeated for more."""
    if in_chans == 1:
        return (fmean(values),)
    return tuple(values[channel % len(values)] for channel in range(in_chans))
