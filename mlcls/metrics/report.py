"""The result of an evaluation: plain numbers for loggers, tables for people."""

import math
from collections.abc import Mapping, Sequence

from torch import Tensor

from mlcls._checks import check_choice, checked_class_names

_LABEL_SCORES = ("mAP", "AUROC", "CP", "CR", "CF1", "macro_F1", "OP", "OR", "OF1")
_ATTRIBUTE_SCORES = ("mA", "image_accuracy", "image_precision", "image_recall", "image_F1")


class Report(dict[str, float]):
    """What `multilabel_metrics` and `MultiLabelMetrics.compute` return.

    It is a dict of Python floats in [0, 1], and prints in percent as a paper's results table.

    Attributes:
        per_class: `"AP"`, `"AUROC"`, `"precision"`, `"recall"`, `"F1"` and `"positives"`, each of
            shape (K,).
        intervals: For each of those but `"positives"`, the (K, 2) ends of a 95% interval.
        num_images: The number of images that were counted.

    Examples:
        >>> import torch
        >>> from mlcls.metrics import multilabel_metrics
        >>> logits = torch.tensor([[2.0, 1.0], [-1.0, 3.0]])
        >>> report = multilabel_metrics(logits, torch.tensor([[1, 0], [0, 1]]))
        >>> report["CP"]
        0.75
        >>> report.per_class["precision"][1], report.intervals["precision"][1]
        (tensor(0.5000, dtype=torch.float64), tensor([0.0945, 0.9055], dtype=torch.float64))
    """

    # All but the values are optional, as Lightning and others copy a mapping by calling its type.
    def __init__(
        self,
        values: Mapping[str, float],
        *,
        per_class: Mapping[str, Tensor] | None = None,
        intervals: Mapping[str, Tensor] | None = None,
        num_images: int = 0,
        caption: str = "",
    ) -> None:
        super().__init__(values)
        self.per_class = dict(per_class or {})
        self.intervals = dict(intervals or {})
        self.num_images = num_images
        self._caption = caption
        self._computed_keys = list(self)

    @property
    def classes_without_positives(self) -> int:
        """How many classes have no AP, and are left out of mAP."""
        return int((self.per_class["positives"] == 0).sum())

    def per_class_table(
        self, class_names: Sequence[str] | None = None, *, sort_by: str | None = None
    ) -> str:
        """One line for each class, in percent, with 95% intervals in brackets.

        Args:
            class_names: The K names in class order. By default the classes are numbered.
            sort_by: A key of `per_class`, to put the lowest values first.
        """
        classes = list(range(len(self.per_class["AP"])))
        names = checked_class_names(
            classes if class_names is None else class_names, len(classes), to_show=True
        )
        if sort_by is not None:
            check_choice("sort_by", sort_by, self.per_class)
            classes = self.per_class[sort_by].argsort(stable=True).tolist()
        columns = [[key, *self._column(key, classes)] for key in self.per_class]
        # Names come last, where neither their length nor their script can shift a column.
        labels = ["class", *(_one_line(names[k]) for k in classes)]
        lines = _aligned(list(zip(*columns, strict=True)))
        return "\n".join(f"{line}  {label}" for line, label in zip(lines, labels, strict=True))

    def _column(self, key: str, classes: list[int]) -> list[str]:
        cells = list(
            map(str if key == "positives" else _percent, self.per_class[key][classes].tolist())
        )
        if key not in self.intervals:
            return cells
        ends = (100 * self.intervals[key][classes]).tolist()
        brackets = ["" if math.isnan(low) else f"({low:.0f}-{high:.0f})" for low, high in ends]
        return _aligned(list(zip(cells, brackets, strict=True)), gap=" ")

    def __repr__(self) -> str:
        if not self._caption or list(self) != self._computed_keys:  # the table would hide edits
            return super().__repr__()
        rows = [["", *_LABEL_SCORES], ["all", *self._cells(_LABEL_SCORES)]]
        for k in (key.removeprefix("CP_top") for key in self if key.startswith("CP_top")):
            rows.append([f"top-{k}", *self._cells([f"{key}_top{k}" for key in _LABEL_SCORES])])
        attributes = [_ATTRIBUTE_SCORES, self._cells(_ATTRIBUTE_SCORES)]
        return "\n".join([*_aligned(rows), "", *_aligned(attributes), "", self._caption])

    def _cells(self, keys: Sequence[str]) -> list[str]:
        return [_percent(self[key]) if key in self else "" for key in keys]


def _percent(value: float) -> str:
    return "-" if math.isnan(value) else f"{100 * value:.1f}"


def _one_line(name: str) -> str:
    return "".join(ascii(c)[1:-1] if c < " " else c for c in name)


def _aligned(rows: Sequence[Sequence[str]], gap: str = "  ") -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [gap.join(map(str.rjust, row, widths)) for row in rows]
