"""What objects need that an earlier release wrote with `torch.save`.

Each kind of change has a table. What they hold goes onto the unpickled object, never on its class.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import replace
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import torch
from torch import nn

from mlcls._checks import checked_class_names
from mlcls.backbone import SIZE_NOTE, Backbone, has_attention, restore_sizes
from mlcls.inference import Decisions
from mlcls.layers import GraphConv
from mlcls.model._old_decisions import judged_as_before
from mlcls.model.classifier import Classifier
from mlcls.photos import Preprocessing

# A "module:name" or a whole "module" that pickles mention, and where it is now.
_MOVED = {
    "mlcls._insertion:_attend": "mlcls.backbone.insertion:_attend",
    "mlcls._recipe:Recipe": "mlcls.heads.registry:Recipe",
    "mlcls.backbone._backbone": "mlcls.backbone.backbone",
    "mlcls.backbone._insertion": "mlcls.backbone.insertion",
    "mlcls.backbone._sizes:SizesSeen": "types:SimpleNamespace",
    "mlcls.backbone.mending": "mlcls.backbone._mending",
    "mlcls.backbone.probing": "mlcls.backbone._probing",
    "mlcls.cam._cam": "mlcls.cam.cam",
    "mlcls.heads._label_gcn:LabelGCN": "mlcls.heads.ml_gcn:LabelGCN",
    "mlcls.heads._registry:Recipe": "mlcls.heads.registry:Recipe",
    "mlcls.inference._encoding": "mlcls.inference.encoding",
    "mlcls.inference._fingerprint:Fingerprint": "mlcls.model._old_decisions:Mark",
    "mlcls.labels._label_table": "mlcls.labels.label_table",
    "mlcls.layers._classifier:ClassWiseLinear": "mlcls.layers:ClassWiseLinear",
    "mlcls.layers._cross_attention:CrossAttentionLayer": "mlcls.layers:CrossAttention",
    "mlcls.layers._linear:WideLinear": "torch.nn:Linear",
    "mlcls.layers.class_activation_map": "mlcls.layers.maps",
    "mlcls.metrics.rows": "mlcls.metrics._rows",
    "mlcls.model._classifier": "mlcls.model.classifier",
    "mlcls.model._photos:ReadPhoto": "mlcls.photos:ReadPhoto",
    "mlcls.model:_LogitsOnly": "mlcls.model._wrappers:LogitsOnly",
}

# Attributes that came later, with the values that give the earlier behaviour. A function is called
# with the unpickled object to make the value.
_ADDED: dict[str, dict[str, object]] = {
    "mlcls.backbone:Backbone": {
        "embedding": False,
        "text_space": False,
        "_is_timm": True,
        "_trainable": None,
        "_may_freeze": True,
        "_is_transformer": lambda backbone: has_attention(backbone.model),
        "out_indices": None,
    },
    "mlcls.heads:ADDGCNHead": {"detach_weight": False, "gated": False},
    "mlcls.heads:CADMHead": {"detach_weight": False},
    "mlcls.heads:CSRAHead": {"detach_weight": False, "unit_weights": True},
    "mlcls.heads:MLADGHead": {"detach_weight": False, "smooth": True, "map_logits": True},
    "mlcls.heads:MLGCNHead": {"detach_weight": False},
    "mlcls.losses:AsymmetricLoss": {"detach_focus": False},
    "mlcls.losses:AttentionConsistencyLoss": {"distance": "squared", "normalize": False},
    "mlcls.losses:CenterLoss": {"_group_name": None},
    "mlcls.losses:LabelCorrelationLoss": {"balanced": False},
    "mlcls.metrics:Report": {"intervals": {}},
    "mlcls.model._wrappers:LogitsOnly": {"spares_maps": False},
    "mlcls.photos:ReadPhoto": {"value_range": None},
    "mlcls.transforms:Scale": {"multiple_of": 1},
}


def _repair_backbone(backbone: Backbone) -> None:
    state = vars(backbone)
    if "_preprocessing" not in state:
        loose = [state.pop(name) for name in ("input_size", "mean", "std")]
        state["_preprocessing"] = Preprocessing(*loose, **state.pop("resizing"))
    if "_size_is_stated" in state:
        return
    vars(backbone.model)["_is_random"] = False
    device = next(backbone.parameters()).device
    backbone.register_buffer(SIZE_NOTE, torch.zeros(3, dtype=torch.int64, device=device))
    backbone._size_is_stated, sizes = True, None
    if (seen := state.pop("_sizes_seen", None)) and not seen.chosen:
        # Release 0.3 adopted the one size of training or else of passes without gradients.
        passes = [*seen.eager, *(v for key, v in vars(seen).items() if "compiled" in key and v)]
        own, trained = backbone.input_size, {size for training, size in passes if training}
        cached = {size for _, size in passes}
        sizes = sorted(trained or (set() if own[1:] in cached else cached))
        if len(sizes) == 1:
            with suppress(ValueError):  # past the limit
                backbone.input_size = (own[0], sizes[0][0], sizes[0][1])
    restore_sizes(backbone, sizes)


def _repair_classifier(model: Classifier) -> None:
    state = vars(model)
    names, cuts, fit = (state.pop(n, None) for n in ("class_names", "_thresholds", "calibration"))
    single_label = bool(state.pop("single_label", False))
    if hasattr(model, "rules"):
        return
    model.rules = nn.Identity()
    if old := state.get("_decisions"):
        names, holding = old.class_names, judged_as_before(old.tuned_on, model)
    else:
        old = Decisions(None, cuts, fit, single_label)
        holding = old.tuned
    names = None if names is None else tuple(checked_class_names(names))
    model._decisions = replace(old, class_names=names, tuned_on={}).declared_for(model, holding)


def _repair_label_gcn(network: nn.Module) -> None:
    for name, linear in [*network.named_children()]:
        if isinstance(linear, nn.Linear):
            with torch.device("meta"):
                layer = GraphConv(linear.in_features, linear.out_features).train(linear.training)
            layer.weight = linear.get_parameter("weight")
            setattr(network, name, layer)


# Whatever the tables cannot say. These run last, on every copy too, and leave new objects alone.
_REPAIRS: dict[str, Callable[[Any], None]] = {
    "mlcls.backbone:Backbone": _repair_backbone,
    "mlcls.heads.ml_gcn:LabelGCN": _repair_label_gcn,
    "mlcls.model.classifier:Classifier": _repair_classifier,
}


def keep_them_loading() -> None:
    for old, new in _MOVED.items():
        module, _, name = old.partition(":")
        if name:
            setattr(sys.modules.setdefault(module, ModuleType(module)), name, resolve_name(new))
        else:
            sys.modules[module] = resolve_name(new)
    for name in {*_ADDED, *_REPAIRS}:
        _upgrade_when_unpickled(name)


def _upgrade_when_unpickled(name: str) -> None:
    cls = resolve_name(name)
    own = vars(cls).get("__setstate__")

    def set_state(instance: Any, state: dict[str, Any]) -> None:
        if own:
            own(instance, state)
        else:
            getattr(super(cls, instance), "__setstate__", vars(instance).update)(state)
        _upgrade(instance, name)

    cls.__setstate__ = set_state


def _upgrade(instance: object, name: str) -> None:
    state = vars(instance)
    stores = [state, *(state.get(kind, {}) for kind in ("_parameters", "_buffers", "_modules"))]
    for key, value in _ADDED.get(name, {}).items():
        if not any(key in store for store in stores):
            assign = setattr if isinstance(instance, nn.Module) else object.__setattr__
            assign(instance, key, value(instance) if callable(value) else copy(value))
    if name in _REPAIRS:
        _REPAIRS[name](instance)
