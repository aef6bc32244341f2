"""From the rows of a table to targets, in which -1 is unknown."""

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mlcls._checks import checked_class_names
from mlcls.labels._cells import (
    ABSENT,
    INVALID,
    PRESENT,
    UNKNOWN,
    Meanings,
    name_of,
    tags_in,
    text_of,
)
from mlcls.labels._lines import excerpt
from mlcls.labels._names import nearest_name
from mlcls.labels._sheet import Sheet

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MAX_TARGETS = 1 << 32
# What a tag stands for if it is not the number of a class.
_BLANK, _NO_CLASS, _REST_UNKNOWN = -1, -2, -3


class _Pairs(NamedTuple):
    images: np.ndarray
    classes: np.ndarray
    values: np.ndarray


class Reader:
    """Numbers the ids and the classes of one table as they appear."""

    def __init__(
        self, sheet: Sheet, id_column: int, meanings: Meanings, class_names: list[str] | None
    ) -> None:
        self.sheet, self.id_column, self.meanings = sheet, id_column, meanings
        self.ids: dict[str, int] = {}
        self.class_names = class_names or []
        self._is_fixed = class_names is not None
        if class_names is not None:
            class_names = checked_class_names(map(name_of, class_names), to_look_up=True)
        self._classes = {name: number for number, name in enumerate(class_names or [])}

    def read_columns(self, columns: list[int]) -> np.ndarray:
        """One column for each class."""
        blocks = []
        for chunk, images in self._chunks():
            blocks.append((images, np.stack([self._values(chunk, c) for c in columns], axis=1)))
        targets = np.full((len(self.ids), len(columns)), UNKNOWN, dtype=np.float32)
        has_repeats = sum(len(images) for images, _ in blocks) > len(self.ids)
        for images, values in blocks:
            if has_repeats:
                rows, classes = np.nonzero(values != UNKNOWN)
                self._enter(targets, _Pairs(images[rows], classes, values[rows, classes]))
            else:
                targets[images] = values
        return targets

    def read_tags(
        self, column: int, value_column: int | None = None, *, separator: str | None
    ) -> np.ndarray:
        """A column of tags, which are present unless another column gives their value."""
        listed, partly_known = [], []
        for chunk, images in self._chunks():
            rows, classes = self._tags(chunk, column, separator, value_column is None)
            partly_known.append(images[rows[classes == _REST_UNKNOWN]])
            rows, classes = rows[classes >= 0], classes[classes >= 0]
            values = np.full(len(rows), PRESENT, dtype=np.int8)
            if value_column is not None:
                values = self._values(chunk.iloc[rows], value_column)
            known = values != UNKNOWN
            listed.append(_Pairs(images[rows[known]], classes[known], values[known]))
        if not self._classes:
            raise ValueError(
                f"{self.sheet.name}: expected a tag in column {self.sheet.header[column]!r}, got "
                "none; for a table without labels, pass class_names"
            )

        if not self._is_fixed:
            self.class_names = sorted(self._classes, key=_numbers_first)
        ordered = [self._classes[name_of(name)] for name in self.class_names]
        new_number = np.argsort(ordered)
        unlisted = ABSENT if value_column is None else UNKNOWN
        targets = np.full((len(self.ids), len(ordered)), unlisted, dtype=np.float32)
        targets[np.concatenate(partly_known)] = UNKNOWN
        for images, classes, values in listed:
            if value_column is None:
                targets[images, new_number[classes]] = PRESENT
            else:
                self._enter(targets, _Pairs(images, new_number[classes], values))
        return targets

    def _chunks(self) -> Iterator[tuple["DataFrame", np.ndarray]]:
        """The rows that are not blank, and the number of each one's image."""
        for chunk in self.sheet.chunks:
            ids = np.array([text_of(cell) for cell in chunk[self.id_column].tolist()], dtype=object)
            without_id = chunk[ids == ""]
            for row, cells in zip(without_id.index, without_id.to_numpy(object), strict=True):
                if any(map(text_of, cells)):
                    problem = (
                        "expected an id, got an empty cell; fill it in, or name the ids with id="
                    )
                    raise self.sheet.error(row, self.id_column, problem)
            chunk, ids = (chunk[ids != ""], ids[ids != ""]) if len(without_id) else (chunk, ids)
            for row in np.flatnonzero(ids == self.sheet.header[self.id_column]):
                if all(map(str.__eq__, map(name_of, chunk.iloc[row]), self.sheet.header)):
                    problem = "expected an id, got the header again; delete the row"
                    raise self.sheet.error(chunk.index[row], self.id_column, problem)

            numbers = self.ids
            yield chunk, np.array([numbers.setdefault(id, len(numbers)) for id in ids], np.int32)
            if len(self.ids) * len(self._classes) > MAX_TARGETS:
                raise ValueError(
                    f"{self.sheet.name}: expected at most {MAX_TARGETS:,} targets, got "
                    f"{len(self.ids):,} ids by {len(self._classes):,} classes so far; check tags= "
                    "and separator=, or read the table in parts with the same class_names"
                )
        if not self.ids:
            raise ValueError(f"{self.sheet.name}: expected rows under the header, got none")

    def _values(self, chunk: "DataFrame", column: int) -> np.ndarray:
        """PRESENT, ABSENT or UNKNOWN for each cell. Each distinct value is judged once."""
        codes, distinct = _factorize(chunk[column])
        values = np.array([self.meanings.of(cell) for cell in distinct], dtype=np.int8)[codes]
        if len(invalid := np.flatnonzero(values == INVALID)):
            problem = self.meanings.problem_with(distinct[codes[invalid[0]]])
            raise self._error(chunk, invalid[0], column, problem)
        return values

    def _tags(
        self, chunk: "DataFrame", column: int, separator: str | None, can_be_declared: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """The row and the class of each tag in a chunk."""
        tags: list[str] = []
        counts: list[int] = []
        try:
            for cell in chunk[column].tolist():
                listed = tags_in(cell, separator) or [""]
                tags += listed
                counts.append(len(listed))
        except ValueError as error:
            raise self._error(chunk, len(counts), column, str(error)) from None
        rows = np.arange(len(counts)).repeat(counts)

        numbers = dict.fromkeys(tags, _BLANK)
        for tag in numbers:
            try:
                numbers[tag] = self._class_of(tag, can_be_declared)
            except ValueError as error:
                raise self._error(chunk, rows[tags.index(tag)], column, str(error)) from None
        classes = np.fromiter(map(numbers.__getitem__, tags), np.int32)
        if can_be_declared and "" in self.meanings.unknown:
            has_tag = np.bincount(rows, classes != _BLANK) > 0
            classes[~has_tag[rows]] = _REST_UNKNOWN
        return rows, classes

    def _class_of(self, tag: str, can_be_declared: bool) -> int:
        if "\n" in tag.strip():
            raise ValueError(
                f"expected a tag on one line, got {excerpt(tag)}; close the cell's quote, or pass "
                "separator='\\n' if each line is a tag"
            )
        if not (name := name_of(tag)):
            return _BLANK
        if can_be_declared and name in self.meanings.unknown:
            return _REST_UNKNOWN
        if can_be_declared and name in self.meanings.absent:
            return _NO_CLASS
        if self._is_fixed and name not in self._classes:
            fix = f"drop it with absent=[{name!r}]" if can_be_declared else "drop its rows"
            raise ValueError(
                f"expected a tag among class_names, got {excerpt(name)}; the nearest is "
                f"{nearest_name(name, self._classes)!r}. Correct it, check separator=, or {fix}"
            )
        return self._classes.setdefault(name, len(self._classes))

    def _enter(self, targets: np.ndarray, pairs: _Pairs) -> None:
        """Write known labels over unknown ones, and refuse two that disagree."""
        images, classes, values = pairs
        earlier = targets[images, classes]
        targets[images, classes] = values
        disagree = (earlier == 1 - values) | (targets[images, classes] != values)
        if disagree.any():
            first = disagree.argmax()
            raise ValueError(
                f"{self.sheet.name}: expected the rows of id {list(self.ids)[images[first]]!r} to "
                f"agree on {self.class_names[classes[first]]!r}, got both present and absent; "
                "drop one of the rows, or check that id= names the column of ids"
            )

    def _error(self, chunk: "DataFrame", row: int, column: int, problem: str) -> ValueError:
        id = excerpt(text_of(chunk[self.id_column].iloc[row]))
        return self.sheet.error(f"{chunk.index[row]} (id {id})", column, problem)


def _factorize(cells: "Series") -> tuple[np.ndarray, list[Any]]:
    """The distinct cells, and which of them each cell is. The code -1 is a missing value."""
    if cells.dtype == "category":
        return cells.array.codes, [*cells.array.categories, None]
    codes, distinct = (cells.map(text_of) if cells.dtype == object else cells).factorize()
    return codes, [*distinct, None]


def _numbers_first(name: str) -> tuple[bool, float, str]:
    is_number = re.fullmatch(r"-?\d+(\.\d+)?", name)
    return not is_number, float(name) if is_number else 0, name
