"""An image and each of its patches as an image-text model would compare them with text."""

from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import CLIPVisionModel, SiglipVisionModel


def in_text_space(model: nn.Module, images: Tensor) -> list[Tensor]:
    """The whole image, (B, D, 1, 1), and its patches, (B, D, H, W)."""
    kind = getattr(getattr(model, "config", None), "model_type", type(model).__name__)
    if kind == "siglip_vision_model":
        whole, patches = _siglip(cast("SiglipVisionModel", model), images)
    elif kind == "clip_vision_model":
        whole, patches = _clip(cast("CLIPVisionModel", model), images)
    else:
        raise ValueError(f"expected SigLIP or CLIP, which have a text tower, got {kind}")
    size = cast("int", cast("SiglipVisionModel | CLIPVisionModel", model).config.patch_size)
    grid = images.shape[2] // size, images.shape[3] // size
    return [whole[:, :, None, None], patches.mT.unflatten(2, grid)]


def _siglip(tower: "SiglipVisionModel", images: Tensor) -> tuple[Tensor, Tensor]:
    """What the attention pool gives for all patches, and what it would give for each alone."""
    if not tower.use_head:
        raise ValueError(
            "expected a SigLIP that still has its attention pool, but it lacks it or an earlier "
            "head, which did not need it, took it out; start from the name or the original model"
        )
    output = tower(images, interpolate_pos_encoding=True, return_dict=True)
    pool, tokens = tower.head, output.last_hidden_state
    # The layer is called, since reading its weights would pass by its adapters.
    alone = torch.eye(tokens.shape[1], dtype=tokens.dtype, device=tokens.device).log()
    queries = pool.probe.expand_as(tokens)
    pooled, _ = pool.attention(queries, tokens, tokens, attn_mask=alone, need_weights=False)
    return output.pooler_output, pooled + pool.mlp(pool.layernorm(pooled))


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
