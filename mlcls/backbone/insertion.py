"""Fused attention put into a model that already exists."""

from contextlib import ExitStack
from itertools import groupby
from typing import TypeVar

import torch
from timm.models import get_model_input_config
from torch import Tensor, nn

from mlcls.backbone._probing import probing, sample_image
from mlcls.backbone.backbone import inner_backbone
from mlcls.layers.fused_attention import FusedAttention, Gate

Model = TypeVar("Model", bound=nn.Module)

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def insert_fused_attention(model: Model, *, gate: Gate = "2sigmoid") -> Model:
    """Add `FusedAttention` to a CNN, in place: after each residual block, or else each stage.

    It returns the same model, whose output the default gate does not change. The state dict keeps
    every key, and gains two under each `<block>.fused_attention`. Make the optimiser afterwards.

    Args:
        model: A timm or torchvision model, a `Backbone` or a `Classifier`. A residual block is a
            convolutional module with a `downsample` or `shortcut` attribute, and no `blocks`.
            A stage, as in VGG, is a run of layers whose maps have the same size.
        gate: As for `FusedAttention`. `"sigmoid"` scales each block's output by ¼ at the start.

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
    trunk: nn.Module = getattr(model, "backbone", model)
    widths = _convolutions(trunk) and (_residual_widths(trunk) or _stage_widths(trunk))
    if not widths:
        raise ValueError(
            f"expected a ResNet-style or VGG-style model, but this {type(model).__name__} has no "
            "convolutional blocks or stages; place mlcls.layers.FusedAttention in it yourself"
        )
    for block, channels in widths.items():
        weight = next(block.parameters(), next(trunk.parameters()))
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


def _attend(block: nn.Module, inputs: object, output: Tensor) -> Tensor:
    return block.get_submodule("fused_attention")(output)


def _residual_widths(trunk: nn.Module) -> dict[nn.Module, int]:
    blocks = [module for module in trunk.modules() if module is not trunk and _is_block(module)]
    return {
        block: shape[1]
        for block, shape in _map_shapes(trunk, blocks, _input_size(trunk))
        # Channels-first if the second axis is as wide as one of the block's convolutions.
        if any(conv.out_channels == shape[1] for conv in _convolutions(block))
    }


def _stage_widths(trunk: nn.Module) -> dict[nn.Module, int]:
    """The last layer of each stage that has weights. A model of one stage, a ViT, has none."""
    model = backbone.model if (backbone := inner_backbone(trunk)) else trunk
    channels, height, width = _input_size(trunk)
    if not get_model_input_config(model)["fixed_input_size"]:
        height = width = 224  # so that a saved model finds the same stages at any img_size
    calls = [
        (layer, shape)
        for layer, shape in _map_shapes(trunk, _layers(model), (channels, height, width))
        # Neither pooled nor channels-last: it has the image's proportions, but for rounding.
        if shape[2] > 1 and abs(shape[2] * width - shape[3] * height) < 2 * max(height, width)
    ]
    layers = [layer for layer, _ in calls]
    unshared = [(layer, shape) for layer, shape in calls if layers.count(layer) == 1]
    stages = [list(run) for _, run in groupby(unshared, lambda call: call[1][2:])]
    ends = [run[-1] for run in stages if any(list(layer.parameters()) for layer, _ in run)]
    return {layer: shape[1] for layer, shape in ends} if len(ends) > 1 else {}


def _layers(model: nn.Module) -> list[nn.Module]:
    """A model's parts, with whatever only lines up other parts taken apart."""
    layers = []
    for part in model.children():
        lines_up = isinstance(part, _CONTAINERS) or hasattr(part, "stages")
        layers += _layers(part) if lines_up else [part]
    return layers


def _map_shapes(
    trunk: nn.Module, layers: list[nn.Module], size: tuple[int, ...]
) -> list[tuple[nn.Module, torch.Size]]:
    """Each call of these layers that gives a map in a trial run, in order."""
    calls = []

    def record(layer: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.ndim == 4:
            calls.append((layer, output.shape))

    with ExitStack() as hooks, probing(trunk), torch.no_grad():
        for layer in set(layers):
            hooks.enter_context(layer.register_forward_hook(record))
        trunk(sample_image(trunk, size))
    return calls


def _is_block(module: nn.Module) -> bool:
    has_shortcut = hasattr(module, "downsample") or hasattr(module, "shortcut")
    is_stage = isinstance(module, nn.Sequential) or hasattr(module, "blocks")
    return has_shortcut and not is_stage and bool(_convolutions(module))


def _convolutions(module: nn.Module) -> list[nn.Conv2d]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Conv2d)]


def _input_size(model: nn.Module) -> tuple[int, ...]:
    if backbone := inner_backbone(model):
        return backbone._trial_size()
    if hasattr(model, "pretrained_cfg"):
        return get_model_input_config(model)["input_size"]
    return _convolutions(model)[0].in_channels, 224, 224
