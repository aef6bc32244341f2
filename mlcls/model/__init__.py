"""A backbone joined to a head: building, transfer, and a front for inference and storage."""

from mlcls.backbone import insert_fused_attention
from mlcls.model import _old_pickles
from mlcls.model.classifier import Classifier
from mlcls.model.factory import create_model

__all__ = ["Classifier", "create_model", "insert_fused_attention"]

_old_pickles.keep_them_loading()
