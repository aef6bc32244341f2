"""The tables that keep old pickles loading, on a class made for the purpose."""

import pickle
import sys

from torch import nn
from torch.testing import assert_close

from mlcls import heads
from mlcls.model import _old_pickles


class Layer(nn.Module):
    def __init__(self, names):
        super().__init__()
        for name in names:
            setattr(self, name, nn.Linear(2, 2))


def test_an_old_object_is_upgraded_and_a_new_one_left_alone(monkeypatch):
    old, name = Layer(["before", "gone", "kept"]), f"{__name__}:Layer"
    added = {"seen": [], "width": lambda layer: layer.after.in_features}
    monkeypatch.setattr(_old_pickles, "_MOVED", {"a_module_that_went": __name__})
    monkeypatch.setattr(_old_pickles, "_ADDED", {name: added})
    monkeypatch.setattr(_old_pickles, "_RENAMED", {name: {"before": "after", "gone": None}})
    monkeypatch.setattr(_old_pickles, "_REPAIRS", {})
    monkeypatch.setitem(sys.modules, "a_module_that_went", None)
    _old_pickles.keep_them_loading()

    data = pickle.dumps(old, 0).replace(__name__.encode(), b"a_module_that_went")
    first, second = pickle.loads(data), pickle.loads(data)
    assert [name for name, _ in first.named_children()] == ["after", "kept"]
    assert first.width == 2
    assert first.seen == []
    assert first.seen is not second.seen

    new = nn.Sequential(Layer(["after", "kept"]))
    new.load_state_dict(nn.Sequential(old).state_dict())
    assert_close(new[0].after.weight, old.before.weight)
    new[0].width = 5
    assert pickle.loads(pickle.dumps(new))[0].width == 5


def test_old_values_are_no_defaults_of_a_class():
    assert not hasattr(heads.CSRAHead, "unit_weights")
