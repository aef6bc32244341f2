"""What a head is, heads by name, and the record that each keeps of how it was built."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from functools import wraps
from inspect import signature
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from mlcls._checks import check_choice, check_sizes

Options = dict[str, Any]
# The final map, the embedding, what is compared with text, or a list of so many stages.
Reads = Literal["map", "embedding", "text_space"] | int
Axes = int | tuple[int, ...]
ClassAxes = Mapping[str, Axes] | Callable[..., Mapping[str, Axes]]
HeadClass = TypeVar("HeadClass", bound=type[nn.Module])
# A map (B, D, H, W), an embedding (B, E), or several stages from shallow to deep.
HeadInput = Tensor | Sequence[Tensor]


class HeadOutput(Protocol):
    """A named tuple of batch-first tensors, of which the first is `logits`, of shape (B, K)."""

    @property
    def logits(self) -> Tensor: ...


class Head(Protocol):
    """A module from a backbone's features to logits. `check_head` tests the rest of its duties."""

    training: bool

    def __call__(self, features: HeadInput, /) -> HeadOutput: ...


class Registration(NamedTuple):
    """All that the rest of the package knows about a kind of head; see `register_head`."""

    name: str
    cls: type[nn.Module]
    defaults: Options
    reads: Reads | Callable[[Options], Reads]
    per_class: Collection[str]
    class_axes: ClassAxes | None
    upgrade: Callable[[Options], Options]

    def reads_with(self, options: Options) -> Reads:
        return self.reads(self.defaults | options) if callable(self.reads) else self.reads

    def backbone_options(self, options: Options) -> Options:
        """The arguments of a `Backbone` that gives this head what it reads."""
        reads = self.reads_with(options)
        stages = reads if isinstance(reads, int) else 1
        return {"num_stages": stages} | {key: reads == key for key in ("embedding", "text_space")}

    def check_options(self, options: Collection[str]) -> None:
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature(self.cls).parameters.values())
        if not takes_any and (unknown := [key for key in options if key not in self.defaults]):
            raise TypeError(
                f"expected options of {self.name} ({', '.join(self.defaults)}), got {unknown}; "
                "timm's options, such as in_chans, go in create_model's backbone_kwargs"
            )


class Recipe(NamedTuple):
    """The arguments that build a head again. Pickles of release 0.1 lack the sizes."""

    name: str
    options: Options
    in_channels: Any = None
    num_classes: Any = None


_HEADS: dict[str, Registration] = {}
_PER_CLASS = "prior", "graph", "label_vectors"


def register_head(
    name: str,
    *,
    reads: Reads | Callable[[Options], Reads] = "map",
    per_class: Collection[str] = _PER_CLASS,
    class_axes: ClassAxes | None = None,
    upgrade: Callable[[Options], Options] = dict,
) -> Callable[[HeadClass], HeadClass]:
    """Name a head, for `create_head`, `create_model`, saving and transfer.

    Decorate a module whose signature is `(in_channels, num_classes, *, options)`. Each instance
    then records its arguments. An option that is left at `None` is recorded as the number or
    string that the constructor stores under the same name, if there is one. Of options that pass
    through `**kwargs`, only the given ones are recorded.

    Args:
        name: Any name but a built-in head's. Using it again replaces the earlier class, as when a
            notebook's cell runs twice. Heads that were already built keep their class.
        reads: What the head takes from the backbone: the final `"map"`, the `"embedding"`, or a
            list of so many stages, in which case `in_channels` is a list too. It may also be a
            function from a dict of the options to one of these. `"text_space"` is the pair of
            maps that `Backbone` gives under that name; `create_model` then passes the options that
            it fills in for `text_match`.
        per_class: The options whose arrays hold a value for each class, and so are left behind
            in a transfer to other classes.
        class_axes: For each entry of the `state_dict` that has classes along an axis, that axis,
            or `(0, 1)` for a graph whose rows receive. It lets classes be reordered and added. An
            axis may hold several blocks of K. A per-class option has its classes on axis 0, and
            `graph` on both, unless it is named here. It may also be a function from the head.
        upgrade: A function from the options of a saved head to today's. When you add an option,
            let it fill in the value that gives the earlier behaviour, where that is missing.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'expected a name, as in @register_head("name"), got {name!r}')
    if isinstance(per_class, str):
        raise TypeError(f"expected per_class to be a list of options, such as [{per_class!r}]")
    if not (class_axes is None or isinstance(class_axes, Mapping) or callable(class_axes)):
        raise TypeError(f"expected class_axes such as {{'weight': 0}}, got {class_axes!r}")
    if isinstance(reads, int):
        check_sizes(reads=reads)
    elif not callable(reads):
        check_choice("reads", reads, ("map", "embedding", "text_space"))

    def register(cls: HeadClass) -> HeadClass:
        kind = Registration(name, cls, _defaults(cls), reads, per_class, class_axes, upgrade)
        owner = _HEADS.get(name, kind).cls
        if owner.__module__.startswith("mlcls.") and owner.__module__ != cls.__module__:
            raise ValueError(
                f"expected a name of your own, but {name!r} is taken by the built-in "
                f"{owner.__name__}, which saved models rely on; choose another"
            )
        _record_arguments(kind)
        _HEADS[name] = kind
        return cls

    return register


def list_heads() -> list[str]:
    """The names that `create_head` and `create_model` accept.

    Examples:
        >>> list_heads()[:3]
        ['avg_pool', 'max_pool', 'add_gcn']
    """
    return list(_HEADS)


def create_head(
    name: str | type[nn.Module], in_channels: int | Sequence[int], num_classes: int, **options: Any
) -> nn.Module:
    """Build a head from its name or its class.

    Args:
        name: One of `list_heads()`, or a class, which need not be registered.
        in_channels: The width of the features, or of each stage for a head that reads several.
        num_classes: K.
        **options: The options of that head's class.

    Examples:
        >>> import torch
        >>> create_head("add_gcn", 64, 5, width=32)(torch.randn(2, 64, 7, 7)).logits.shape
        torch.Size([2, 5])
    """
    kind = registration(name)
    kind.check_options(options)
    return kind.cls(in_channels, num_classes, **options)


def registration(head: str | type[nn.Module]) -> Registration:
    """What is known of a head's name or class.

    A class that is not registered reads what its registered base class reads, or else the map. Its
    instances have no recipe, so they save as any other module does.
    """
    if isinstance(head, nn.Module):
        raise ValueError(
            f"expected the name or the class of a head, got a built {type(head).__name__}; pass "
            "its class, or join the module to a backbone with Classifier(backbone, head)"
        )
    if not isinstance(head, type):
        check_choice("head", head, _HEADS)
        return _HEADS[head]
    base: Registration | None = getattr(head, "_registration", None)
    if base is not None and base.cls is head:
        return base
    reads: Reads | Callable[[Options], Reads] = "map" if base is None else base.reads_with
    return Registration(head.__name__, head, _defaults(head), reads, _PER_CLASS, None, dict)


def recipe_of(head: nn.Module) -> Recipe | None:
    """How a registered head was built, in today's options. None for any other module."""
    recipe = vars(head).get("_recipe")
    if recipe is None or recipe.name not in _HEADS:
        return None
    return recipe._replace(options=_HEADS[recipe.name].upgrade(dict(recipe.options)))


def sample_features(recipe: Recipe, batch: int = 1, grid: Sequence[int] = (4, 6)) -> Any:
    """Random features, always the same, of the kind that such a head reads."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(batch, *shape, generator=generator, device="cpu")

    if _HEADS[recipe.name].backbone_options(recipe.options)["embedding"]:
        return draw(recipe.in_channels)
    if not isinstance(recipe.in_channels, list):
        return draw(recipe.in_channels, *grid)
    stages = list(enumerate(reversed(recipe.in_channels)))[::-1]
    return [draw(width, grid[0] << finer, grid[1] << finer) for finer, width in stages]


def _defaults(cls: type) -> Options:
    """The default of each option that the signature names."""
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"expected a subclass of nn.Module as a head, got {cls!r}")
    try:
        sizes = signature(cls).bind_partial("in_channels", "num_classes").arguments
    except TypeError:
        raise TypeError(
            f"expected {cls.__name__}(in_channels, num_classes, *, options), got "
            f"{cls.__name__}{signature(cls)}"
        ) from None
    return {
        name: option.default
        for name, option in signature(cls).parameters.items()
        if name not in sizes and option.kind not in (option.VAR_POSITIONAL, option.VAR_KEYWORD)
    }


def _record_arguments(kind: Registration) -> None:
    """Wrap the constructor, so that a head that is built from its class saves too."""
    cls: Any = kind.cls
    construct = cls.__init__
    named = [name for name in signature(cls).parameters if name not in kind.defaults]
    takes_any = any(p.kind is p.VAR_POSITIONAL for p in signature(cls).parameters.values())
    sizes = ["in_channels", "num_classes"] if takes_any else named[:2]

    @wraps(construct)
    def construct_and_record(head: nn.Module, *args: object, **kwargs: object) -> None:
        construct(head, *args, **kwargs)
        if type(head) is not cls:  # a subclass, which this name would not rebuild
            return
        given = kind.defaults | dict(zip([*sizes, *kind.defaults], args, strict=False)) | kwargs
        in_channels, num_classes = (np.array(given.pop(size)).tolist() for size in sizes)
        options = {
            key: _resolved(head, key) if value is None else _snapshot(value, key in kind.per_class)
            for key, value in given.items()
        }
        vars(head)["_recipe"] = Recipe(kind.name, options, in_channels, num_classes)

    cls.__init__, cls._registration = construct_and_record, kind


def _resolved(head: nn.Module, option: str) -> object:
    value = getattr(head, option, None)
    if isinstance(value, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
        return value.p
    return value if isinstance(value, int | float | str) else None


def _snapshot(value: object, per_class: bool) -> object:
    """A private copy of an option, with per-class numbers as tensors however they were given."""
    if isinstance(value, Tensor):
        return value if value.is_meta else value.detach().to("cpu", copy=True)
    if per_class and isinstance(value, np.ndarray | list | tuple):
        array = np.array(value)
        return torch.from_numpy(array) if array.dtype.kind in "biuf" else deepcopy(value)
    return deepcopy(value)
