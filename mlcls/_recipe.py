"""Heads that remember the options they were built with, so that they can be built again."""

import inspect
import warnings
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
    trained = head.state_dict()
    if num_classes != head.num_classes:
        stale = [key for key in options if isinstance(options[key], Tensor) and key not in changes]
        stale = [key for key in stale if options[key].ndim]
        if stale:
            warnings.warn(
                f"the saved {' and '.join(stale)} describe the old classes and are left out; "
                "pass new ones to from_pretrained",
                stacklevel=4,
            )
        kept = {key: value for key, value in options.items() if key not in stale}
        adapted = build_head(name, backbone, num_classes, kept | changes)
        fresh = adapted.state_dict()
        # Whole layers, since a weight can keep its shape by chance while its bias does not.
        reset = {_layer(key) for key in _reshaped(trained, fresh)}
        renewed = {key for key in fresh if _layer(key) in reset}
    else:
        # Two heads from the same random numbers differ just where the options decide the values.
        with torch.random.fork_rng(devices=[]):
            unchanged = build_head(name, backbone, num_classes, options).state_dict()
        adapted = build_head(name, backbone, num_classes, options | changes)
        fresh = adapted.state_dict()
        if _reshaped(trained, fresh) & {*_weight_names(head), *_weight_names(adapted)}:
            raise _does_not_fit(changes)
        renewed = _reshaped(trained, fresh)
        renewed |= {key for key in fresh.keys() - renewed if not fresh[key].equal(unchanged[key])}
    adapted.load_state_dict({key: (fresh if key in renewed else trained)[key] for key in fresh})
    return adapted


def _snapshot(key: str, value: Any) -> Any:
    """A private copy of an option, with per-class values as tensors however they were given."""
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True) if not value.is_meta else value
    if key in _PER_CLASS_OPTIONS and isinstance(value, np.ndarray | list | tuple):
        return torch.tensor(np.array(value))
    return deepcopy(value)


def _reshaped(first: dict[str, Tensor], second: dict[str, Tensor]) -> set[str]:
    shared = first.keys() & second.keys()
    return (first.keys() ^ second.keys()) | {k for k in shared if first[k].shape != second[k].shape}


def _layer(key: str) -> str:
    return key.rpartition(".")[0]


def _weight_names(head: nn.Module) -> list[str]:
    return [name for name, _ in head.named_parameters()]


def _does_not_fit(changes: dict[str, Any]) -> ValueError:
    return ValueError(
        f"expected options that fit the saved head's weights, but {', '.join(changes)} would "
        "change its layers; for a new head, load the model and call "
        "create_model(model.backbone, ...)"
    )
