"""The photos on which a model and the labels disagree."""

from __future__ import annotations

import math
from collections.abc import Sequence, Sized
from os import PathLike
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.utils.data import Dataset

from mlcls._checks import check_shape
from mlcls.metrics import Errors
from mlcls.photos import Photo
from mlcls.plot._panels import (
    Statistic,
    caption,
    check_images,
    names_of,
    panel_grid,
    read_photo,
    show_photo,
    to_photos,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COLUMNS = 5


@torch.no_grad()
def worst_errors(
    photos: Sequence[Photo | Tensor] | Tensor | Dataset,
    errors: Errors,
    class_names: Sequence[str] | None = None,
    *,
    mean: Statistic = None,
    std: Statistic = None,
) -> Figure:
    """The photo of each error, the worst first, with its row, its label and the model's view.

    Args:
        photos: All N photos, in the order of the scores: paths, PIL images, `(C, H, W)` tensors,
            or a dataset whose items are or start with one of these. Only those shown are read.
        errors: What `mlcls.metrics.worst_errors` returns.
        mean: With `std`, as in `heatmaps`.

    Examples:
        >>> import torch
        >>> from mlcls import metrics, plot
        >>> errors = metrics.worst_errors(torch.tensor([[3.0], [2.0]]), torch.tensor([[1], [0]]))
        >>> figure = plot.worst_errors(torch.rand(2, 3, 32, 32), errors, ["cat"])
        >>> print(figure.axes[0].get_title())
        cat 0.88
        image 1, labelled absent
    """
    if not isinstance(errors, Errors):
        raise TypeError(
            f"expected errors from mlcls.metrics.worst_errors, got {type(errors).__name__}; the "
            "photos come first"
        )
    images, classes, targets, probabilities = (field.tolist() for field in errors)
    if not images:
        raise ValueError("expected at least one error to show, got none")
    if isinstance(photos, str | PathLike):
        raise TypeError(f"expected a list of photos in the order of the scores, got {photos!r}")
    if isinstance(photos, Sized) and max(images) >= len(photos):
        raise ValueError(
            f"expected a photo for image {max(images)}, got {len(photos)} photos; pass all that "
            "were scored, in their order"
        )
    titles = names_of(classes, class_names)

    columns = min(_COLUMNS, len(images))
    figure, axes = panel_grid(math.ceil(len(images) / columns), columns)
    for n, panel in enumerate(axes.flat[: len(images)]):
        label = "present" if targets[n] else "absent"
        title = f"{caption(titles[n], probabilities[n])}\nimage {images[n]}, labelled {label}"
        show_photo(panel, _photo(photos[images[n]], mean, std), title)
    return figure


def _photo(item: Photo | Tensor | tuple | list, mean: Statistic, std: Statistic) -> Tensor:
    """(3, H, W) in [0, 1]."""
    photo = item[0] if isinstance(item, tuple | list) else item
    if not isinstance(photo, Tensor):
        return read_photo(photo)[0]
    check_shape("each photo", photo, "C", "H", "W", hint="or pass paths or PIL images")
    check_images(photo[None])
    return to_photos(photo[None], mean, std)[0]
