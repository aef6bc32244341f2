"""A backbone's `mean`, `std` and the like, as views of its one `Preprocessing`."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any

from mlcls.photos import Preprocessing

if TYPE_CHECKING:
    from mlcls.backbone._backbone import Backbone

_RESIZING = ("interpolation", "crop_pct", "crop_mode")
# The attributes of a trunk that show its `Preprocessing`.
VIEWS = ("resizing", *(f.name for f in fields(Preprocessing) if f.name not in _RESIZING))


class _Resizing(dict):
    """A dict whose changes reach the backbone. Its copies and pickles are plain."""

    def __init__(self, backbone: "Backbone") -> None:
        super().__init__(backbone.preprocessing.resizing)
        self.backbone = backbone

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    def update(self, *changes: Mapping, **more: object) -> None:  # type: ignore[override]
        self.backbone.resizing = dict(*changes, **more)
        super().update(*changes, **more)

    def __reduce__(self) -> tuple:
        return dict, (dict(self),)


def view(name: str) -> property:
    def get(backbone: "Backbone") -> object:
        return _Resizing(backbone) if name == "resizing" else getattr(backbone.preprocessing, name)

    def change(backbone: "Backbone", value: object) -> None:
        changes: Any = value if name == "resizing" else {name: value}
        backbone.preprocessing = replace(backbone.preprocessing, **changes)
        backbone._sizes_seen.chosen |= name == "input_size"

    return property(get, change)
