"""A trained head for the same classes in another order, or for more or fewer of them."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mlcls.heads.registry import Axes, Options, Registration, create_head, recipe_of

Rows = Sequence[int | None]

_START_ANEW = "keep the saved classes in their order, or train a new head with create_model"


def select_classes(head: nn.Module, rows: Rows, **changes: Any) -> nn.Module:
    """A new head whose class i is the trained class `rows[i]`, or a new one where that is None.

    Weights that belong to no class are kept. A new class starts as it does in a new head, and no
    fixed or learnt graph leads from it to the old classes, unless you pass one.

    Args:
        head: A registered head that declares its `class_axes`. It is left as it is.
        rows: For each new class, its place in `head`, or None.
        **changes: Options to replace. Give those with a value per class in the new order. A head
            that has `label_vectors` needs them for all classes if one is new.

    Examples:
        >>> head = create_head("lse_pool", 64, 3)
        >>> torch.equal(select_classes(head, [2, 0, None]).weight[0], head.weight[2])
        True
    """
    if (recipe := recipe_of(head)) is None:
        raise ValueError(
            f"expected a registered head to give other classes or options, got a "
            f"{type(head).__name__}; load the model as it is, and replace its head"
        )
    # Of the head's own class, which a later class of the same name does not change.
    kind: Registration = getattr(head, "_registration")  # noqa: B009
    count, rows = recipe.num_classes, list(rows)
    kept = [row for row in rows if row is not None]
    if len(set(kept) & set(range(count))) != len(kept):
        raise ValueError(f"expected rows to be None, or distinct and below {count}, got {rows}")
    if kind.backbone_options(recipe.options | changes) != kind.backbone_options(recipe.options):
        raise _does_not_fit(changes)

    def axes_of(module: nn.Module) -> Mapping[str, Axes]:
        if rows == list(range(count)):
            return {}
        if kind.class_axes is None:
            raise ValueError(
                f"expected a head that can reorder its classes, but {kind.name} declares no "
                f"class_axes in register_head; declare them, {_START_ANEW}"
            )
        return kind.class_axes(module) if callable(kind.class_axes) else kind.class_axes

    options = dict(recipe.options)
    axes: Mapping[str, Axes] = {"graph": (0, 1), **axes_of(head)}
    for key in options.keys() & kind.per_class:
        options[key] = _option(key, options[key], axes.get(key, 0), rows, kind.defaults, changes)

    def build(options: Options) -> nn.Module:
        with torch.device("cpu"):
            return create_head(kind.cls, recipe.in_channels, len(rows), **options)

    # Two heads from the same random numbers differ just where the changes decide the values.
    with torch.random.fork_rng(devices=[]):
        unchanged = build(options) if changes else None
    selected = build(options | changes)
    axes, parameters = axes_of(selected), dict(selected.named_parameters())
    decided = _differing(selected, unchanged) if unchanged is not None else set()
    if decided & parameters.keys() - (axes.keys() if None in rows else set()):
        raise _does_not_fit(changes)
    # A buffer that the changes give, such as a graph, is kept as built. A random one is not.
    if given := decided - parameters.keys():
        given -= _differing(selected, build(options | changes))

    selected.to(next(head.parameters(), torch.empty(0))).train(head.training)
    state, trained = selected.state_dict(), head.state_dict()
    if state.keys() != trained.keys():
        raise ValueError(
            f"expected the weights of a plain {kind.name} head with these options, but "
            f"{sorted(state.keys() ^ trained.keys())[:3]} differ; merge any adapters first, or "
            "train a new head with create_model"
        )
    for key in state.keys() - given:
        fresh, old = state[key], trained[key]
        state[key] = _take(old, fresh, axes[key], rows, count) if key in axes else old
        if isinstance(fresh, Tensor) and state[key].shape != fresh.shape:
            if key in decided:
                raise _does_not_fit(changes)
            raise ValueError(
                f"expected the class_axes of {kind.name} to give each axis of {key!r} that grows "
                f"with the classes; mend them, {_START_ANEW}"
            )
    selected.load_state_dict(state)
    for key, parameter in parameters.items():
        parameter.requires_grad_(head.get_parameter(key).requires_grad)
    return selected


def _option(
    name: str, old: object, axes: Axes, rows: Rows, defaults: Options, changes: Options
) -> object:
    """An option in the new order. A new class gets the default number, or no edges in a graph."""
    if not (isinstance(old, list | tuple) or (isinstance(old, Tensor) and old.ndim)):
        return old
    axes, default = (axes,) if isinstance(axes, int) else axes, defaults.get(name)
    is_number = isinstance(default, int | float)
    has_fill = isinstance(old, Tensor) and (is_number or len(axes) > 1)
    if None in rows and not has_fill and name not in changes:
        raise ValueError(
            f"expected {name} for the added classes, since the head was built with them; pass "
            f"{name}= with a value for each of the {len(rows)} classes, in their new order"
        )
    if not isinstance(old, Tensor):
        return changes.get(name, [old[row or 0] for row in rows])
    shape = [len(rows) if axis in axes else size for axis, size in enumerate(old.shape)]
    fresh = old.new_full((), defaults[name] if is_number else 0).expand(shape)
    return _take(old, fresh, axes, rows, old.shape[axes[0]])


def _take(trained: Tensor, fresh: Tensor, axes: Axes, rows: Rows, count: int) -> Tensor:
    """The trained rows in their new places, and fresh ones between them."""
    axes = (axes,) if isinstance(axes, int) else axes
    places = torch.tensor([-1 if row is None else row for row in rows], device=fresh.device)
    added = []
    for axis in axes:
        # An axis may hold several blocks of classes.
        starts = torch.arange(0, trained.shape[axis], count, device=fresh.device)
        trained = trained.index_select(axis, (starts[:, None] + places.clamp_min(0)).flatten())
        added.append((places < 0).repeat(len(starts)).nonzero().flatten())
    if trained.shape != fresh.shape:
        return trained
    for axis, senders in zip(axes[1:], added[1:], strict=True):
        trained.index_fill_(axis, senders, 0)  # An old class receives nothing from a new one.
    is_added = (slice(None),) * (axes[0] % trained.ndim) + (added[0],)
    trained[is_added] = fresh[is_added].to(trained.dtype)
    return trained


def _differing(first: nn.Module, second: nn.Module) -> set[str]:
    others = second.state_dict()
    return {
        key
        for key, value in first.state_dict().items()
        if isinstance(value, Tensor) and not (key in others and value.equal(others[key]))
    }


def _does_not_fit(changes: Options) -> ValueError:
    return ValueError(
        f"expected options that fit the saved head's weights, but {', '.join(changes)} "
        "would change them; for a new head, load the model and call "
        "create_model(model.backbone, ...)"
    )
