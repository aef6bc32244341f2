"""A trained model for another image size, other classes or other options."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor, nn

from mlcls._checks import checked_class_names, repeated
from mlcls.backbone import Backbone, height_and_width, reshaped_backbone
from mlcls.heads import select_classes
from mlcls.heads.registry import Recipe, create_head, recipe_of, registration
from mlcls.heads.text_match import changes_for_names, source_of
from mlcls.inference import Decisions, rules_of
from mlcls.layers.label_rules import Implies, LabelRules, OneOf
from mlcls.model._wrappers import uncompiled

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
    options: dict[str, Any],
    download: dict[str, Any],
) -> Decisions:
    """Give the model these classes and head options, and return the decisions that are left."""
    head, rules = model.get_submodule("head"), rules_of(model)
    count, old, names = count_classes(head), decisions.class_names, None
    if class_names is not None:
        names = tuple(checked_class_names(class_names, num_classes, to_look_up=True))
    count = count or (old and len(old)) or num_classes or len(names or ())
    rows = unmoved = list[int | None](range(count))
    if names and old:
        rows = matched_rows(old, names)
    elif (wanted := len(names or ()) or num_classes or count) != count:
        rows = [None] * wanted
    names, changes = names or (old if rows == unmoved else None), options
    if by_name := source_of(head) is not None:
        changes = changes_for_names(head, names, rows, options, download)
    if rows == unmoved and not changes:
        if rules and names:
            rules.class_names = names
        return replace(decisions, class_names=names)

    if set(rows) == {None}:
        renew = select_classes if by_name else _for_new_classes
        model.head, model.rules = renew(head, rows, **changes), nn.Identity()
        decisions = Decisions(single_label=decisions.single_label)
    else:
        holding = decisions.holding_for(model)
        model.head = selected = select_classes(head, rows, **changes)
        if holding and not _keeps_its_logits(head, selected, rows, options, changes):
            holding = []
        if rules and old and names:
            model.rules = _rules_that_remain(rules, names)
            ruled = {k for part in rules.indexed for classes in part for k in classes}
            holding = holding if ruled <= set(rows) else []
        decisions = decisions.for_classes(rows).declared_for(model, holding)
    if "maps_have_offset" in vars(head):
        vars(model.head)["maps_have_offset"] = head.maps_have_offset
    return replace(decisions, class_names=names)


def matched_rows(old: Sequence[str], new: Sequence[str]) -> list[int | None]:
    """For each name, the saved class of that name, or None for a new class."""
    saved, wanted = {name: row for row, name in enumerate(old)}, set(new)
    if ambiguous := wanted.intersection(repeated(old)):
        raise ValueError(
            f"expected to match classes by name, but the model has {sorted(ambiguous)} more than "
            "once; load it as it is, and set model.class_names to distinct names"
        )
    dropped = {as_words(name): name for name in old if name not in wanted}
    for name in new if dropped else ():
        if name not in saved and as_words(name) in dropped:
            warnings.warn(
                f"{name!r} is a new, untrained class, and the saved {dropped[as_words(name)]!r} is "
                "left out; to rename a class, load the model as it is and set model.class_names",
                stacklevel=_CALLER + 1,
            )
            break
    return [saved.get(name) for name in new]


def as_words(name: str) -> tuple[str, ...]:
    return tuple(name.casefold().replace("_", " ").replace("-", " ").split())


def rules_for(
    names: Sequence[str] | None, implies: Implies | None, one_of: OneOf | None
) -> nn.Module:
    """The module `model.rules`, which passes logits on as they are if there is no rule."""
    if not implies and not one_of:
        return nn.Identity()
    if names is None:
        raise ValueError("expected class_names, since implies and one_of name classes, got none")
    return LabelRules(names, implies=implies, one_of=one_of)


def restated_rules(
    model: nn.Module, names: Sequence[str] | None, implies: Implies | None, one_of: OneOf | None
) -> nn.Module:
    if rules := rules_of(model):
        implies = rules.implies if implies is None else implies
        one_of = rules.one_of if one_of is None else one_of
    return rules_for(names, implies, one_of)


def _rules_that_remain(rules: LabelRules, names: Sequence[str]) -> nn.Module:
    """A chain still leads past a class that is gone, but its group may now have no true member."""
    kept, stated = set(names), rules.implies
    reached: dict[str, set[str]] = {}
    for name in TopologicalSorter(stated).static_order():
        parents = ({p} if p in kept else reached[p] for p in stated.get(name, ()))
        reached[name] = set[str]().union(*parents)
    if broken := [
        group for group in rules.one_of if 0 < len(kept.intersection(group)) < len(group)
    ]:
        warnings.warn(
            f"left out the groups {broken} of one_of, since they lost a class; if exactly one of "
            "the others holds, state that with one_of=",
            stacklevel=_CALLER + 1,
        )
    implies = {name: parents for name, parents in reached.items() if parents and name in kept}
    return rules_for(names, implies, [group for group in rules.one_of if kept.issuperset(group)])


def _keeps_its_logits(
    old: nn.Module,
    new: nn.Module,
    rows: Sequence[int | None],
    options: dict[str, Any],
    changes: dict[str, Any],
) -> bool:
    """Whether the classes that stay score as before, by what the heads state of themselves."""
    kept = {place: row for place, row in enumerate(rows) if row is not None}
    reordered = len(kept) == len(rows) == count_classes(old)
    # Not inherited, since a subclass may add a graph.
    if not reordered and not vars(type(old)).get("independent_classes"):
        return False
    if not changes:
        return True
    with torch.random.fork_rng(devices=[]):
        heads = select_classes(old, list(kept.values())), select_classes(new, list(kept))
    before, after = (vars(head)["_recipe"].options for head in heads)
    tensors = zip(*(head.state_dict().values() for head in heads), strict=True)
    return all(torch.equal(*pair) for pair in tensors) and all(
        isinstance(after.get(key), Tensor) or before.get(key) == after.get(key) for key in options
    )


def _for_new_classes(head: nn.Module, rows: Sequence[int | None], **changes: Any) -> nn.Module:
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
    adapted = create_head(recipe.name, recipe.in_channels, len(rows), **options)
    trained, fresh = head.state_dict(), adapted.state_dict()
    others = [trained]
    if len(rows) == recipe.num_classes:  # Then only another number shows what depends on it.
        plain = {key: value for key, value in options.items() if key not in kind.per_class}
        others += [
            create_head(recipe.name, recipe.in_channels, len(rows) + 1, **plain).state_dict()
        ]
    renewed = {
        key
        for key in fresh
        if any(key not in other or other[key].shape != fresh[key].shape for other in others)
    }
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
