"""How to build, run and describe a model of transformers. `_timm` has the same functions."""

import warnings
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from timm.data import (
    IMAGENET_DEFAULT_MEAN,
    IMAGENET_DEFAULT_STD,
    OPENAI_CLIP_MEAN,
    OPENAI_CLIP_STD,
)
from torch import Tensor, nn

from mlcls.backbone._sizes import Size
from mlcls.backbone.probing import LOST_LAYERS

PREFIX = "transformers:"

_IMAGENET = IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
_DOWNLOAD_OPTIONS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")
_WEIGHT_OPTIONS = ("attn_implementation", "dtype")
_POSITIONS = ("cls_token", "register_tokens", "position_embeddings", "position_embedding.weight")


class _Family(NamedTuple):
    model_class: str
    statistics: tuple[tuple[float, ...], tuple[float, ...]]
    # Whether it must be asked to resample its positions for another image size.
    asks_to_resample: bool = False


# By `config.model_type`. A saved config chooses among these, and can name no other class.
_FAMILIES = {
    "clip_vision_model": _Family("CLIPVisionModel", (OPENAI_CLIP_MEAN, OPENAI_CLIP_STD), True),
    "convnext": _Family("ConvNextModel", _IMAGENET),
    "dinov2": _Family("Dinov2Model", _IMAGENET),
    "dinov2_with_registers": _Family("Dinov2WithRegistersModel", _IMAGENET),
    "dinov3_vit": _Family("DINOv3ViTModel", _IMAGENET),
    "resnet": _Family("ResNetModel", _IMAGENET),
    "siglip_vision_model": _Family("SiglipVisionModel", _HALVES, True),
    "vit": _Family("ViTModel", _HALVES, True),
}


def owns(model: nn.Module) -> bool:
    """Whether this is a model of transformers, told without importing that package."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def create(name: str, pretrained: bool, size: Size | None, options: dict[str, Any]) -> nn.Module:
    name = name.removeprefix(PREFIX)
    source = {key: options[key] for key in _DOWNLOAD_OPTIONS if key in options}
    weights = {"dtype": torch.get_default_dtype()}
    weights |= {key: options[key] for key in _WEIGHT_OPTIONS if key in options}
    config = _package().AutoConfig.from_pretrained(name, trust_remote_code=False, **source)
    config = getattr(config, "vision_config", config)
    cls = _model_class(config.model_type)
    changes = {key: value for key, value in options.items() if key not in source | weights}
    if unknown := [key for key in changes if key not in _architecture(config)]:
        raise TypeError(
            f"expected options of {type(config).__name__} "
            f"({', '.join(_architecture(config))}), got {unknown}"
        )
    config.update(changes)
    if pretrained:
        model, report = cls.from_pretrained(
            name, config=config, output_loading_info=True, **source, **weights
        )
        unread = ("pooler.", "embeddings.mask_token")
        if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unread)):
            raise ValueError(f"expected weights for every layer, but {name} lacks {missing[:5]}")
    else:
        model = cls._from_config(config, **weights)
    return _prepared(model, name, source)


def copy(model: Any, size: Size | None) -> nn.Module:
    """The vision model alone, from within a classifier or beside a text tower if need be."""
    config = getattr(model.config, "vision_config", model.config)
    cls = _model_class(config.model_type)
    vision = next((part for part in model.modules() if isinstance(part, cls)), None)
    if vision is None:
        raise TypeError(f"expected a model that holds a {cls.__name__}, got {type(model).__name__}")
    return _prepared(deepcopy(vision), model.name_or_path, {})


def preprocessing(model: Any) -> dict[str, Any]:
    """The model's own `input_size`, `mean` and `std`."""
    return model.preprocessing


def has_fixed_size(model: Any) -> bool:
    return False


def stride(model: Any) -> int:
    config = model.config
    if not hasattr(config, "depths"):
        return config.patch_size
    halvings = len(config.depths) - 1 + getattr(config, "downsample_in_first_stage", False)
    return getattr(config, "patch_size", 4) * 2**halvings


def survey(model: Any, image: Tensor) -> tuple[list[object], bool]:
    """For every hidden state, a mark that those of one stage share. The last is always a map."""
    config = model.config
    if hasattr(config, "depths"):
        return list(range(len(config.depths))), True
    return ["block"] * config.num_hidden_layers, True


def maps(model: Any, images: Tensor, indices: Sequence[int], final_is_map: bool) -> list[Tensor]:
    """These hidden states, with `last_hidden_state` as the last, each on its grid."""
    output = _run(model, images, output_hidden_states=len(indices) > 1)
    states = [*(output.hidden_states[index] for index in indices[:-1]), output.last_hidden_state]
    if states[-1].ndim == 4:
        return states
    height, width = (side // model.config.patch_size for side in images.shape[2:])
    # Class and register tokens come first.
    return [state[:, -height * width :].mT.unflatten(2, (height, width)) for state in states]


def embedding(model: Any, images: Tensor) -> Tensor:
    output = _run(model, images, output_hidden_states=False)
    if model.config.model_type == "vit":  # as ViTForImageClassification, which has no pooler
        return output.last_hidden_state[:, 0]
    if output.pooler_output is None:
        raise ValueError(LOST_LAYERS)
    return output.pooler_output.flatten(1)


def drop_pooling(model: Any) -> None:
    """Take out SigLIP's attention pool, which would run on every image for nothing."""
    if getattr(model, "use_head", False):
        model.use_head = model.config.vision_use_head = False
        del model.head


def group_matcher(model: Any, coarse: bool) -> Any:
    """Layers as timm groups them: the stem, each block or stage, and the final norm."""
    stage = r"^encoder\.stages\.(\d+)"
    blocks: list[tuple[str, Any]] = [(r"^(?:encoder\.|model\.)?layers?\.(\d+)", None)]
    blocks += [(stage, None)] if coarse else [(stage + r"\.layers\.(\d+)", None), (stage, (0,))]
    if model.config.model_type != "convnext":  # whose norm follows the pooling
        blocks += [(r"^(?:post_)?(?:layer)?norm\.", (99999,))]
    return {"stem": r"^embed|^pre_layrnorm", "blocks": blocks}


def no_weight_decay(model: Any) -> set[str]:
    return {name for name, _ in model.named_parameters() if name.endswith(_POSITIONS)}


def set_grad_checkpointing(model: Any, enable: bool) -> None:
    if enable:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    else:
        model.gradient_checkpointing_disable()


def describe(model: Any) -> tuple[str, dict[str, Any]]:
    return PREFIX + model.config.model_type, _architecture(model.config)


def rebuild(name: str, options: dict[str, Any], preprocessing: dict[str, Any]) -> nn.Module:
    """The model of an untrusted description. Keys that choose code, such as kernels, go unread."""
    cls = _model_class(name.removeprefix(PREFIX))
    known = {*_architecture(cls.config_class()), "vision_use_head"}
    config = cls.config_class(**{key: value for key, value in options.items() if key in known})
    model = cls(config)
    model.preprocessing = preprocessing
    return _prepared(model, "", {})


def _package() -> Any:
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            'this backbone needs transformers; install that extra: pip install ".[transformers]"',
            name=error.name,
        ) from error
    return transformers


def _model_class(model_type: str) -> Any:
    if model_type not in _FAMILIES:
        raise ValueError(
            f"expected a model of type {', '.join(_FAMILIES)}, got {model_type!r}; for any other, "
            "write a module that gives its (B, D, H, W) map and use Classifier(trunk, head)"
        )
    return getattr(_package(), _FAMILIES[model_type].model_class)


def _architecture(config: Any) -> dict[str, Any]:
    """The entries that shape a model, without those that all configs have."""
    own = type(config)().to_dict().keys() - _package().PreTrainedConfig().to_dict().keys()
    derived = ("stage_names", "out_features", "out_indices")
    return {
        key: value
        for key, value in config.to_dict().items()
        if (key in own or key == "vision_use_head") and key.lstrip("_") not in derived
    }


def _prepared(model: Any, name: str, source: dict[str, Any]) -> nn.Module:
    if model.config.model_type == "vit":
        model.pooler = None  # Most checkpoints lack its weights.
    if not hasattr(model, "preprocessing"):
        model.preprocessing = _published_preprocessing(model.config, name, source)
    return model


def _published_preprocessing(config: Any, name: str, source: dict[str, Any]) -> dict[str, Any]:
    """What the checkpoint's image processor says, or else what is usual in its family."""
    mean, std = _FAMILIES[config.model_type].statistics
    stated: dict[str, Any] = {}
    if name:
        try:
            stated = _package().ImageProcessingMixin.get_image_processor_dict(name, **source)[0]
        except OSError:
            warnings.warn(
                f"found no image processor for {name}, so its mean is taken to be {mean} and its "
                f"std {std}; if they are not, set the backbone's mean and std",
                stacklevel=2,
            )
    if stated.get("do_normalize") is False:
        mean, std = (0.0,), (1.0,)
    else:
        mean, std = stated.get("image_mean") or mean, stated.get("image_std") or std
    mean, std = ((values,) if isinstance(values, int | float) else values for values in (mean, std))
    size = stated.get("crop_size") or stated.get("size") or getattr(config, "image_size", 224)
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    sides = (size, size) if isinstance(size, int) else tuple(size)
    return {"input_size": (config.num_channels, *sides), "mean": mean, "std": std}


def _run(model: Any, images: Tensor, **options: Any) -> Any:
    if _FAMILIES[model.config.model_type].asks_to_resample:
        options["interpolate_pos_encoding"] = True
    return model(images, return_dict=True, **options)
