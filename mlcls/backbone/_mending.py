"""Where the models of timm and transformers would train or compute wrongly as they come."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from timm.layers import to_2tuple
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from mlcls._precision import at_least_float32, autocast_off


def mend_timm(model: nn.Module) -> None:
    for module in model.modules():
        # EVA, BEiT and Swin V2 otherwise read `qkv.weight`, past any adapter on that layer.
        if hasattr(module, "qkv_bias_separate"):
            vars(module)["qkv_bias_separate"] = True


def mend_transformers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.MultiheadAttention:
            module.__class__ = AdaptableAttention
        elif hasattr(module, "inv_freq"):
            vars(module)["_apply"] = partial(_convert_rotary, module)
            module._apply(lambda tensor: tensor)  # It may have been cast already.


class AdaptableAttention(nn.MultiheadAttention):
    """SigLIP's pool. Torch's own layer reads `out_proj.weight`, past any adapter on it."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> tuple:  # type: ignore[override]
        if isinstance(self.out_proj, nn.Linear):
            return super().forward(query, key, value, **options)
        inputs = query, key, value
        layers = zip(inputs, self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        heads = [rearrange(F.linear(*x), "b n (h d) -> b h n d", h=self.num_heads) for x in layers]
        pooled = F.scaled_dot_product_attention(*heads, attn_mask=options.get("attn_mask"))
        return self.out_proj(rearrange(pooled, "b h n d -> b n (h d)")), None


def _convert_rotary(rotary: nn.Module, convert: Callable[[Tensor], Tensor]) -> nn.Module:
    """Stands in for `Module._apply`, so that no cast rounds DINOv3's rotary frequencies."""
    like = at_least_float32(convert(rotary.get_buffer("inv_freq")))
    with torch.device("cpu"):
        rotary.inv_freq = type(rotary)(rotary.config).get_buffer("inv_freq").to(like)
    return rotary


def deterministic_resampling() -> AbstractContextManager[object]:
    """CUDA has no deterministic backward pass for bicubic or antialiased `interpolate`."""
    needed = torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()
    return _ResamplingByMatrices() if needed else nullcontext()


class _ResamplingByMatrices(TorchFunctionMode):
    """Resamples a ViT's positions by one matrix for the rows and one for the columns."""

    def __torch_function__(
        self, function: Callable, types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        options = dict(kwargs or {})
        if function is Tensor.unflatten:  # which torch 2.11 cannot compile under a mode
            function = torch.unflatten
        resamples = options.get("mode") == "bicubic" or options.get("antialias")
        if not (function is F.interpolate and resamples and options["size"]):
            return function(*args, **options)
        grid, size = args[0], options.pop("size")
        with autocast_off(grid):
            matrices = []
            for old, new in zip(grid.shape[2:], to_2tuple(size), strict=True):
                identity = torch.eye(old, device=grid.device)[None, None]
                matrices.append(F.interpolate(identity, (new, old), **options)[0, 0].to(grid))
            return matrices[0] @ grid @ matrices[1].T
