"""A `Backbone` as plain values, and the backbone built from those."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from torch import nn

from mlcls.backbone import _timm, _transformers
from mlcls.backbone._renames import current_weights as current_weights
from mlcls.backbone._renames import published_names as published_names
from mlcls.backbone._sizes import Size, height_and_width, write_note
from mlcls.backbone._trunks import rival_size, size_is_stated
from mlcls.backbone.backbone import Backbone, inner_backbone
from mlcls.backbone.insertion import insert_fused_attention, inserted_attention
from mlcls.photos import Preprocessing


def describe_backbone(backbone: Backbone) -> dict[str, Any]:
    name, options = backbone._library.describe(backbone.model)
    attention = inserted_attention(backbone)
    return {
        "name": name,
        "num_stages": backbone.num_stages,
        "out_indices": None if _timm.is_features_only(backbone.model) else backbone.out_indices,
        "embedding": backbone.embedding,
        "text_space": backbone.text_space,
        "options": options,
        "fused_attention": {"gate": attention[0].gate} if attention else None,
        "trainable": backbone._frozen_as_asked(),
    }


def rebuild_backbone(spec: dict[str, Any], preprocessing: Preprocessing) -> Backbone:
    """From an untrusted description, which can name no file, no download and no import."""
    library = _transformers if spec["name"].startswith(_transformers.PREFIX) else _timm
    channels, height, width = preprocessing.input_size
    backbone = Backbone(
        library.rebuild(spec["name"], spec["options"], asdict(preprocessing)),
        img_size=(height, width),
        num_stages=spec["num_stages"],
        out_indices=spec.get("out_indices"),
        copy=False,
        embedding=spec.get("embedding", False),
        text_space=spec.get("text_space", False),
    )
    if backbone.input_size[0] != channels:
        raise ValueError(f"expected an input_size that starts with {backbone.input_size[0]}")
    if spec["fused_attention"] is not None:
        insert_fused_attention(backbone, **spec["fused_attention"])
    return backbone if spec.get("trainable") is None else backbone.freeze(spec["trainable"])


def describe_sizes(trunk: nn.Module) -> list[Size] | None:
    """None if the user has stated the size, and else the size that competes with it, if any."""
    if size_is_stated(trunk):
        return None
    return [size] if (size := rival_size(trunk)) else []


def restore_sizes(trunk: nn.Module, sizes: list[Size] | None) -> None:
    """The reverse. Release 0.3 listed every size of training, the backbone's own among them."""
    if (backbone := inner_backbone(trunk)) is not None:
        backbone._size_is_stated, own = sizes is None, backbone.input_size[1:]
        others = [size for size in map(height_and_width, sizes or []) if size != own]
        write_note(backbone.training_size, others[-1] if others else own, own)


def backbone_for(source: str | nn.Module, reads: dict[str, Any], **options: Any) -> Backbone:
    """A new backbone for a head that reads this. One that reads stages gets all that are named."""
    if isinstance(source, Backbone):
        names_stages, build = bool(source.out_indices), partial(reshaped_backbone, source)
    else:
        names_stages = isinstance(source, nn.Module) and _timm.is_features_only(source)
        build = partial(Backbone, source)
    if reads["num_stages"] > 1 and (names_stages or options.get("out_indices") is not None):
        reads = reads | {"num_stages": None}
    return build(**reads, **options)


def reshaped_backbone(source: Backbone, img_size: int | Size | None, **options: Any) -> Backbone:
    """A copy with another size or output, which keeps its preprocessing and what is frozen."""
    size = source.input_size[1:] if img_size is None else img_size
    if not _timm.is_features_only(source.model):
        options.setdefault("out_indices", source.out_indices)
    backbone = Backbone(source.model, img_size=size, **options)
    backbone.preprocessing = replace(source.preprocessing, input_size=backbone.input_size)
    backbone._trainable = source._trainable
    vars(backbone.model)["_is_random"] = source._is_random
    backbone._may_freeze = source._may_freeze or options.get("pretrained") is not None
    backbone._size_is_stated = source._size_is_stated or img_size is not None
    backbone.training_size.copy_(source.training_size)
    return backbone
