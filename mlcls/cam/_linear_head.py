"""A head of the form pool → norms → linear, applied to every position instead of their mean."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.layers import RmsNorm, RmsNorm2d, SimpleNorm, SimpleNorm2d
from torch import Tensor, nn

from mlcls._precision import at_least_float32, autocast_off

CLASSIFIERS = (nn.Linear, nn.Conv2d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.SyncBatchNorm)
_RMS_NORMS = (nn.RMSNorm, RmsNorm, RmsNorm2d)
_SIMPLE_NORMS = (SimpleNorm, SimpleNorm2d)
_NORMS = (nn.LayerNorm, *_RMS_NORMS, *_SIMPLE_NORMS, *_BATCH_NORMS)


def modules_named(model: nn.Module, names: Sequence[str]) -> list[Any]:
    """The modules that now bear these names, with None for one that is gone."""
    modules = []
    for name in names:
        module: Any = model
        for part in name.split("."):
            module = getattr(module, part, None)
        modules.append(module)
    return modules


def head_layers(model: nn.Module, names: Sequence[str]) -> list[Any]:
    """The norms and classifiers among the named modules."""
    return [m for m in modules_named(model, names) if isinstance(m, (*_NORMS, *CLASSIFIERS))]


def maps_through(
    features: Tensor,
    layers: Sequence[nn.Module],
    *,
    classes: Tensor | None = None,
    detach_weight: bool = False,
) -> Tensor:
    """(B, K, H, W) maps from (B, D, H, W) features, and the head's layers in the order they run.

    A distilled model has two classifiers, each behind its own norms, and averages them.
    """
    with autocast_off(features):
        positions = x = at_least_float32(features).flatten(2)
        maps = []
        for layer in layers:
            weight, bias = (_tensor(layer, name, x, detach_weight) for name in ("weight", "bias"))
            if isinstance(layer, CLASSIFIERS):
                weight = weight.flatten(1)
                maps.append((weight if classes is None else weight[classes]) @ x)
                x = positions
            else:
                x = _standardise(x, layer)
                x = x if weight is None else x * weight[:, None]
                x = x if bias is None else x + bias[:, None]
        mean = maps[0] if len(maps) == 1 else torch.stack(maps).mean(0)
        return mean.unflatten(2, features.shape[2:])


def _standardise(x: Tensor, layer: nn.Module) -> Tensor:
    """Normalise (B, D, N) with the statistics of the *pooled* vector, which keeps it linear."""
    norm: Any = layer
    pooled = x.mean(2, keepdim=True)
    if isinstance(norm, nn.LayerNorm):
        x, variance = x - x.mean(1, keepdim=True), pooled.var(1, correction=0, keepdim=True)
    elif isinstance(norm, _RMS_NORMS):
        variance = pooled.square().mean(1, keepdim=True)
    elif isinstance(norm, _SIMPLE_NORMS):
        variance = pooled.var(1, keepdim=True)
    elif norm.training or norm.running_mean is None:
        x, variance = x - pooled.mean(0), pooled.var(0, correction=0)
    else:
        x, variance = x - norm.running_mean.to(x)[:, None], norm.running_var.to(x)[:, None]
    return x * (variance + (torch.finfo(x.dtype).eps if norm.eps is None else norm.eps)).rsqrt()


def _tensor(layer: nn.Module, name: str, like: Tensor, detach: bool) -> Any:
    tensor = getattr(layer, name, None)
    if tensor is None:
        return None
    return (tensor.detach() if detach else tensor).to(like.dtype)
