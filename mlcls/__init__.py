"""Heads, losses and metrics for multi-label and fine-grained image classification."""

from mlcls import convert, heads, labels, layers, losses, metrics, plot, transforms
from mlcls.backbone import Backbone
from mlcls.cam import CAM
from mlcls.heads import create_head, list_heads
from mlcls.model import Classifier, create_model, insert_fused_attention

__version__ = "0.1.0"
from mlcls import localize

__all__ = [
    "CAM",
    "Backbone",
    "Classifier",
    "convert",
    "create_head",
    "create_model",
    "heads",
    "insert_fused_attention",
    "labels",
    "layers",
    "list_heads",
    "localize",
    "losses",
    "metrics",
    "plot",
    "transforms",
]
