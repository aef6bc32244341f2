"""What objects need that an earlier release wrote with `torch.save`."""

import sys
from types import ModuleType

from torch import nn

from mlcls import heads, layers, losses, photos, transforms
from mlcls.backbone import probing
from mlcls.backbone._insertion import _attend
from mlcls.heads.registry import Recipe
from mlcls.metrics import rows

# The private modules that pickles name, and where their contents are now.
_MOVED: dict[str, dict[str, object]] = {
    "mlcls._insertion": {"_attend": _attend},
    "mlcls._recipe": {"Recipe": Recipe},
    "mlcls.backbone._probing": {"Removed": probing.Removed},
    "mlcls.heads._registry": {"Recipe": Recipe},
    "mlcls.layers._classifier": {"ClassWiseLinear": layers.ClassWiseLinear},
    "mlcls.layers._cross_attention": {"CrossAttentionLayer": layers.CrossAttention},
    "mlcls.layers._linear": {"WideLinear": nn.Linear},
    "mlcls.metrics._rows": {"Block": rows.Block},
    "mlcls.model._photos": {"ReadPhoto": photos.ReadPhoto},
}

# Attributes that came later, with the values that give the earlier behaviour.
_ADDED: dict[type, dict[str, object]] = {
    heads.ADDGCNHead: {"detach_weight": False},
    heads.CADMHead: {"detach_weight": False},
    heads.CSRAHead: {"detach_weight": False, "unit_weights": True},
    heads.MLADGHead: {"detach_weight": False, "smooth": True},
    heads.MLGCNHead: {"detach_weight": False},
    losses.AsymmetricLoss: {"detach_focus": False},
    losses.AttentionConsistencyLoss: {"distance": "squared", "normalize": False},
    losses.CenterLoss: {"_group_name": None},
    transforms.Scale: {"multiple_of": 1},
}


def keep_module_names() -> None:
    for name, contents in _MOVED.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
    for cls, defaults in _ADDED.items():
        for name, value in defaults.items():
            setattr(cls, name, value)
