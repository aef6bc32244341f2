"""What the figures share: empty figures, names as plain text, and photos under heat maps."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import fill
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torchvision.transforms.functional import to_tensor

from mlcls._checks import check_shape, checked_class_names
from mlcls.localize.fusion import resized, to_unit_range
from mlcls.photos import Photo, ReadPhoto

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Without these, matplotlib reads "$5 or $10" as a formula.
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


def new_figure(width: float, height: float) -> Figure:
    """A figure of this size in inches, of which pyplot knows nothing."""
    from mlcls.plot._figure import NotebookFigure

    return NotebookFigure(figsize=(width, height), layout="constrained")


def names_or_numbers(class_names: Sequence[str] | None, count: int) -> list[str]:
    """One name per class, by default its index."""
    names = None if class_names is None else checked_class_names(class_names, count, to_show=True)
    return names_of(range(count), names)


def names_of(classes: Sequence[int], class_names: Sequence[str] | None) -> list[str]:
    """The names of some classes, by default their indices."""
    if class_names is None:
        return [f"class {k}" for k in classes]
    names = checked_class_names(class_names, to_show=True)
    if (last := max(classes, default=-1)) >= len(names):
        raise ValueError(f"expected a name for class {last}, got {len(names)} class_names")
    return [names[k] for k in classes]


def shortened(name: str, length: int) -> str:
    """One line that keeps both ends of a long name, since similar names differ at either."""
    name = " ".join(name.split())
    half = length // 2
    return name if len(name) <= length else f"{name[:half]}…{name[1 - half :]}"


MAX_PANELS = 256
_LONGEST_SIDE = 1024  # pixels, so that a figure of camera files stays small
_PANEL_INCHES = 2.2
_TITLE_WIDTH = 26

Statistic = Sequence[float] | Tensor | None


def check_images(images: Tensor) -> None:
    """Require a batch of grey or RGB images."""
    check_shape("images", images, "B", "C", "H", "W", hint="pass a batch, such as image[None]")
    if images.shape[1] not in (1, 3) or not len(images):
        raise ValueError(
            f"expected at least one image of 1 or 3 channels, got shape {tuple(images.shape)}; "
            "put the channels first, and choose three of them if there are more"
        )


def check_batch(images: Tensor, name: str, maps: Tensor) -> None:
    """Require images, and maps for each."""
    check_images(images)
    hint = f"slice the images and the {name} alike"
    check_shape(name, maps, len(images), "K", "h", "w", hint=hint)


def panel_grid(rows: int, columns: int, images: Tensor | None = None) -> tuple[Figure, Any]:
    """A figure and its (rows, columns) axes, shaped like these images or else square."""
    if rows * columns > MAX_PANELS:
        raise ValueError(
            f"expected at most {MAX_PANELS} panels, got {rows} rows of {columns}; "
            "pass fewer images, such as images[:8], fewer classes or a smaller top_k"
        )
    aspect = 1 if images is None else min(max(images.shape[2] / images.shape[3], 0.25), 2)
    figure = new_figure(columns * _PANEL_INCHES, rows * (_PANEL_INCHES * aspect + 0.35))
    axes = figure.subplots(rows, columns, squeeze=False)
    for panel in axes.flat:
        panel.set_axis_off()
    return figure, axes


def read_photo(photo: Photo) -> tuple[Tensor, Sequence[int]]:
    """A file's or a PIL image's (3, h, w) pixels to draw, and its full height and width."""
    picture = ReadPhoto()(photo)
    size = picture.size[::-1]
    picture.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return to_tensor(picture), size


def to_photos(images: Tensor, mean: Statistic, std: Statistic) -> Tensor:
    """Undo the normalisation, on the images' device: (B, 3, H, W) in [0, 1]."""
    if (mean is None) != (std is None):
        raise ValueError("expected both mean and std, or neither; see model.backbone.mean and .std")
    photos = images.detach().float()
    if images.dtype == torch.uint8:
        if mean is not None:
            raise ValueError("expected no mean and std with uint8 images, which are not normalised")
        photos = photos / 255
    elif mean is not None:
        photos = photos * _per_channel("std", std, photos) + _per_channel("mean", mean, photos)
    else:
        low = photos.amin((1, 2, 3), keepdim=True).clamp_max(0)
        high = photos.amax((1, 2, 3), keepdim=True).clamp_min(1)
        photos = (photos - low) / (high - low)
    return photos.clamp(0, 1).expand(-1, 3, -1, -1)


def show_photo(panel: Axes, photo: Tensor, title: str = "") -> None:
    """Draw a (3, H, W) photo, with the top left corner of its first pixel at (0, 0)."""
    _show(panel, photo.clamp(0, 1).permute(1, 2, 0), photo)
    panel.set_title(title, fontsize=9, pad=3, **PLAIN_TEXT)


def show_heat(
    panel: Axes, photo: Tensor, values: Tensor, title: str, *, scale: Tensor | None = None
) -> None:
    """Draw an (h, w) map over a photo, coloured across the range of `scale`, or its own."""
    values = values.detach().to("cpu", copy=True).double()
    scale = values if scale is None else scale.detach().cpu().double()
    if not scale.isfinite().all():
        raise ValueError(
            "expected finite maps, got NaN or infinity; look for an overflow in half precision "
            "or a run that diverged"
        )
    heat = resized(to_unit_range(values, scale)[None, None], photo.shape[1:])[0, 0].clamp(0, 1)
    show_photo(panel, photo, title)
    _show(panel, heat, photo, cmap="inferno", vmin=0, vmax=1, alpha=0.6)


def hide_cells(panel: Axes, photo: Tensor, hidden: Tensor) -> None:
    """Cover in grey the cells of an (h, w) boolean map."""
    grey = torch.tensor([0.85, 0.85, 0.85, 1.0])
    _show(panel, hidden.cpu()[..., None] * grey, photo, interpolation="nearest")


def caption(name: str, score: float | None = None) -> str:
    """A class's name on at most three lines, with its score."""
    text = shortened(name, 48) + ("" if score is None else f" {score:.2f}")
    return fill(text, _TITLE_WIDTH)


def _show(panel: Axes, pixels: Tensor, photo: Tensor, **options: Any) -> None:
    extent = (0, photo.shape[2], photo.shape[1], 0)
    panel.imshow(pixels.cpu().numpy(), extent=extent, origin="upper", **options)


def _per_channel(name: str, values: Statistic, images: Tensor) -> Tensor:
    column = torch.as_tensor(values).to(images).reshape(-1, 1, 1)
    if len(column) not in (1, images.shape[1]):
        raise ValueError(
            f"expected {name} to have one value per channel, {images.shape[1]}, got {len(column)}"
        )
    return column
