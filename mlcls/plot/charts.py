"""Charts with one row per label."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from torch import Tensor

from mlcls._checks import check_shape
from mlcls.plot._panels import PLAIN_TEXT, names_or_numbers, new_figure, shortened

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LABELS = 256
_BARS_PER_COLUMN = 40
_NAME_LENGTH = 40
# The room that 8-point text needs, in inches.
_LINE, _LETTER = 0.15, 0.075


def label_graph(graph: Tensor, class_names: Sequence[str] | None = None) -> Figure:
    """A label graph as a matrix, with receivers as rows and senders as columns.

    The figure grows with the number of labels, so that every name stays legible. A graph with
    negative weights gets a colour scale centred on zero.

    Args:
        graph: `(K, K)`, with at most 256 labels.

    Examples:
        >>> import torch
        >>> from mlcls import plot
        >>> figure = plot.label_graph(torch.eye(2), ["cat", "dog"])
        >>> [label.get_text() for label in figure.axes[0].get_yticklabels()]
        ['cat', 'dog']
    """
    check_shape("graph", graph, "K", "K", hint="for one graph per image, pass adjacency[0]")
    count = len(graph)
    check_shape("graph", graph, count, count, hint="a label graph is square")
    labels = _labels(class_names, count, "graph[chosen][:, chosen]")
    weights = graph.detach().cpu().double()
    limit = weights.nan_to_num(0, 0, 0).abs().max().item() or 1
    signed = bool((weights < 0).any())

    side = max(2.5, _LINE * count) + _LETTER * max(map(len, labels)) + 0.5
    figure = new_figure(side + 0.9, side)
    axes = figure.subplots()
    matrix = axes.imshow(
        weights.numpy(),
        cmap="RdBu_r" if signed else "Blues",
        vmin=-limit if signed else 0,
        vmax=limit,
        origin="upper",
        interpolation="nearest",
    )
    axes.set_xticks(range(count), labels, rotation=90, fontsize=8, **PLAIN_TEXT)
    axes.set_yticks(range(count), labels, fontsize=8, **PLAIN_TEXT)
    axes.set(xlabel="sender", ylabel="receiver")
    axes.grid(False)
    bar_width = 0.15 / max(2.5, _LINE * count)
    figure.colorbar(matrix, cax=axes.inset_axes((1 + bar_width, 0, bar_width, 1)))
    return figure


def average_precision(
    ap: Tensor, class_names: Sequence[str] | None = None, *, baseline: Tensor | None = None
) -> Figure:
    """Per-class average precision, or its gain, as bars: best first, with a line at the mean.

    Args:
        ap: `(K,)` in [0, 1], from `mlcls.metrics.average_precision`, with at most 256 labels.
            NaN marks a class without positives, which comes last and is left out of the mean.
        baseline: `(K,)`, another model's AP. The bars then show what each label gains over it.

    Examples:
        >>> import torch
        >>> from mlcls import plot
        >>> ap = torch.tensor([0.5, 0.9])
        >>> plot.average_precision(ap, ["cat", "dog"]).get_suptitle()
        'Average precision (%), mean 70.0'
        >>> plot.average_precision(ap, baseline=torch.tensor([0.6, 0.5])).get_suptitle()
        'Average precision gained (points), mean +15.0'
    """
    percent = _percent("ap", ap, "K")
    labels = _labels(class_names, len(ap), "ap[chosen]")
    title, form, limits = "Average precision (%)", ".1f", (0.0, 112.0)
    if baseline is not None:
        percent = percent - _percent("baseline", baseline, len(ap))
        low, high = (end.item() for end in percent.nan_to_num(0).aminmax())
        room = 0.25 * (max(high, 0) - min(low, 0)) or 1  # for the numbers beside the bars
        title, form = "Average precision gained (points)", "+.1f"
        limits = low - room if low < 0 else 0, max(high, 0) + room
    mean = percent.nanmean().item()
    order = percent.nan_to_num(-math.inf).argsort(descending=True, stable=True)

    columns = order.tensor_split(math.ceil(len(ap) / _BARS_PER_COLUMN))
    rows = len(columns[0])
    width = 3.6 + _LETTER * max(map(len, labels))
    figure = new_figure(width * len(columns), 1.3 * _LINE * rows + 0.8)
    figure.suptitle(f"{title}, mean {mean:{form}}", fontsize=10, **PLAIN_TEXT)
    for axes, column in zip(
        figure.subplots(1, len(columns), squeeze=False)[0], columns, strict=True
    ):
        values = percent[column]
        colours = ["#e45756" if value < 0 else "#4c78a8" for value in values]
        bars = axes.barh(range(len(column)), values.nan_to_num(0).tolist(), color=colours)
        texts = ["no positives" if value.isnan() else f"{value:{form}}" for value in values]
        backing = {"color": axes.get_facecolor(), "pad": 0}
        axes.bar_label(bars, texts, padding=3, fontsize=8, bbox=backing)
        axes.axvline(mean, color="0.4", linestyle="--", linewidth=0.8)
        axes.set_yticks(range(len(column)), [labels[k] for k in column], **PLAIN_TEXT)
        axes.set(xlim=limits, ylim=(rows - 0.4, -0.6))
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    return figure


def _percent(name: str, ap: Tensor, count: int | str) -> Tensor:
    check_shape(name, ap, count, hint="pass what mlcls.metrics.average_precision returns")
    if (outside := ap[(ap < 0) | (ap > 1)]).numel():
        raise ValueError(
            f"expected {name} in [0, 1], got {outside[0]:g}; divide percentages by 100"
        )
    return 100 * ap.detach().cpu().double()


def _labels(class_names: Sequence[str] | None, count: int, subset: str) -> list[str]:
    if not 1 <= count <= MAX_LABELS:
        raise ValueError(
            f"expected 1 to {MAX_LABELS} labels in one figure, got {count}; "
            f"plot some of them, as {subset}"
        )
    return [shortened(name, _NAME_LENGTH) for name in names_or_numbers(class_names, count)]
