"""Ids, class names and targets from a table of labels."""

import re
import warnings
from collections.abc import Iterable, Iterator
from os import PathLike
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from mlcls._checks import checked_class_names
from mlcls._targets import check_ignore_index
from mlcls.labels._cells import Meanings, name_of
from mlcls.labels._layouts import Reader
from mlcls.labels._sheet import Sheet, open_sheet

if TYPE_CHECKING:
    from pandas import DataFrame

# What spreadsheets, databases and chat programs put under a table.
_FOOTER = r"(grand )?totals?:?|sum:?|\(\d+ rows?\)|[-=`]+|#+ .*"


class LabelTable(NamedTuple):
    """What `read_table` returns. Row i of `targets` belongs to `ids[i]`."""

    ids: list[str]
    class_names: list[str]
    targets: Tensor


def read_table(
    source: "str | PathLike[str] | DataFrame",
    *,
    id: str | None = None,
    tags: str | None = None,
    separator: str | None = None,
    columns: Iterable[str] | None = None,
    value: str | None = None,
    absent: Iterable[Any] = (),
    unknown: Iterable[Any] = (),
    class_names: Iterable[str] | None = None,
    ignore_index: int = -1,
) -> LabelTable:
    """Read a table of labels in one of three layouts. This needs the extra `tables`.

    ```text
    tags="tags", separator="|"    columns=["cat", "dog"]    tags="tag", value="seen"

    image,tags                    image,cat,dog             image,tag,seen
    a.jpg,cat|dog                 a.jpg,1,1                 a.jpg,cat,1
    b.jpg,                        b.jpg,0,0                 a.jpg,dog,0
    ```

    A tag that is not listed is absent in the first layout, and unknown in the third. Rows with the
    same id are one image. Columns that are not named are never labels.

    Args:
        source: A DataFrame, or a UTF-8 file, plain or `.gz`, with a comma, tab, semicolon or bar
            between its cells. Titles above the header are skipped.
        id: The column of ids, by default the first. Ids stay text.
        tags: The column of tags. A cell holds a tag, several, a list of them, or nothing.
        separator: What stands between the tags of one cell, such as `"|"` or `" "`.
        columns: One column for each class, which is named after it.
        value: The column that says whether the row's tag is present (1) or absent (0).
        absent: Other values that mean absent, such as `[-1]`, or `[""]` for an empty cell. In the
            first layout, tags that name no class, such as `["No Finding"]`.
        unknown: Values that mean unknown. In the first layout, tags that leave all unlisted
            classes of their image unknown.
        class_names: The classes in the order wanted, such as those of the training table. By
            default, tags are sorted, numbers by their value, and `columns` keep their order.
        ignore_index: The target of an unknown label.

    Returns:
        The N `ids` in order of appearance, the K `class_names`, and float32 `targets` (N, K).

    Raises:
        ValueError: With the row and column of a value that is not declared, a tag that is not in
            `class_names`, or a label that contradicts an earlier one.

    Warns:
        UserWarning: If tags differ only in case, or look as if another `separator` were meant, or
            if the ids look like row numbers or end in a total.

    Examples:
        >>> import pandas as pd
        >>> from mlcls.labels import read_table
        >>> frame = pd.DataFrame({"image": ["007", "008"], "tags": ["dog|cat", ""]})
        >>> read_table(frame, tags="tags", separator="|")
        LabelTable(ids=['007', '008'], class_names=['cat', 'dog'], targets=tensor([[1., 1.],
                [0., 0.]]))
    """
    _check_layout(tags, separator, columns, value)
    if ignore_index is None:
        raise TypeError("expected ignore_index to be an integer, got None")
    check_ignore_index(ignore_index)
    meanings = Meanings(absent, unknown)
    if class_names is not None:
        class_names = checked_class_names(class_names, to_look_up=True)
    if columns is not None:
        columns = _checked_columns(columns, class_names)
        class_names = class_names or columns

    coded = columns or ([] if value is None else [name_of(value)])
    labelled = ([] if tags is None else [name_of(tags)]) + coded
    with open_sheet(source, labelled + ([] if id is None else [name_of(id)]), coded) as sheet:
        positions = [sheet.position(name) for name in labelled]
        if len(set(positions)) < len(positions):
            raise ValueError(f"{sheet.name}: expected different columns, got one named twice")
        id_position = _id_position(sheet, id, positions)
        reader = Reader(sheet, id_position, meanings, class_names)
        if columns is not None:
            targets = reader.read_columns(positions)
        else:
            targets = reader.read_tags(*positions, separator=separator)

    if ignore_index != -1:
        targets[targets < 0] = ignore_index
    table = LabelTable(
        list(reader.ids), class_names or reader.class_names, torch.from_numpy(targets)
    )
    doubts = list(_case_doubts(table.class_names))
    if class_names is None:
        doubts += _separator_doubts(table.class_names, separator)
    if id is None and len(sheet.header) > len(positions) + 1:
        doubts += _id_doubts(table.ids, sheet.header[id_position])
    if re.fullmatch(_FOOTER, table.ids[-1], re.IGNORECASE):
        doubts.append(
            f"the last row, {table.ids[-1]!r}, was read as an image; delete it if it is none"
        )
    for doubt in doubts:
        warnings.warn(f"{sheet.name}: {doubt}", stacklevel=2)
    return table


def _check_layout(tags: object, separator: object, columns: object, value: object) -> None:
    if (tags is None) == (columns is None):
        raise ValueError(
            "expected either tags='column' for a column of tags, or columns=[...] for one column "
            f"per class, got {'neither' if tags is None else 'both'}"
        )
    if columns is not None and (separator, value) != (None, None):
        raise ValueError(
            "expected separator and value only with tags, got them with columns; the delimiter "
            "between cells is found from the header"
        )
    if not isinstance(tags, str | int | None):
        raise TypeError(
            f"expected tags to name one column, got {tags!r}; for a column per class, pass columns"
        )
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ValueError(f"expected separator to be text such as '|' or ' ', got {separator!r}")


def _checked_columns(columns: Iterable[str], class_names: list[str] | None) -> list[str]:
    """The columns' names, in the order of the classes."""
    try:
        names = checked_class_names(columns, to_show=True)
        names = checked_class_names(map(name_of, names), to_look_up=True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"columns name the classes: {error}") from None
    if class_names is None:
        return names
    ordered = [name_of(name) for name in class_names]
    if set(ordered) != set(names):
        raise ValueError(
            "expected columns and class_names to hold the same names, got "
            f"{sorted(set(ordered) ^ set(names))} in only one of them"
        )
    return ordered


def _id_position(sheet: Sheet, id: str | None, labelled: list[int]) -> int:
    position = 0 if id is None else sheet.position(name_of(id))
    if position in labelled:
        raise ValueError(
            f"{sheet.name}: expected a column of ids, got {sheet.header[position]!r}, which holds "
            "labels; name the ids with id=, or number a DataFrame's rows with reset_index()"
        )
    return position


def _case_doubts(class_names: list[str]) -> Iterator[str]:
    spellings: dict[str, list[str]] = {}
    for name in class_names:
        spellings.setdefault(name.casefold(), []).append(name)
    if alike := [names for names in spellings.values() if len(names) > 1]:
        yield f"tags that differ only in case were read as different classes: {alike}"


def _separator_doubts(class_names: list[str], separator: str | None) -> Iterator[str]:
    for mark in "|;," + " " * (separator is None):
        joined = [name for name in class_names if mark in name]
        pieces = {piece.strip() for name in class_names for piece in name.split(mark)}
        # Names do hold commas and spaces, but then to split them makes more names, not fewer.
        if joined and mark != separator and (mark in "|;" or len(pieces) < len(class_names)):
            yield (
                f"{joined[0]!r} was read as one tag; if it is several, pass separator={mark!r}, "
                "and if not, pass class_names"
            )
            return


def _id_doubts(ids: list[str], column: str) -> Iterator[str]:
    if re.fullmatch(r"(Unnamed: \d+)?", column) and all(map(str.isdecimal, ids)):
        yield "the ids come from a first column without a name, like row numbers; pass id="
