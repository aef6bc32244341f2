"""All that is known about the models of timm and transformers: layout, probing and freezing."""

from mlcls.backbone._depth import (
    Depths,
    adapter_parameters,
    has_attention,
    is_adapted,
    matched_depths,
    plain_name,
)
from mlcls.backbone._guards import check_adapters
from mlcls.backbone._mending import deterministic_resampling
from mlcls.backbone._probing import empty_caches, evaluating, modes_restored, probing, sample_image
from mlcls.backbone._saving import (
    backbone_for,
    current_weights,
    describe_backbone,
    describe_sizes,
    published_names,
    rebuild_backbone,
    reshaped_backbone,
    restore_sizes,
)
from mlcls.backbone._sizes import SIZE_NOTE, height_and_width
from mlcls.backbone._timm import TimmModel, is_shuffled, to_nchw
from mlcls.backbone._transformers import DOWNLOAD_OPTIONS
from mlcls.backbone._trunks import (
    as_trunk,
    at_size,
    is_pretrained_transformer,
    preprocessing_of,
    set_preprocessing,
    settled_preprocessing,
    trial_image,
)
from mlcls.backbone.backbone import Backbone, features_for_head, inner_backbone
from mlcls.backbone.insertion import insert_fused_attention, inserted_attention

__all__ = [
    "DOWNLOAD_OPTIONS",
    "SIZE_NOTE",
    "Backbone",
    "Depths",
    "TimmModel",
    "adapter_parameters",
    "as_trunk",
    "at_size",
    "backbone_for",
    "check_adapters",
    "current_weights",
    "describe_backbone",
    "describe_sizes",
    "deterministic_resampling",
    "empty_caches",
    "evaluating",
    "features_for_head",
    "has_attention",
    "height_and_width",
    "inner_backbone",
    "insert_fused_attention",
    "inserted_attention",
    "is_adapted",
    "is_pretrained_transformer",
    "is_shuffled",
    "matched_depths",
    "modes_restored",
    "plain_name",
    "preprocessing_of",
    "probing",
    "published_names",
    "rebuild_backbone",
    "reshaped_backbone",
    "restore_sizes",
    "sample_image",
    "set_preprocessing",
    "settled_preprocessing",
    "to_nchw",
    "trial_image",
]
