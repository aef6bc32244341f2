"""The private modules that a whole model names if release 0.1 wrote it with `torch.save`."""

import sys
from types import ModuleType

from torch import nn

from mlcls.backbone._insertion import _attend
from mlcls.heads._registry import Recipe
from mlcls.layers import ClassWiseLinear, CrossAttention

_MOVED: dict[str, dict[str, object]] = {
    "mlcls._insertion": {"_attend": _attend},
    "mlcls._recipe": {"Recipe": Recipe},
    "mlcls.layers._classifier": {"ClassWiseLinear": ClassWiseLinear},
    "mlcls.layers._cross_attention": {"CrossAttentionLayer": CrossAttention},
    "mlcls.layers._linear": {"WideLinear": nn.Linear},
}


def keep_module_names() -> None:
    for name, contents in _MOVED.items():
        vars(sys.modules.setdefault(name, ModuleType(name))).update(contents)
