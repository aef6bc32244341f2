"""Fused attention put into a model that already exists."""

from typing import Any, TypeVar

import torch
from timm.models import get_model_input_config
from torch import Tensor, nn

from mlcls.backbone._backbone import Backbone
from mlcls.backbone.probing import probing, sample_image
from mlcls.layers.fused_attention import FusedAttention, Gate

Model = TypeVar("Model", bound=nn.Module)


def insert_fused_attention(model: Model, *, gate: Gate = "2sigmoid") -> Model:
    """Add `FusedAttention` after every residual block of a ResNet-style model, in place.

    With the default gate the model's output does not change. Its state dict keeps every key, and
    gains two for each block under `<block>.fused_attention`. Call this before making the optimiser.

    Args:
        model: A timm or torchvision model, a `Backbone` or a `Classifier`. A residual block is a
            convolutional module with a `downsample` or `shortcut` attribute, and no `blocks`.
        gate: As for `FusedAttention`. `"sigmoid"` scales each block's output by ¼ at the start.

    Returns:
        The same model.

    Examples:
        >>> import timm, torch
        >>> from mlcls import insert_fused_attention
        >>> model, images = timm.create_model("resnet18").eval(), torch.rand(1, 3, 64, 64)
        >>> before = model(images)
        >>> torch.equal(insert_fused_attention(model)(images), before)
        True
    """
    if inserted_attention(model):
        raise ValueError("expected a model without fused attention, but it is already inserted")
    widths = _residual_widths(model)
    if not widths:
        raise ValueError(
            f"expected a ResNet-style model, but found no convolutional residual block in this "
            f"{type(model).__name__}; place mlcls.layers.FusedAttention in it yourself"
        )
    for block, channels in widths.items():
        weight = next(block.parameters())
        attention = FusedAttention(channels, gate=gate, device=weight.device, dtype=weight.dtype)
        # A hook rather than a wrapper, which would rename the block's parameters.
        block.add_module("fused_attention", attention.train(block.training))
        block.register_forward_hook(_attend)
    return model


def inserted_attention(model: nn.Module) -> list[FusedAttention]:
    """The layers that `insert_fused_attention` has added to this model."""
    return [
        module
        for name, module in model.named_modules()
        if name.endswith(".fused_attention") and isinstance(module, FusedAttention)
    ]


def _attend(block: Any, inputs: object, output: Tensor) -> Tensor:
    return block.fused_attention(output)


def _residual_widths(model: nn.Module) -> dict[nn.Module, int]:
    """The residual blocks and the widths of their outputs, read from a trial run."""
    trunk: Any = getattr(model, "backbone", model)
    blocks = [module for module in trunk.modules() if module is not trunk and _is_block(module)]
    if not blocks:
        return {}
    widths = {}

    def record(block: nn.Module, inputs: object, output: Any) -> None:
        is_map = isinstance(output, Tensor) and output.ndim == 4
        # Channels-first if the second axis is as wide as one of the block's convolutions.
        if is_map and any(conv.out_channels == output.shape[1] for conv in _convolutions(block)):
            widths[block] = output.shape[1]

    hooks = [block.register_forward_hook(record) for block in blocks]
    try:
        with probing(trunk), torch.no_grad():
            trunk(sample_image(trunk, _input_size(trunk)))
    finally:
        for hook in hooks:
            hook.remove()
    return widths


def _is_block(module: nn.Module) -> bool:
    has_shortcut = hasattr(module, "downsample") or hasattr(module, "shortcut")
    is_stage = isinstance(module, nn.Sequential) or hasattr(module, "blocks")
    return has_shortcut and not is_stage and bool(_convolutions(module))


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def _input_size(model: nn.Module) -> tuple[int, ...]:
    if isinstance(model, Backbone):
        return model._trial_size()
    if hasattr(model, "pretrained_cfg"):
        return get_model_input_config(model)["input_size"]
    return _convolutions(model)[0].in_channels, 224, 224
