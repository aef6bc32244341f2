"""A trained model for another image size, other classes or other options."""

import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from mlcls._checks import checked_class_names
from mlcls.backbone import Backbone
from mlcls.backbone._sizes import height_and_width
from mlcls.heads.registry import Recipe, create_head, recipe_of, registration

_CALLER = 4  # of from_pretrained, behind its decorator


def reshaped_backbone(source: Backbone, img_size: Any, **options: Any) -> Backbone:
    """A copy with another size or output, which keeps its preprocessing and what is frozen."""
    size = source.input_size[1:] if img_size is None else img_size
    backbone = Backbone(source.model, img_size=size, **options)
    backbone.mean, backbone.std, backbone.resizing = source.mean, source.std, dict(source.resizing)
    backbone._trainable = source._trainable
    if img_size is None:
        backbone._sizes_seen = deepcopy(source._sizes_seen)
    return backbone


def resize(model: Any, img_size: int | tuple[int, int]) -> None:
    old = model.backbone
    if type(old) is not Backbone:
        raise ValueError(
            f"expected img_size for a Backbone only, got a {type(old).__name__}; resize it yourself"
        )
    if height_and_width(img_size) != tuple(old.input_size[1:]):
        with torch.random.fork_rng(devices=[]):
            model.backbone = reshaped_backbone(
                old, img_size, num_stages=old.num_stages, embedding=old.embedding
            )


def adapt(
    model: Any, num_classes: int | None, class_names: Iterable[str] | None, changes: dict[str, Any]
) -> None:
    """Give the model these classes and head options, and keep what still applies."""
    count = model._count_classes()
    same_classes = num_classes in (None, count)
    if class_names is not None:
        class_names = checked_class_names(class_names, num_classes or count)
        if num_classes and same_classes and model.class_names not in (None, class_names):
            warnings.warn(
                f"the saved model has {num_classes} classes too, so its trained classes are "
                "only renamed. For new classes, call create_model(model.backbone, ...); to "
                "rename them without this warning, leave out num_classes",
                stacklevel=_CALLER,
            )
    if changes or not same_classes:
        model.head = _adapted_head(model.head, num_classes or count, changes)
    if not same_classes:
        model.class_names = model.thresholds = model.calibration = None
    if class_names is not None:
        model.class_names = class_names


def _adapted_head(head: nn.Module, num_classes: int, changes: dict[str, Any]) -> nn.Module:
    recipe = recipe_of(head)
    if recipe is None:
        raise ValueError(
            f"expected a registered head to give other classes or options, got a "
            f"{type(head).__name__}; load the model as it is, and replace its head"
        )
    kind, options = registration(recipe.name), recipe.options
    if kind.backbone_options(options | changes) != kind.backbone_options(options):
        raise _does_not_fit(changes)

    def build(options: dict[str, Any]) -> nn.Module:
        return create_head(recipe.name, recipe.in_channels, num_classes, **options)

    if num_classes == recipe.num_classes:
        # Two heads from the same random numbers differ just where the options decide the values.
        with torch.random.fork_rng(devices=[]):
            unchanged = build(options)
        adapted = build(options | changes)
        if _differing(unchanged.named_parameters(), adapted.named_parameters(), torch.equal):
            raise _does_not_fit(changes)
        renewed = _differing(unchanged.named_buffers(), adapted.named_buffers(), torch.equal)
    else:
        adapted = build(_without_old_classes(recipe, changes))
        # Whole layers, since a weight can keep its shape by chance while its bias does not.
        reshaped = _differing(head.named_parameters(), adapted.named_parameters(), _same_shape)
        layers = {_layer(key) for key in reshaped}
        renewed = {key for key in adapted.state_dict() if _layer(key) in layers}
        renewed |= _differing(head.named_buffers(), adapted.named_buffers(), _same_shape)
    trained = head.state_dict()
    kept = {key: trained[key] for key in adapted.state_dict() if key not in renewed}
    adapted.to(next(head.parameters(), torch.empty(0))).load_state_dict(kept, strict=False)
    return adapted


def _without_old_classes(recipe: Recipe, changes: dict[str, Any]) -> dict[str, Any]:
    stale = [
        key
        for key, value in recipe.options.items()
        if key in registration(recipe.name).per_class
        and key not in changes
        and (value.ndim if isinstance(value, Tensor) else isinstance(value, list | tuple | dict))
    ]
    if stale:
        warnings.warn(
            f"left out the saved {', '.join(stale)} of the old classes, so the head now uses its "
            "defaults; give from_pretrained new values, or None if that is meant",
            stacklevel=_CALLER + 2,
        )
    return {key: value for key, value in recipe.options.items() if key not in stale} | changes


def _differing(
    first: Iterable[tuple[str, Tensor]],
    second: Iterable[tuple[str, Tensor]],
    alike: Callable[[Tensor, Tensor], bool],
) -> set[str]:
    """The names that only one side has, or whose tensors are not alike."""
    old, new = dict(first), dict(second)
    return (old.keys() ^ new.keys()) | {
        key for key in old.keys() & new.keys() if not alike(old[key], new[key])
    }


def _same_shape(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def _does_not_fit(changes: dict[str, Any]) -> ValueError:
    return ValueError(
        f"expected options that fit the saved head's weights, but {', '.join(changes)} would "
        "change them; for a new head, load the model and call "
        "create_model(model.backbone, ...)"
    )
