"""Maps drawn over their images."""

from __future__ import annotations

from collections.abc import Sequence
from difflib import get_close_matches
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mlcls._checks import check_shape, check_sizes
from mlcls.plot._panels import (
    Statistic,
    caption,
    check_batch,
    hide_cells,
    names_or_numbers,
    panel_grid,
    show_heat,
    show_photo,
    to_photos,
)
from mlcls.transforms import attention_crop, attention_erase
from mlcls.transforms.base import ViewTransform, check_transform

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Classes = Sequence[int | str] | Tensor | None


@torch.no_grad()
def heatmaps(
    images: Tensor,
    maps: Tensor,
    scores: Tensor | None = None,
    *,
    class_names: Sequence[str] | None = None,
    classes: Classes = None,
    top_k: int | None = None,
    mean: Statistic = None,
    std: Statistic = None,
) -> Figure:
    """One row per image: the photo, then the heat maps of its top or chosen classes.

    Each map is coloured from its own minimum (dark) to its own maximum (bright). So it shows
    *where* the evidence is, and the score shows how much there is.

    Args:
        images: `(B, C, H, W)`, grey or RGB, as the model saw them.
        maps: `(B, K, h, w)`.
        scores: `(B, K)`, printed as given: pass `logits.sigmoid()` or `logits.softmax(1)`. They
            rank the classes; without them, the maps' means do.
        classes: The classes to show: a list of names or indices, or a tensor of indices, which
            may be `(B, C)` to give each image its own.
        top_k: Without `classes`, how many of the best to show. The default is 3.
        mean: The mean that the images were normalised with, such as `model.backbone.mean`.
        std: Their deviation. Without the two, an image that leaves [0, 1] is squeezed into it.

    Examples:
        >>> import torch
        >>> from mlcls import plot
        >>> images, maps = torch.rand(2, 3, 64, 64), torch.randn(2, 3, 4, 4)
        >>> names = ["cat", "dog", "bus"]
        >>> figure = plot.heatmaps(images, maps, class_names=names, classes=["dog"])
        >>> [panel.get_title() for panel in figure.axes]
        ['', 'dog', '', 'dog']
    """
    check_batch(images, "maps", maps)
    chosen = _choose(maps, scores, class_names, classes, top_k, default_top_k=3)
    figure, axes = panel_grid(len(images), 1 + len(chosen[0]), images)
    for b, photo in enumerate(to_photos(images, mean, std)):
        show_photo(axes[b, 0], photo)
        for panel, (k, title) in zip(axes[b, 1:], chosen[b], strict=True):
            show_heat(panel, photo, maps[b, k], title)
    return figure


@torch.no_grad()
def consistency(
    images: Tensor,
    maps: Tensor,
    transformed_maps: Tensor,
    transform: ViewTransform,
    *,
    scores: Tensor | None = None,
    class_names: Sequence[str] | None = None,
    classes: Classes = None,
    top_k: int | None = None,
    mean: Statistic = None,
    std: Statistic = None,
) -> Figure:
    """A map beside its twin. One row per image and class: M(I), T(M(I)) and M(T(I)).

    The last two agree if the model is consistent, and their mean squared difference is printed.
    A row shares one colour scale. Cells without a counterpart are grey.

    Args:
        images: I, the original view, `(B, C, H, W)`.
        maps: M(I), `(B, K, h, w)`.
        transformed_maps: M(T(I)), `(B, K, h′, w′)`.
        transform: T. The other arguments are those of `heatmaps`, but `top_k` is 1 by default.

    Examples:
        >>> import torch
        >>> from mlcls import plot
        >>> from mlcls.transforms import HorizontalFlip
        >>> images, maps = torch.rand(1, 3, 64, 64), torch.randn(1, 1, 4, 4)
        >>> figure = plot.consistency(images, maps, maps.flip(-1), HorizontalFlip())
        >>> figure.axes[2].get_title()
        'map of the view, error 0'
    """
    check_transform(transform)
    check_batch(images, "maps", maps)
    hint = "a row shows one view of an image, so tiles cannot be drawn"
    check_shape("transformed_maps", transformed_maps, len(maps), "K", "h", "w", hint=hint)
    chosen = _choose(maps, scores, class_names, classes, top_k, default_top_k=1)
    rows = [(b, k, title) for b, row in enumerate(chosen) for k, title in row]
    figure, axes = panel_grid(len(rows), 3, images)
    error = transform.squared_error(maps, transformed_maps)
    photos = to_photos(images, mean, std)
    views, moved, mask = transform(photos), transform.on_maps(maps), transform.mask(maps)
    for (first, second, third), (b, k, title) in zip(axes, rows, strict=True):
        scale = torch.cat([maps[b, k].flatten(), transformed_maps[b, k].flatten()])[None]
        show_heat(first, photos[b], maps[b, k], title, scale=scale)
        show_heat(second, views[b], moved[b, k], "transformed map", scale=scale)
        hide_cells(second, views[b], ~mask[b, 0])
        title = f"map of the view, error {error[b, k]:.3g}"
        show_heat(third, views[b], transformed_maps[b, k], title, scale=scale)
    return figure


@torch.no_grad()
def attention_views(
    images: Tensor,
    attention: Tensor,
    *,
    part: int | None = None,
    mean: Statistic = None,
    std: Statistic = None,
) -> Figure:
    """One row per image: the photo with its box, one attention map, its crop and its erased view.

    Training draws the map and the thresholds at random. Here the map is fixed and the thresholds
    are the middles of their ranges, 0.5 and 0.35, so that figures can be compared.

    Args:
        images: `(B, C, H, W)`, grey or RGB, as the model saw them.
        attention: `(B, M, h, w)`.
        part: The index of the map to use. By default each image's heaviest, its likeliest draw.
        mean: With `std`, as in `heatmaps`.

    Examples:
        >>> import torch
        >>> from mlcls import plot
        >>> figure = plot.attention_views(torch.rand(1, 3, 64, 64), torch.rand(1, 8, 4, 4), part=5)
        >>> [panel.get_title() for panel in figure.axes]
        ['image', 'attention map 5', 'crop', 'erased']
    """
    check_batch(images, "attention", attention)
    if part is None:
        parts = attention.float().clamp_min(0).sum((2, 3)).argmax(1).tolist()
    elif part in range(attention.shape[1]):
        parts = [part] * len(images)
    else:
        raise ValueError(f"expected part from 0 to {attention.shape[1] - 1}, got {part!r}")
    figure, axes = panel_grid(len(images), 4, images)
    photos = to_photos(images, mean, std).cpu()
    chosen = attention[range(len(images)), parts][:, None].cpu()
    crops, boxes = attention_crop(photos, chosen, threshold=0.5, return_boxes=True)
    _, masks = attention_erase(photos, chosen, threshold=0.35, return_masks=True)
    erased = to_photos(images.cpu().masked_fill(masks, 0), mean, std)
    for b, (left, top, right, bottom) in enumerate(boxes.tolist()):
        show_photo(axes[b, 0], photos[b], "image")
        axes[b, 0].fill(
            [left, right, right, left], [top, top, bottom, bottom], fill=False, color="gold", lw=2
        )
        show_heat(axes[b, 1], photos[b], chosen[b, 0], f"attention map {parts[b]}")
        show_photo(axes[b, 2], crops[b], "crop")
        show_photo(axes[b, 3], erased[b], "erased")
    return figure


def _choose(
    maps: Tensor,
    scores: Tensor | None,
    class_names: Sequence[str] | None,
    classes: Classes,
    top_k: int | None,
    default_top_k: int,
) -> list[list[tuple[int, str]]]:
    """For each image, the index and the caption of each class to show."""
    batch, count = maps.shape[:2]
    names = names_or_numbers(class_names, count)
    if scores is not None:
        check_shape("scores", scores, batch, count, hint="there is one score per map")
    if classes is None:
        top_k = default_top_k if top_k is None else top_k
        check_sizes(top_k=top_k)
        ranking = maps.float().mean((2, 3)) if scores is None else scores
        rows = ranking.argsort(dim=1, descending=True, stable=True)[:, :top_k].tolist()
    elif top_k is not None:
        raise ValueError("expected either classes or top_k, got both")
    elif isinstance(classes, Tensor) and classes.ndim == 2:
        check_shape("classes", classes, batch, "C", hint="there is one row per image")
        rows = [_indices(row, names) for row in classes]
    else:
        rows = [_indices(classes, names)] * batch
    return [
        [(k, caption(names[k], None if scores is None else scores[b, k].item())) for k in row]
        for b, row in enumerate(rows)
    ]


def _indices(classes: Sequence[int | str] | Tensor, names: list[str]) -> list[int]:
    wanted = classes.tolist() if hasattr(classes, "tolist") else classes
    if isinstance(wanted, str | int) or not len(wanted):
        raise ValueError(f"expected classes to be a list of names or indices, got {classes!r}")
    for item in wanted:
        if isinstance(item, str):
            if item not in names:
                raise ValueError(
                    f"expected classes to be among the class_names, got {item!r}; "
                    f"the nearest is {get_close_matches(item, names, n=1, cutoff=0)[0]!r}"
                )
        elif isinstance(item, bool | float) or item not in range(len(names)):
            raise ValueError(
                f"expected class indices from 0 to {len(names) - 1}, got {item!r}; "
                "for a multi-hot target, pass target.nonzero()[:, 0]"
            )
    return [names.index(item) if isinstance(item, str) else int(item) for item in wanted]
