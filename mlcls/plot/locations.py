"""Boxes and masks drawn over their photos."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mlcls._checks import check_shape
from mlcls.metrics import checked_corners
from mlcls.photos import Photo
from mlcls.plot._panels import (
    MAX_PANELS,
    PLAIN_TEXT,
    Statistic,
    caption,
    check_images,
    names_of,
    panel_grid,
    read_photo,
    show_heat,
    show_photo,
    to_photos,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_BOXES = 100
_PHOTOS_ACROSS = 4


@torch.no_grad()
def boxes(
    photos: Tensor | Sequence[Photo],
    detections: Sequence[Mapping[str, Any]],
    *,
    class_names: Sequence[str] | None = None,
    maps: Tensor | None = None,
    masks: Tensor | None = None,
    mean: Statistic = None,
    std: Statistic = None,
) -> Figure:
    """Each photo with its boxes, and beside it the maps and the masks that came with them.

    A class has one colour throughout the figure; after twenty classes the colours repeat.

    Args:
        photos: The files or PIL images that `Classifier.locate` was given, or a `(B, C, H, W)`
            batch, grey or RGB.
        detections: What `Classifier.locate` or `mlcls.localize.boxes` returned, in the photos'
            pixels, with at most 100 boxes for each.
        class_names: The names of all classes, if the detections do not have their own.
        maps: `(B, C, h, w)`. One more panel shows their maximum at each pixel.
        masks: `(B, h, w)`, from `mlcls.localize.masks`, for one more panel.
        mean: With `std`, as in `heatmaps`.

    Examples:
        >>> import torch
        >>> from mlcls import localize, plot
        >>> maps = torch.zeros(1, 2, 8, 8)
        >>> maps[0, 1, 2:6, 2:6] = 1
        >>> found = localize.boxes(maps, threshold=0.5, image_size=(64, 64))
        >>> figure = plot.boxes(torch.rand(1, 3, 64, 64), found, class_names=["cat", "dog"])
        >>> [text.get_text() for text in figure.axes[0].texts]
        ['dog 1.00']
    """
    pictures = _pictures(photos, mean, std)
    if isinstance(detections, Mapping) or len(detections) != len(pictures):
        came = "one dict" if isinstance(detections, Mapping) else len(detections)
        raise ValueError(f"expected a list of {len(pictures)} detections, one a photo, got {came}")
    if maps is not None:
        check_shape("maps", maps, len(pictures), "C", "h", "w", hint="slice all arguments alike")
    if masks is not None:
        check_shape("masks", masks, len(pictures), "h", "w", hint="slice all arguments alike")

    panels_each = 1 + (maps is not None) + (masks is not None)
    across = min(len(pictures), _PHOTOS_ACROSS) if panels_each == 1 else 1
    tallest = max((pixels for pixels, _ in pictures), key=lambda p: p.shape[1] / p.shape[2])
    figure, axes = panel_grid(-(-len(pictures) // across), across * panels_each, tallest[None])
    panels, palette = iter(axes.flat), _Palette()
    for b, (pixels, size) in enumerate(pictures):
        if maps is not None:
            strongest = maps[b].amax(0) if maps.shape[1] else torch.zeros(1, 1)
            show_heat(next(panels), pixels, strongest, "maps")
        panel = next(panels)
        show_photo(panel, pixels, "boxes" if panels_each > 1 else "")
        _draw_boxes(panel, size, detections[b], f"detections[{b}]", class_names, palette)
        if masks is not None:
            show_photo(next(panels), _tinted(pixels, masks[b].cpu(), palette), "masks")
    return figure


class _Palette(dict[int, tuple[float, ...]]):
    """Gives each class the next colour when it is first drawn, the strong ones first."""

    def __missing__(self, label: int) -> tuple[float, ...]:
        from matplotlib import colormaps

        lighter, hue = divmod(len(self) % 20, 10)
        self[label] = colormaps["tab20"](2 * hue + lighter)[:3]
        return self[label]


def _pictures(
    photos: Tensor | Sequence[Photo], mean: Statistic, std: Statistic
) -> list[tuple[Tensor, Sequence[int]]]:
    """Each photo's (3, h, w) pixels to draw, and its full height and width."""
    if isinstance(photos, Tensor):
        check_images(photos)
        return [(pixels, photos.shape[2:]) for pixels in to_photos(photos, mean, std).cpu()]
    if isinstance(photos, str) or not isinstance(photos, Sized):
        raise TypeError(f"expected a list of photos or a batch, got {type(photos).__name__}")
    if not 0 < len(photos) <= MAX_PANELS:
        raise ValueError(f"expected 1 to {MAX_PANELS} photos in one figure, got {len(photos)}")
    return [read_photo(photo) for photo in photos]


def _draw_boxes(
    panel: Axes,
    size: Sequence[int],
    found: Mapping[str, Any],
    title: str,
    class_names: Sequence[str] | None,
    palette: _Palette,
) -> None:
    corners = checked_corners(f'{title}["boxes"]', found["boxes"], size)
    if len(corners) > MAX_BOXES:
        raise ValueError(
            f"expected at most {MAX_BOXES} boxes on a photo, got {len(corners)} in {title}; map "
            "only the present classes, or keep the best boxes"
        )
    labels = found["labels"].tolist()
    scores = found["scores"].tolist() if "scores" in found else [None] * len(labels)
    own_names = found.get("names") if class_names is None else None
    names = own_names or names_of(labels, class_names)
    height, width = size
    for (x1, y1, x2, y2), label, name, score in zip(corners, labels, names, scores, strict=True):
        # In shares of the panel, since a large photo is drawn from fewer pixels.
        left, right, top, bottom = x1 / width, x2 / width, 1 - y1 / height, 1 - y2 / height
        outline = [left, right, right, left], [top, top, bottom, bottom]
        panel.fill(*outline, fill=False, color=palette[label], lw=1.5, transform=panel.transAxes)
        on_left = left < 0.6
        text = panel.text(
            left if on_left else right,
            top,
            caption(name, score),
            transform=panel.transAxes,
            ha="left" if on_left else "right",
            va="bottom" if top < 0.92 else "top",
            fontsize=7,
            bbox={"facecolor": palette[label], "edgecolor": "none", "pad": 1},
            **PLAIN_TEXT,
        )
        text.set_in_layout(False)


def _tinted(pixels: Tensor, mask: Tensor, palette: _Palette) -> Tensor:
    """The photo in its classes' colours, with the background darkened."""
    mask = F.interpolate(mask[None, None].float(), pixels.shape[1:], mode="nearest-exact")[0, 0]
    tint = torch.zeros_like(pixels)
    for label in mask[mask >= 0].unique().tolist():
        tint[:, mask == label] = pixels.new_tensor(palette[int(label)])[:, None]
    return pixels.lerp(tint, 0.7)
