"""A classifier of timm or torchvision as two halves: up to its final map, and from there on."""

from torch import Tensor, nn
from torchvision import models

_AUXILIARY = ("AuxLogits", "aux1", "aux2")


def can_be_halved(model: nn.Module) -> bool:
    from_torchvision = any(c.__module__.startswith("torchvision.") for c in type(model).__mro__)
    return _has_own_halves(model) or from_torchvision


def features_of(model: nn.Module, images: Tensor) -> Tensor:
    if _has_own_halves(model):
        return model.forward_features(images)  # type: ignore[operator]
    is_inception = isinstance(model, models.GoogLeNet | models.Inception3)
    x = model._transform_input(images) if is_inception else images  # type: ignore[operator]
    for layer in _layers(model)[0]:
        x = layer(x)
    return x.relu() if isinstance(model, models.DenseNet) else x


def logits_of(model: nn.Module, features: Tensor) -> Tensor:
    if _has_own_halves(model):
        return model.forward_head(features)  # type: ignore[operator]
    head = _layers(model)[1]
    if hasattr(model, "avgpool"):
        pool, *head = head
        x = pool(features)
    else:
        x = features.mean((2, 3), keepdim=True)
    x = x if isinstance(model, models.ConvNeXt) else x.flatten(1)  # whose norm takes a map
    for layer in head:
        x = layer(x)
    return x


def has_auxiliary_output(model: nn.Module) -> bool:
    """Whether torchvision's GoogLeNet or Inception also gives other logits when it trains."""
    return not _has_own_halves(model) and getattr(model, "aux_logits", False)


def _has_own_halves(model: nn.Module) -> bool:
    return hasattr(model, "forward_features") and hasattr(model, "forward_head")


def _layers(model: nn.Module) -> tuple[list[nn.Module], list[nn.Module]]:
    """torchvision lists layers in the order in which they run, which `CAM` checks."""
    layers = {name: layer for name, layer in model.named_children() if name not in _AUXILIARY}
    cut = list(layers).index("avgpool") if "avgpool" in layers else -1
    return list(layers.values())[:cut], list(layers.values())[cut:]
