"""All that is known about the models of timm and transformers: layout, probing and freezing."""

from mlcls.backbone._backbone import Backbone, inner_backbone
from mlcls.backbone._insertion import insert_fused_attention
from mlcls.backbone._sizes import features_for_head, height_and_width

__all__ = [
    "Backbone",
    "features_for_head",
    "height_and_width",
    "inner_backbone",
    "insert_fused_attention",
]
