"""The papers' building blocks, each usable alone."""

from mlcls.layers.class_attention import ClassAttention, LabelGuidedAttention
from mlcls.layers.classifier import ClassWiseLinear, prior_bias
from mlcls.layers.cross_attention import CrossAttention
from mlcls.layers.fused_attention import FusedAttention
from mlcls.layers.graph_attention import GraphAttention
from mlcls.layers.graph_conv import DynamicGraphConv, GraphConv, StaticGraphConv
from mlcls.layers.interventional_attention import BilinearAttentionPool, InterventionalAttention
from mlcls.layers.label_rules import LabelRules
from mlcls.layers.maps import ClassActivationMap
from mlcls.layers.multi_level_attention import MultiLevelAttention
from mlcls.layers.semantic_attention import SemanticAttention

__all__ = [
    "BilinearAttentionPool",
    "ClassActivationMap",
    "ClassAttention",
    "ClassWiseLinear",
    "CrossAttention",
    "DynamicGraphConv",
    "FusedAttention",
    "GraphAttention",
    "GraphConv",
    "InterventionalAttention",
    "LabelGuidedAttention",
    "LabelRules",
    "MultiLevelAttention",
    "SemanticAttention",
    "StaticGraphConv",
    "prior_bias",
]
