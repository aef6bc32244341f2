"""A backbone joined to a head: building, saving, transfer and prediction."""

from mlcls.backbone import insert_fused_attention
from mlcls.model import _old_pickles
from mlcls.model._classifier import Classifier
from mlcls.model._factory import create_model
from mlcls.model._wrappers import LogitsOnly as _LogitsOnly  # noqa: F401 (named by old pickles)

__all__ = ["Classifier", "create_model", "insert_fused_attention"]

_old_pickles.keep_module_names()
