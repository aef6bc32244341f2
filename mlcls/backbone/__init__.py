"""All that is known about the models of timm and transformers: layout, probing and freezing."""

from mlcls.backbone._backbone import Backbone, features_for_head, inner_backbone
from mlcls.backbone._guards import check_adapters
from mlcls.backbone._insertion import insert_fused_attention, inserted_attention
from mlcls.backbone._sizes import SIZE_NOTE, height_and_width
from mlcls.backbone._timm import TimmModel, is_shuffled, to_nchw
from mlcls.backbone._transformers import DOWNLOAD_OPTIONS
from mlcls.backbone.trunks import as_trunk, at_size

__all__ = [
    "DOWNLOAD_OPTIONS",
    "SIZE_NOTE",
    "Backbone",
    "TimmModel",
    "as_trunk",
    "at_size",
    "check_adapters",
    "features_for_head",
    "height_and_width",
    "inner_backbone",
    "insert_fused_attention",
    "inserted_attention",
    "is_shuffled",
    "to_nchw",
]
