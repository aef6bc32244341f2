"""A trained model for another image size, other classes or other options."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from mlcls._checks import checked_class_names, repeated
from mlcls.backbone import Backbone, height_and_width
from mlcls.backbone.saving import reshaped_backbone
from mlcls.heads import select_classes
from mlcls.heads.registry import Recipe, create_head, recipe_of, registration
from mlcls.heads.text_match import changes_for_names, source_of
from mlcls.inference import Decisions
from mlcls.model._wrappers import LogitsOnly, uncompiled

_CALLER = 4  # of from_pretrained, behind its decorator


def count_classes(head: nn.Module) -> int | None:
    recipe = recipe_of(uncompiled(head))
    return getattr(head, "num_classes", recipe and recipe.num_classes)


def resized(trunk: nn.Module, img_size: int | tuple[int, int]) -> Backbone:
    if type(trunk) is not Backbone:
        raise ValueError(
            f"expected img_size for a Backbone only, got a {type(trunk).__name__}; "
            "resize it yourself"
        )
    if height_and_width(img_size) == trunk.input_size[1:]:
        trunk.input_size = trunk.input_size  # which states it
        return trunk
    with torch.random.fork_rng(devices=[]):
        reads = {key: getattr(trunk, key) for key in ("num_stages", "embedding", "text_space")}
        return reshaped_backbone(trunk, img_size, **reads)


def adapt(
    model: nn.Module,
    decisions: Decisions,
    num_classes: int | None,
    class_names: Iterable[str] | None,
    changes: dict[str, Any],
    download: dict[str, Any],
) -> Decisions:
    """Give the model's head these classes and options, and return the decisions that are left."""
    trunk, head = model.get_submodule("backbone"), model.get_submodule("head")
    count, old, names = count_classes(head), decisions.class_names, None
    if class_names is not None:
        names = tuple(checked_class_names(class_names, num_classes, to_look_up=True))
    count = count or (old and len(old)) or num_classes or len(names or ())
    unmoved: list[int | None] = list(range(count))
    rows = unmoved if num_classes in (None, count) else [None] * (num_classes or count)
    by_name = source_of(head) is not None
    if names is not None:
        rows = matched_rows(old or [""] * count, names, may_rename=not by_name)
        if num_classes == count and old and rows == unmoved and not set(old) & set(names):
            warnings.warn(
                f"the saved model has {count} classes too, so its trained classes are only "
                "renamed. For new classes, call create_model(model.backbone, ...); to rename them "
                "without this warning, leave out num_classes",
                stacklevel=_CALLER,
            )
    if by_name:
        changes = changes_for_names(
            head, names or (old if rows == unmoved else None), rows, changes, download
        )
    if rows == unmoved and not changes:
        return replace(decisions, class_names=names or old)

    if set(rows) == {None}:
        model.head = (
            select_classes(head, rows, **changes)
            if by_name
            else _for_new_classes(head, len(rows), changes)
        )
        decisions = Decisions(single_label=decisions.single_label)
    else:
        classify = LogitsOnly(model)
        holding = list(decisions.holding_for(classify, trunk))
        decisions = replace(decisions, tuned_on={}).declared_for(classify, trunk, holding)
        model.head = select_classes(head, rows, **changes)
        # Whether a new graph or option has moved the old classes' logits is found out later.
        decisions = decisions.for_classes(rows)
        if set(rows) == set(unmoved) and not changes:
            decisions = decisions.declared_for(classify, trunk, holding)
    if "maps_have_offset" in vars(head):
        vars(model.head)["maps_have_offset"] = head.maps_have_offset
    return replace(decisions, class_names=names or (old if rows == unmoved else None))


def matched_rows(
    old: Sequence[str], new: Sequence[str], may_rename: bool = True
) -> list[int | None]:
    """For each new name, the trained class that it stands for, or None for a new class.

    If `may_rename`, a list of the same length whose shared names stay in place renames the others.
    """
    exact = {name: row for row, name in enumerate(old)}
    # Otherwise ["Dog", "Cat"] would pass as new names for ["cat", "dog"].
    left = {_as_words(name): row for name, row in exact.items() if name not in new}
    rows = [exact[name] if name in exact else left.pop(_as_words(name), None) for name in new]
    in_place = (row is None or old[row] == old[place] for place, row in enumerate(rows))
    if may_rename and len(old) == len(new) and all(in_place):
        return list(range(len(old)))
    if ambiguous := set(repeated(old)) & set(new):
        raise ValueError(
            f"expected to match classes by name, but the model has {sorted(ambiguous)} more than "
            "once; first give them distinct names, in their saved order"
        )
    return rows


def check_same_names(head: nn.Module, old: Sequence[str] | None, new: Sequence[str]) -> None:
    if old and source_of(uncompiled(head)) and None in matched_rows(old, new, may_rename=False):
        raise ValueError(
            "expected the names that text_match has read, since it would go on looking for those; "
            "for new tags, save the model and call from_pretrained(folder, class_names=...). To "
            "show the same tags under other names, first set class_names to None"
        )


def _as_words(name: str) -> tuple[str, ...]:
    return tuple(name.casefold().replace("_", " ").replace("-", " ").split())


def _for_new_classes(head: nn.Module, num_classes: int, changes: dict[str, Any]) -> nn.Module:
    """The layers whose shapes depend on the number of classes start afresh."""
    if (recipe := recipe_of(head)) is None:
        raise ValueError(
            f"expected a registered head to give other classes or options, got a "
            f"{type(head).__name__}; load the model as it is, and replace its head"
        )
    kind = registration(recipe.name)
    if kind.backbone_options(recipe.options | changes) != kind.backbone_options(recipe.options):
        raise ValueError(
            f"expected options that fit the saved backbone, but {', '.join(changes)} would change "
            "what the head reads; load the model and call create_model(model.backbone, ...)"
        )
    options = _without_old_classes(recipe, changes)
    adapted = create_head(recipe.name, recipe.in_channels, num_classes, **options)
    trained, fresh = head.state_dict(), adapted.state_dict()
    renewed = {key for key in fresh if key not in trained or trained[key].shape != fresh[key].shape}
    # Whole layers, since a weight can keep its shape by chance while its bias does not.
    weights = {key for module in (head, adapted) for key, _ in module.named_parameters()}
    layers = {_layer(key) for key in weights & (renewed | trained.keys() - fresh.keys())}
    kept = {key: trained[key] for key in fresh.keys() - renewed if _layer(key) not in layers}
    adapted.to(next(head.parameters(), torch.empty(0))).load_state_dict(kept, strict=False)
    return adapted


def _without_old_classes(recipe: Recipe, changes: dict[str, Any]) -> dict[str, Any]:
    stale = [
        key
        for key, value in recipe.options.items()
        if key in registration(recipe.name).per_class
        and key not in changes
        and (value.ndim if isinstance(value, Tensor) else isinstance(value, list | tuple | dict))
    ]
    if stale:
        warnings.warn(
            f"left out the saved {', '.join(stale)} of the old classes, so the head now uses its "
            "defaults; give from_pretrained new values, or None if that is meant",
            stacklevel=_CALLER + 2,
        )
    return {key: value for key, value in recipe.options.items() if key not in stale} | changes


def _layer(key: str) -> str:
    return key.rpartition(".")[0]
