"""An image and each of its patches as an image-text model would compare them with text."""

from typing import TYPE_CHECKING, Any

import torch.nn.functional as F
from torch import Tensor, nn

from mlcls.backbone.probing import LOST_LAYERS

if TYPE_CHECKING:
    from transformers import CLIPVisionModel, SiglipVisionModel


def in_text_space(model: nn.Module, images: Tensor) -> list[Tensor]:
    """The whole image, (B, D, 1, 1), and its patches, (B, D, H, W)."""
    tower: Any = model
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind == "siglip_vision_model":
        if not tower.use_head:
            raise ValueError(LOST_LAYERS)
        output = tower(images, interpolate_pos_encoding=True, return_dict=True)
        whole, patches = output.pooler_output, _pooled_alone(tower, output.last_hidden_state)
    elif kind == "clip_vision_model":
        whole, patches = _clip(tower, images)
    else:
        raise ValueError(f"expected SigLIP or CLIP, which have a text tower, got {kind}")
    grid = [side // tower.config.patch_size for side in images.shape[2:]]
    return [whole[:, :, None, None], patches.mT.unflatten(2, grid)]


def _pooled_alone(tower: "SiglipVisionModel", tokens: Tensor) -> Tensor:
    """What SigLIP's attention pool would give if it saw one patch: its attention is then 1."""
    pool, attention, width = tower.head, tower.head.attention, tokens.shape[-1]
    values = F.linear(tokens, attention.in_proj_weight[-width:], attention.in_proj_bias[-width:])
    pooled = attention.out_proj(values)
    return pooled + pool.mlp(pool.layernorm(pooled))


def _clip(tower: "CLIPVisionModel", images: Tensor) -> tuple[Tensor, Tensor]:
    """The class token, and the last block's value of each patch, before CLIP's projection."""
    tokens = tower.pre_layrnorm(tower.embeddings(images, interpolate_pos_encoding=True))
    *blocks, last = tower.encoder.layers
    for block in blocks:
        tokens = block(tokens, None)
    values = tokens[:, 1:]
    for layer in "layer_norm1", "self_attn.v_proj", "self_attn.out_proj":
        values = last.get_submodule(layer)(values)
    return tower.post_layernorm(last(tokens, None)[:, 0]), tower.post_layernorm(values)
