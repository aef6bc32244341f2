"""What objects need that an earlier release wrote with `torch.save`."""

import sys
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from torch import nn

from mlcls import heads, losses, metrics, photos, transforms
from mlcls.backbone import Backbone
from mlcls.backbone.saving import restore_sizes
from mlcls.inference import Decisions
from mlcls.model._classifier import Classifier
from mlcls.model._wrappers import LogitsOnly
from mlcls.photos import Preprocessing

# The private names in pickles, and where those things are now.
_MOVED = {
    "mlcls._insertion:_attend": "mlcls.backbone._insertion:_attend",
    "mlcls._recipe:Recipe": "mlcls.heads.registry:Recipe",
    "mlcls.backbone._probing:Removed": "mlcls.backbone.probing:Removed",
    "mlcls.heads._registry:Recipe": "mlcls.heads.registry:Recipe",
    "mlcls.layers._classifier:ClassWiseLinear": "mlcls.layers:ClassWiseLinear",
    "mlcls.layers._cross_attention:CrossAttentionLayer": "mlcls.layers:CrossAttention",
    "mlcls.layers._linear:WideLinear": "torch.nn:Linear",
    "mlcls.metrics._rows:Block": "mlcls.metrics.rows:Block",
    "mlcls.model:_LogitsOnly": "mlcls.model._wrappers:LogitsOnly",
    "mlcls.model._photos:ReadPhoto": "mlcls.photos:ReadPhoto",
}

# Attributes that came later, with the values that give the earlier behaviour.
_ADDED: dict[type, dict[str, object]] = {
    Backbone: {"embedding": False, "text_space": False, "_is_timm": True, "_trainable": None},
    LogitsOnly: {"spares_maps": False},
    heads.ADDGCNHead: {"detach_weight": False, "gated": False},
    heads.CADMHead: {"detach_weight": False},
    heads.CSRAHead: {"detach_weight": False, "unit_weights": True},
    heads.MLADGHead: {"detach_weight": False, "smooth": True, "map_logits": True},
    heads.MLGCNHead: {"detach_weight": False},
    losses.AsymmetricLoss: {"detach_focus": False},
    losses.AttentionConsistencyLoss: {"distance": "squared", "normalize": False},
    losses.CenterLoss: {"_group_name": None},
    losses.LabelCorrelationLoss: {"balanced": False},
    metrics.Report: {"intervals": {}},
    photos.ReadPhoto: {"value_range": None},
    transforms.Scale: {"multiple_of": 1},
}


def _restore_backbone(backbone: Backbone, state: dict[str, Any]) -> None:
    if "_preprocessing" not in state:
        loose = [state.pop(name) for name in ("input_size", "mean", "std")]
        state["_preprocessing"] = Preprocessing(*loose, **state.pop("resizing"))
    nn.Module.__setstate__(backbone, state)
    if "_sizes_seen" not in state:
        restore_sizes(backbone, None)


def _restore_classifier(model: Classifier, state: dict[str, Any]) -> None:
    names, cuts, fit = (state.pop(n, None) for n in ("class_names", "_thresholds", "calibration"))
    single_label = bool(state.pop("single_label", False))
    nn.Module.__setstate__(model, state)
    if "_decisions" not in state:
        decisions = Decisions(names, cuts, fit, single_label)
        model._decisions = decisions.declared_for(LogitsOnly(model), model.backbone)


def keep_them_loading() -> None:
    for old, new in _MOVED.items():
        module, name = old.split(":")
        setattr(sys.modules.setdefault(module, ModuleType(module)), name, resolve_name(new))
    restorers: dict[type, dict[str, object]] = {
        Backbone: {"__setstate__": _restore_backbone},
        Classifier: {"__setstate__": _restore_classifier},
    }
    for cls, attributes in (*_ADDED.items(), *restorers.items()):
        for name, value in attributes.items():
            setattr(cls, name, value)
