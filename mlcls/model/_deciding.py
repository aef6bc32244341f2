"""Keeping a model's `Decisions` true to it: what may be set, and what may be applied."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, checked_class_names
from mlcls._precision import at_least_float32
from mlcls.inference import Decisions
from mlcls.model._transfer import check_same_names, count_classes, matched_rows
from mlcls.model._wrappers import LogitsOnly


def changed(decisions: Decisions, model: nn.Module, changes: dict[str, Any]) -> Decisions:
    """With these values from a user. The others may be stale, and even of another length."""
    count = count_classes(model.get_submodule("head"))
    if changes.get("class_names") is not None:
        changes["class_names"] = checked_class_names(changes["class_names"], count, to_look_up=True)
        _check_only_renames(decisions.class_names, changes["class_names"])
        check_same_names(model.get_submodule("head"), decisions.class_names, changes["class_names"])
    if changes.get("thresholds") is not None:
        changes["thresholds"] = _as_thresholds(changes["thresholds"], count)
    Decisions(**changes).check(count)
    decisions = replace(decisions, **changes)
    if any(value is not None and value is not False for value in changes.values()):
        decisions.check_rule()
    return decisions.declared_for(LogitsOnly(model), model.get_submodule("backbone"), list(changes))


def current(decisions: Decisions, model: nn.Module) -> Decisions:
    """The same decisions, if they still hold for this model."""
    holding = decisions.holding_for(LogitsOnly(model), model.get_submodule("backbone"))
    if stale := [name for name in decisions.tuned if name not in holding]:
        raise ValueError(
            f"the model's {' and '.join(stale)} predate a change of its weights, image size or "
            "head, and would give wrong labels; call model.tune_decisions(logits, targets) with "
            "fresh validation logits. If they do still hold, set them again; to go without, set "
            "them to None"
        )
    decisions.check(count_classes(model.get_submodule("head")))
    return replace(decisions, tuned_on=holding)


def check_are_logits(logits: Tensor) -> None:
    if hasattr(logits, "min") and len(logits) and logits.min() >= 0 and logits.max() <= 1:
        raise ValueError(
            "expected the model's logits, got scores that all lie in [0, 1], as probabilities and "
            "targets do; pass what predict_logits gives, and then the targets"
        )


def _as_thresholds(given: object, count: int | None) -> Tensor:
    values = at_least_float32(torch.as_tensor(given, device="cpu").detach()).clone()
    check_shape("thresholds", values, count or "K", hint="pass one logit for each class")
    finite = values[values.isfinite()]
    if not isinstance(given, Tensor) and len(finite) and ((finite > 0) & (finite < 1)).all():
        raise ValueError(
            "expected thresholds to be logits, got numbers that all lie in (0, 1), as "
            "probabilities do; convert those with torch.tensor(values).logit(), or pass a tensor "
            "if logits are meant"
        )
    return values


def _check_only_renames(old: tuple[str, ...] | None, new: list[str]) -> None:
    if old and len(old) == len(new) and matched_rows(old, new) != list(range(len(old))):
        raise ValueError(
            "expected the model's classes in their own order, but these names would land on other "
            "classes' weights; to reorder them, save the model and call from_pretrained(folder, "
            "class_names=...). If the old names were wrong, first set class_names to None"
        )
