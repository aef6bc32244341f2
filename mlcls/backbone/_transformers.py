"""How to build, run and describe a model of transformers. It is a `Library`."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Sequence
from copy import deepcopy
from functools import partial
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from PIL.Image import Resampling
from timm.data import constants
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from mlcls.backbone._depth import Depths, matched_depths
from mlcls.backbone._library import refuse_options
from mlcls.backbone._mending import mend_transformers
from mlcls.backbone._probing import LOST_LAYERS
from mlcls.backbone._sizes import Size
from mlcls.text import quiet_loading

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

    class Model(PreTrainedModel):
        preprocessing: dict[str, Any]
        keeps_states: bool
        use_head: bool
        pooler: nn.Module | None


PREFIX = "transformers:"

_IMAGENET = constants.IMAGENET_DEFAULT_MEAN, constants.IMAGENET_DEFAULT_STD
_OPENAI = constants.OPENAI_CLIP_MEAN, constants.OPENAI_CLIP_STD
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_WEIGHT_OPTIONS = ("attn_implementation", "dtype")
_STATISTICS = ("image_mean", "image_std")
_POSITIONS = ("cls_token", "register_tokens", "position_embeddings", "position_embedding.weight")


class _Family(NamedTuple):
    model_class: str
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    # Whether it must be asked to resample its positions for another image size.
    asks_to_resample: bool = False
    resample: Resampling = Resampling.BICUBIC


# By `config.model_type`. A saved config chooses among these, and can name no other class.
_FAMILIES = {
    "clip_vision_model": _Family("CLIPVisionModel", _OPENAI, True),
    "convnext": _Family("ConvNextModel", _IMAGENET),
    "dinov2": _Family("Dinov2Model", _IMAGENET),
    "dinov2_with_registers": _Family("Dinov2WithRegistersModel", _IMAGENET),
    "dinov3_vit": _Family("DINOv3ViTModel", _IMAGENET, resample=Resampling.BILINEAR),
    "resnet": _Family("ResNetModel", _IMAGENET),
    "siglip_vision_model": _Family("SiglipVisionModel", _HALVES, True),
    "vit": _Family("ViTModel", _HALVES, True, Resampling.BILINEAR),
}

# While a thread runs `maps`, `_kept.states` collects the output of every block.
_kept = threading.local()


def owns(model: nn.Module) -> bool:
    """Whether this is a model of transformers, told without importing that package."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def create(name: str, pretrained: bool, size: Size | None, options: dict[str, Any]) -> nn.Module:
    name, changes = name.removeprefix(PREFIX), dict(options)
    source, weights, statistics = (
        {key: changes.pop(key) for key in keys if key in changes}
        for keys in (DOWNLOAD_OPTIONS, _WEIGHT_OPTIONS, _STATISTICS)
    )
    weights.setdefault("dtype", torch.get_default_dtype())
    with quiet_loading():
        config = _package().AutoConfig.from_pretrained(name, trust_remote_code=False, **source)
    config = getattr(config, "vision_config", config)
    cls = _model_class(config.model_type)
    if unknown := [key for key in changes if key not in _architecture(config)]:
        raise TypeError(
            f"expected options of {type(config).__name__} "
            f"({', '.join(_architecture(config))}), got {unknown}"
        )
    config.update(changes)
    if pretrained:
        model = _load(cls, name, config=config, **source, **weights)
    else:
        model = cls._from_config(config, **weights)
    model.preprocessing = _published_preprocessing(
        config, name, source, statistics, pretrained, size
    )
    return _prepared(model)


def _load(cls: type[Model], name: str, **options: Any) -> Model:
    """`from_pretrained`, which needs every weight and does not list those of other towers."""
    with quiet_loading():
        loaded = cls.from_pretrained(
            name, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    model, report = cast("tuple[Model, dict[str, Any]]", loaded)
    unread = ("pooler.", "embeddings.mask_token")
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unread)):
        raise ValueError(f"expected weights for every layer, but {name} lacks {missing[:5]}")
    if misshapen := sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(
            f"expected options that fit the weights of {name}, but {misshapen[:5]} have other "
            "shapes there; leave out the options that change a layer's size"
        )
    return model


def adopt(model: Model, size: Size | None, options: dict[str, Any], copy: bool) -> nn.Module:
    """The vision model alone, from within a classifier or beside a text tower if need be."""
    refuse_options([key for key in options if key not in _STATISTICS])
    config = getattr(model.config, "vision_config", model.config)
    cls = _model_class(config.model_type)
    vision = next((part for part in model.modules() if isinstance(part, cls)), None)
    if vision is None:
        raise TypeError(f"expected a model that holds a {cls.__name__}, got {type(model).__name__}")
    twin = deepcopy(vision) if copy else vision
    if options or not hasattr(twin, "preprocessing"):
        twin.preprocessing = _published_preprocessing(
            config, model.name_or_path or "", {}, options, True, size
        )
    return _prepared(twin)


def preprocessing(model: Model) -> dict[str, Any]:
    return model.preprocessing


def has_fixed_size(model: Model) -> bool:
    return False


def stride(model: Model) -> int:
    config = model.config
    if not hasattr(config, "depths"):
        return config.patch_size
    halvings = len(config.depths) - 1 + getattr(config, "downsample_in_first_stage", False)
    return getattr(config, "patch_size", 4) * 2**halvings


def survey(model: Model, image: Tensor) -> tuple[list[object], bool]:
    has_stages = hasattr(model.config, "depths")
    return [index * has_stages for index in range(len(_blocks(model)))], True


def maps(model: Model, images: Tensor, indices: Sequence[int], final_is_map: bool) -> list[Tensor]:
    if len(indices) == 1:
        states = [_run(model, images).last_hidden_state]
    else:
        if not hasattr(model, "keeps_states"):  # `output_hidden_states` would break pickling.
            model.keeps_states = True
            for block in _blocks(model):
                block.register_forward_hook(_keep_state)
        _kept.states = states = []
        try:
            last = _run(model, images).last_hidden_state
        finally:
            _kept.states = None
        states = [*(states[index] for index in indices[:-1]), last]
    if states[-1].ndim == 4:
        return states
    height, width = (side // model.config.patch_size for side in images.shape[2:])
    # Class and register tokens come first.
    return [state[:, -height * width :].mT.unflatten(2, (height, width)) for state in states]


def embedding(model: Model, images: Tensor) -> Tensor:
    output = _run(model, images)
    if model.config.model_type == "vit":  # as ViTForImageClassification, which has no pooler
        return output.last_hidden_state[:, 0]
    if output.pooler_output is None:
        raise ValueError(LOST_LAYERS)
    return output.pooler_output.flatten(1)


def drop_pooling(model: Model) -> None:
    """Take out SigLIP's attention pool, which would run on every image for nothing."""
    if getattr(model, "use_head", False):
        model.use_head = model.config.vision_use_head = False
        del model.head


def depths(model: Model, coarse: bool) -> Depths:
    """Layers as timm groups them: the stem, each block or stage, and the final norm."""
    stage = r"^encoder\.stages\.(\d+)"
    blocks: list[tuple[str, Any]] = [(r"^(?:encoder\.|model\.)?layers?\.(\d+)", None)]
    blocks += [(stage, None)] if coarse else [(stage + r"\.layers\.(\d+)", None), (stage, (0,))]
    if model.config.model_type != "convnext":  # whose norm follows the pooling
        blocks += [(r"^(?:post_)?(?:layer)?norm\.", (99999,))]
    return matched_depths(model, {"stem": r"^embed|^pre_layrnorm", "blocks": blocks})


def no_weight_decay(model: Model) -> set[str]:
    return {name for name, _ in model.named_parameters() if name.endswith(_POSITIONS)}


def set_grad_checkpointing(model: Model, enable: bool) -> None:
    if hasattr(model.config, "depths"):  # transformers cannot do it for its CNNs.
        stages = [stage.get_submodule("layers") for stage in _blocks(model)]
        for block in (block for stage in stages for block in stage.children()):
            vars(block).pop("forward", None)
            if enable:
                block.forward = partial(checkpoint, type(block).forward, block, use_reentrant=False)
        return
    # The second name is that of transformers 5.17.
    kind = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    getattr(model, f"{kind}_checkpointing_{'enable' if enable else 'disable'}")()


def describe(model: Model) -> tuple[str, dict[str, Any]]:
    return PREFIX + model.config.model_type, _architecture(model.config)


def rebuild(name: str, options: dict[str, Any], preprocessing: dict[str, Any]) -> nn.Module:
    """Keys that choose code, such as kernels, go unread."""
    cls = _model_class(name.removeprefix(PREFIX))
    config_class = cast("type[PreTrainedConfig]", cls.config_class)
    known = {*_architecture(config_class()), "vision_use_head"}
    config = config_class(**{key: value for key, value in options.items() if key in known})
    model = cls(config)
    model.preprocessing = preprocessing
    return _prepared(model)


def _package() -> ModuleType:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'this backbone needs transformers; install that extra: pip install ".[transformers]"',
            name=error.name,
        ) from error
    return transformers


def _model_class(model_type: str) -> type[Model]:
    if model_type == "siglip2_vision_model":
        raise ValueError(
            "expected a SigLIP 2 of a fixed resolution, such as google/siglip2-base-patch16-256, "
            "got a NaFlex one, which reads lists of patches rather than images"
        )
    if model_type not in _FAMILIES:
        raise ValueError(
            f"expected a model of type {', '.join(_FAMILIES)}, got {model_type!r}; for any other, "
            "write a module that gives its (B, D, H, W) map and use Classifier(trunk, head)"
        )
    return getattr(_package(), _FAMILIES[model_type].model_class)


def _architecture(config: PreTrainedConfig) -> dict[str, Any]:
    """The entries that shape a model, without those that all configs have."""
    own = type(config)().to_dict().keys() - _package().PreTrainedConfig().to_dict().keys()
    derived = ("stage_names", "out_features", "out_indices")
    return {
        key: value
        for key, value in config.to_dict().items()
        if (key in own or key == "vision_use_head") and key.lstrip("_") not in derived
    }


def _prepared(model: Model) -> nn.Module:
    if model.config.model_type == "vit":
        model.pooler = None  # Most checkpoints lack its weights.
    mend_transformers(model)
    return model


def _published_preprocessing(
    config: PreTrainedConfig,
    name: str,
    source: dict[str, Any],
    statistics: dict[str, Any],
    trained: bool,
    size: Size | None,
) -> dict[str, Any]:
    """What the caller says, or the checkpoint's image processor, or else its family's custom."""
    family, stated = _FAMILIES[config.model_type], {}
    usual = dict(zip(_STATISTICS, family.statistics, strict=True))
    try:
        if name:
            stated = _package().ImageProcessingMixin.get_image_processor_dict(name, **source)[0]
            stated = {key: value for key, value in stated.items() if value is not None}
    except OSError as error:
        if trained and len(statistics) < 2:
            raise ValueError(
                f"found no image processor for {name}, so the normalisation that its weights need "
                "is unknown. Save the processor beside the weights, or state the values; those "
                f"usual in this family are backbone_kwargs={usual}"
            ) from error
        if not statistics:
            message = f"found no image processor for {name}; its random weights get the usual one"
            warnings.warn(message, stacklevel=2)
    if stated.get("do_normalize") is False:
        stated |= {"image_mean": 0.0, "image_std": 1.0}
    # The processor's statistics are for pixels from 0 to `top`, and ours for those from 0 to 1.
    top = 255 * (stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1)
    values = {key: np.divide(stated.get(key, usual[key]), round(top, 6)) for key in usual}
    mean, std = (np.ravel((values | statistics)[key]).tolist() for key in _STATISTICS)
    resample = Resampling(stated.get("resample", family.resample))
    own = {"mean": mean, "std": std, "interpolation": resample.name.lower()}
    return own | {"input_size": (config.num_channels, *(size or _published_size(config, stated)))}


def _published_size(config: PreTrainedConfig, processor: dict[str, Any]) -> Size:
    """The size of the last step of the image processor that runs, or else the model's own."""
    crop = processor.get("do_center_crop", True) and processor.get("crop_size")
    resize = processor.get("do_resize", True) and processor.get("size")
    match crop or resize or getattr(config, "image_size", 224):
        case {"height": int(height), "width": int(width)} | [int(height), int(width)]:
            return height, width
        case {"max_height": int(height), "max_width": int(width)}:
            return height, width
        case {"shortest_edge": int(side)} | {"longest_edge": int(side)} | int(side):
            return side, side
        case size:
            raise ValueError(f"found no size in the image processor's {size}; give an img_size")


def _blocks(model: Model) -> nn.ModuleList:
    """The blocks of a ViT or the stages of a CNN, whatever this release calls them."""
    return next(module for module in model.modules() if isinstance(module, nn.ModuleList))


def _keep_state(block: nn.Module, inputs: object, output: Tensor) -> None:
    if (states := getattr(_kept, "states", None)) is not None:
        states.append(output)


def _run(model: Model, images: Tensor) -> Any:
    asks = _FAMILIES[model.config.model_type].asks_to_resample
    return model(images, return_dict=True, **{"interpolate_pos_encoding": True} if asks else {})
