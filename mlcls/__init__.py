"""Heads, losses and metrics for multi-label and fine-grained image classification."""

from mlcls import (
    convert,
    heads,
    labels,
    layers,
    localize,
    losses,
    metrics,
    plot,
    testing,
    transforms,
)
from mlcls.backbone import Backbone
from mlcls.cam import CAM
from mlcls.heads import create_head, list_heads, register_head
from mlcls.model import Classifier, create_model, insert_fused_attention

__version__ = "0.4.0"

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
    "register_head",
    "testing",
    "transforms",
]
