"""The tables that keep old pickles loading, on a class made for the purpose."""

import pickle
import sys

from torch import nn

from mlcls import heads
from mlcls.model import _old_pickles


class Layer(nn.Module):
    def __init__(self, names):
        super().__init__()
        for name in names:
            setattr(self, name, nn.Linear(2, 2))


def test_an_old_object_is_upgraded_and_a_new_one_left_alone(monkeypatch):
    old, name = Layer(["first"]), f"{__name__}:Layer"
    added = {"seen": [], "width": lambda layer: layer.first.in_features}
    monkeypatch.setattr(_old_pickles, "_MOVED", {"a_module_that_went": __name__})
    monkeypatch.setattr(_old_pickles, "_ADDED", {name: added})
    monkeypatch.setattr(_old_pickles, "_REPAIRS", {})
    monkeypatch.setitem(sys.modules, "a_module_that_went", None)
    _old_pickles.keep_them_loading()

    data = pickle.dumps(old, 0).replace(__name__.encode(), b"a_module_that_went")
    first, second = pickle.loads(data), pickle.loads(data)
    assert first.width == 2
    assert first.seen == []
    assert first.seen is not second.seen

    first.width = 5
    assert pickle.loads(pickle.dumps(first)).width == 5


def test_old_values_are_no_defaults_of_a_class():
    assert not hasattr(heads.CSRAHead, "unit_weights")
