"""Heads that remember the options they were built with, so that they can be built again."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mlcls.backbone import Backbone
from mlcls.heads import create_head
from mlcls.heads._registry import stages_for

_PER_CLASS_OPTIONS = ("graph", "label_vectors", "prior")


class Recipe(NamedTuple):
    name: str
    options: dict[str, Any]


def build_head(name: str, backbone: Backbone, num_classes: int, options: dict[str, Any]) -> Any:
    """A head for this backbone, on its device and in its precision, with its recipe attached."""
    head: Any = create_head(name, backbone.channels, num_classes, **options)
    defaults = {
        option.name: option.default
        for option in inspect.signature(type(head)).parameters.values()
        if option.default is not option.empty
    }
    given = {key: _snapshot(key, value) for key, value in options.items()}
    head._recipe = Recipe(name, defaults | given)
    return head.to(next(backbone.parameters()))


def recipe_of(head: nn.Module) -> Recipe | None:
    return getattr(head, "_recipe", None)


def adapt_head(head: Any, backbone: Backbone, num_classes: int, changes: dict[str, Any]) -> Any:
    """The head with other classes or options, keeping the trained weights that still apply."""
    name, options = head._recipe
    if stages_for(name, options | changes) != backbone.num_stages:
        raise _does_not_fit(changes)
    if num_classes == head.num_classes:
        # Two heads from the same random numbers differ just where the options decide the values.
        with torch.random.fork_rng(devices=[]):
            unchanged = build_head(name, backbone, num_classes, options)
        adapted = build_head(name, backbone, num_classes, options | changes)
        if _differing(unchanged.named_parameters(), adapted.named_parameters(), torch.equal):
            raise _does_not_fit(changes)
        renewed = _differing(unchanged.named_buffers(), adapted.named_buffers(), torch.equal)
    else:
        adapted = build_head(name, backbone, num_classes, _without_old_classes(options, changes))
        # Whole layers, since a weight can keep its shape by chance while its bias does not.
        reshaped = _differing(head.named_parameters(), adapted.named_parameters(), _same_shape)
        layers = {_layer(key) for key in reshaped}
        renewed = {key for key in adapted.state_dict() if _layer(key) in layers}
        renewed |= _differing(head.named_buffers(), adapted.named_buffers(), _same_shape)
    trained = head.state_dict()
    kept = {key: trained[key] for key in adapted.state_dict() if key not in renewed}
    adapted.load_state_dict(kept, strict=False)
    return adapted


def _without_old_classes(options: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    stale = [
        key
        for key, value in options.items()
        if isinstance(value, Tensor) and value.ndim and key not in changes
    ]
    if stale:
        warnings.warn(
            f"left out the saved {', '.join(stale)} of the old classes, so the head now uses its "
            "defaults; give from_pretrained new values, or None if that is meant",
            stacklevel=5,
        )
    return {key: value for key, value in options.items() if key not in stale} | changes


def _snapshot(key: str, value: Any) -> Any:
    """A private copy of an option, with per-class values as tensors however they were given."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if not value.is_meta else value
    if key in _PER_CLASS_OPTIONS and isinstance(value, np.ndarray | list | tuple):
        return torch.tensor(np.array(value))
    return deepcopy(value)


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
