"""All that is known about the models of timm and transformers: layout, probing and freezing."""

from mlcls.backbone._backbone import Backbone, inner_backbone
from mlcls.backbone._insertion import insert_fused_attention

__all__ = ["Backbone", "inner_backbone", "insert_fused_attention"]
