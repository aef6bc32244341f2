"""Keeping a model's `Decisions` true to it: what may be set, and what may be applied."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mlcls._checks import check_shape, checked_class_names
from mlcls._precision import at_least_float32
from mlcls.backbone import preprocessing_of
from mlcls.heads.text_match import source_of
from mlcls.inference import Decisions, rules_of
from mlcls.layers import LabelRules
from mlcls.metrics import calibrate, check_unit, tune_thresholds
from mlcls.metrics.cuts import per_class_thresholds
from mlcls.model._transfer import as_words, count_classes
from mlcls.model._wrappers import uncompiled


def changed(decisions: Decisions, model: nn.Module, changes: dict[str, Any]) -> Decisions:
    """With these values from a user. The others may be stale, and even of another length."""
    head, rules, old = model.get_submodule("head"), rules_of(model), decisions.class_names
    count = count_classes(head)
    if (names := changes.get("class_names")) is not None:
        names = changes["class_names"] = tuple(checked_class_names(names, count, to_look_up=True))
        _check_only_renames(head, old, names)
    if changes.get("thresholds") is not None:
        changes["thresholds"] = _as_thresholds(changes["thresholds"], count)
    Decisions(**changes).check(count)
    decisions = replace(decisions, **changes)
    if any(value is not None and value is not False for value in changes.values()):
        replace(decisions, rules=rules).check_kind()
    if changes.get("single_label"):
        check_tiles(tiles_of(model), single_label=True)
    if (
        names
        and rules
        and len(rules.class_names) == len(names)
        and old in (None, rules.class_names)
    ):
        model.rules = renamed = copy(rules)  # Another model may share them.
        renamed.class_names = names
    return decisions.declared_for(model, list(changes))


def current(decisions: Decisions, model: nn.Module) -> Decisions:
    """The same decisions with the model's rules, if they still hold for it."""
    holding = decisions.holding_for(model)
    if stale := [name for name in decisions.tuned if name not in holding]:
        raise ValueError(
            f"the model's {' and '.join(stale)} predate a change of its weights, head, "
            "preprocessing, tiles or rules, and would give wrong labels; call "
            "model.tune_decisions(logits, targets) with fresh validation logits. If they do still "
            "hold, as after merging adapters, set them again; to go without, set them to None"
        )
    check_tiles(tiles_of(model), decisions.single_label)
    decisions = replace(decisions, rules=rules_on_cpu(decisions, model))
    decisions.check(count_classes(model.get_submodule("head")))
    return decisions


def rules_on_cpu(decisions: Decisions, model: nn.Module) -> LabelRules | None:
    if (rules := rules_of(model)) is None:
        return None
    kind = Decisions(decisions.class_names, single_label=decisions.single_label, rules=rules)
    kind.check(count_classes(model.get_submodule("head")))
    return copy(rules).cpu()


def tuned(
    decisions: Decisions,
    model: nn.Module,
    logits: Tensor,
    targets: Tensor,
    ignore_index: int | None,
    **goal: Any,
) -> Decisions:
    """With thresholds and a calibration from validation logits."""
    if isinstance(logits, Tensor) and logits.ndim == 2:
        read = ~logits.isnan().all(dim=1).cpu()  # Skipping an image gives a whole row of NaN.
        if read.any() and not read.all() and len(targets) == len(logits):
            logits, targets = logits[read], torch.as_tensor(targets)[read]
    logits = torch.as_tensor(logits).detach()
    check_unit([logits], "scores", "pass the model's logits from predict_logits, then the targets")
    if rules := rules_on_cpu(decisions, model):
        _check_ruled(logits, rules)
        # Not −1, which without an `ignore_index` must stay an error.
        ignore_index = -100 if ignore_index is None else ignore_index
        targets = rules.complete(torch.as_tensor(targets).cpu(), ignore_index=ignore_index)
    shared: dict[str, Any] = {"ignore_index": ignore_index, "class_names": decisions.class_names}
    found = {
        "thresholds": tune_thresholds(logits, targets, **goal, **shared),
        "calibration": calibrate(logits, targets, **shared),
    }
    return changed(decisions, model, found)


def tiles_of(model: nn.Module) -> int:
    preprocessing = preprocessing_of(model.get_submodule("backbone"))
    return preprocessing.tiles if preprocessing else 1


def check_tiles(tiles: int, single_label: bool) -> None:
    if single_label and tiles != 1:
        raise ValueError(
            f"expected tiles=1 on a single-label model, got {tiles!r}: a label of a window is one "
            "of the image only where an image may have several"
        )


def _as_thresholds(given: Any, count: int | None) -> Tensor:
    values = at_least_float32(torch.as_tensor(given, device="cpu").detach()).clone()
    check_shape("thresholds", values, count or "K", hint="pass one logit for each class")
    per_class_thresholds(given, len(values), None)  # which refuses probabilities
    return values


def _check_ruled(logits: Tensor, rules: LabelRules) -> None:
    """The head's own logits, as from cached features, would give thresholds for other numbers."""
    check_shape("logits", logits, "N", len(rules.class_names))
    implications, groups = rules.indexed
    sums = (logits[:, group].float().sigmoid().sum(dim=1) for group in groups)
    if any((logits[:, k] > logits[:, parent]).any() for k, parent in implications) or any(
        ((total - 1).abs() > 0.02).any() for total in sums
    ):
        raise ValueError(
            "expected logits that have passed the model's rules once, got some that break them; "
            "pass what predict_logits gives, or model.rules(logits) for those of the head"
        )


def _check_only_renames(head: nn.Module, old: Sequence[str] | None, new: Sequence[str]) -> None:
    if not old or len(old) != len(new):
        return
    known = set(old)
    replaced = [(before, name) for before, name in zip(old, new, strict=True) if before != name]
    if any(name in known for _, name in replaced):
        raise ValueError(
            "expected the model's classes in their own order, but these names would land on other "
            "classes' weights; to reorder them, save the model and call from_pretrained(folder, "
            "class_names=...). If the old names were wrong, first set class_names to None"
        )
    if source_of(uncompiled(head)) and any(as_words(a) != as_words(b) for a, b in replaced):
        raise ValueError(
            "expected the names that text_match has read, since it would go on looking for those; "
            "for new classes, save the model and call from_pretrained(folder, class_names=...). To "
            "show the same classes under other names, first set class_names to None"
        )
