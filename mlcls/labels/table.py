"""Ids, class names and targets from a table of labels."""

from collections.abc import Iterable
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import torch

from mlcls._checks import checked_class_names
from mlcls._targets import check_ignore_index
from mlcls.labels._columns import ABSENT, OTHER, PRESENT, UNKNOWN, read_ids, read_tags, read_values
from mlcls.labels._sheet import read_sheet
from mlcls.labels.cells import key_of, name_of
from mlcls.labels.label_table import LabelTable

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_TARGETS = 1 << 32


def read_table(
    source: "str | PathLike[str] | DataFrame",
    *,
    id: str | None = None,
    tags: str | None = None,
    separator: str | None = None,
    columns: Iterable[str] | None = None,
    value: str | None = None,
    present: Iterable[object] = (),
    absent: Iterable[object] = (),
    unknown: Iterable[object] = (),
    class_names: Iterable[str] | None = None,
    ignore_index: int = -1,
    encoding: str = "utf-8",
) -> LabelTable:
    """Read a table of labels in one of three layouts. This needs the extra `tables`.

    ```text
    tags="tags", separator="|"    columns=["cat", "dog"]    tags="tag", value="seen"

    image,tags                    image,cat,dog             image,tag,seen
    a.jpg,cat|dog                 a.jpg,1,1                 a.jpg,cat,1
    b.jpg,                        b.jpg,0,0                 a.jpg,dog,0
    ```

    A tag that is not listed is absent in the first layout, and unknown in the third. Rows with the
    same id are one image. Columns that are not named are never labels. A table that could be
    misread, as with a forgotten `separator`, raises a `ValueError` with the cause and the fix.

    Args:
        source: A DataFrame, an `.xlsx` or `.parquet` file, or a text file, plain or `.gz`, with a
            comma, tab, semicolon or bar between its cells. Titles above the header are skipped.
        id: The column of ids, by default the first. Ids stay text.
        tags: The column of tags. A cell holds a tag, several, a list of them, or nothing.
        separator: What stands between the tags of one cell, such as `"|"` or `" "`. Without it
            or `class_names`, a cell that holds a space or a separator is refused.
        columns: One column for each class, which is named after it.
        value: The column that says whether the row's tag is present (1) or absent (0).
        present: Other values that mean present, such as `["YES"]` or `["x"]`.
        absent: Other values that mean absent, such as `[-1]`, or `[""]` for an empty cell. In the
            first layout, tags that name no class, such as `["No Finding"]`.
        unknown: Values that mean unknown. In the first layout, tags that leave all unlisted
            classes of their image unknown.
        class_names: The classes in the order wanted, such as those of the training table. They
            are taken as written, however odd. By default, tags are sorted, numbers by their
            value, and `columns` keep their order.
        ignore_index: The target of an unknown label.
        encoding: That of a text file, such as `"cp1252"` or `"utf-16"` from Excel.

    Returns:
        The N `ids` in order of appearance, the K `class_names`, and float32 `targets` (N, K).

    Examples:
        >>> import pandas as pd
        >>> from mlcls.labels import read_table
        >>> frame = pd.DataFrame({"image": ["007", "008"], "tags": ["dog|cat", ""]})
        >>> read_table(frame, tags="tags", separator="|").class_names
        ['cat', 'dog']
    """
    _check_layout(tags, separator, columns, value)
    if ignore_index is None:
        raise TypeError("expected ignore_index to be an integer, got None")
    check_ignore_index(ignore_index)
    declared = _declared({PRESENT: present, ABSENT: absent, UNKNOWN: unknown})
    names = [] if class_names is None else checked_class_names(class_names, to_look_up=True)
    coded = [] if value is None else [name_of(value)]
    coded = coded if columns is None else _checked_columns(columns, names)
    if not coded and PRESENT in declared.values():
        raise ValueError("expected present only with columns or value; a listed tag is present")

    labelled = coded if tags is None else [name_of(tags), *coded]
    sheet = read_sheet(source, labelled, None if id is None else name_of(id), coded, encoding)
    positions = [sheet.position(name) for name in labelled]
    if len(set(positions)) < len(positions):
        raise ValueError(f"{sheet.name}: expected different columns, got one named twice")
    sheet, ids, images = read_ids(sheet, id, positions)

    def enter(images: np.ndarray, classes: np.ndarray, values: np.ndarray) -> None:
        """Write the known labels, and refuse two that disagree."""
        images, classes, values = (each[values != UNKNOWN] for each in (images, classes, values))
        labels[images, classes] = values
        for first in np.flatnonzero(labels[images, classes] != values):
            raise ValueError(
                f"{sheet.name}: expected the rows of id {ids[images[first]]!r} to agree on "
                f"{names[classes[first]]!r}, got both present and absent; drop one, or check id="
            )

    if tags is None:
        names = names or coded
        labels = np.full((len(ids), len(names)), UNKNOWN, np.int8, order="F")
        for k, column in enumerate(positions):
            if len(images) == len(ids):
                labels[:, k] = read_values(sheet, column, declared)
            else:
                enter(images, np.full(len(images), k), read_values(sheet, column, declared))
    else:
        # A tag that is declared absent names no class, and one declared unknown marks its image.
        special = {key: UNKNOWN if m == UNKNOWN else OTHER for key, m in declared.items()}
        special = {"": OTHER} | ({} if coded else special)
        names, rows, classes = read_tags(sheet, positions[0], separator, names, special)
        if len(ids) * len(names) > MAX_TARGETS:
            raise ValueError(
                f"{sheet.name}: expected at most {MAX_TARGETS:,} targets, got {len(ids):,} ids by "
                f"{len(names):,} classes; check tags=, or read the table in parts"
            )
        labels = np.full((len(ids), len(names)), UNKNOWN if coded else ABSENT, np.int8)
        labels[images[rows[classes == UNKNOWN]]] = UNKNOWN
        rows, classes = rows[classes >= 0], classes[classes >= 0]
        if coded:
            tagged = sheet._replace(cells=sheet.cells.iloc[rows])
            enter(images[rows], classes, read_values(tagged, positions[1], declared))
        else:
            labels[images[rows], classes] = PRESENT

    targets = labels.astype(np.float32, order="C")
    if ignore_index != UNKNOWN:
        targets[labels == UNKNOWN] = ignore_index
    table = LabelTable(ids, names, torch.from_numpy(targets))
    table._keep_columns(sheet, [c for c in range(len(sheet.header)) if c not in positions], images)
    return table


def _declared(given: dict[int, Iterable[object]]) -> dict[str, int]:
    """The meaning of each value that the caller declared."""
    declared: dict[str, int] = {}
    for meaning, values in given.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        for value in values if is_list else [values]:
            if declared.setdefault(key_of(value), meaning) != meaning:
                raise ValueError(f"expected one meaning for {value!r}, got it in both lists")
    return declared


def _check_layout(tags: object, separator: object, columns: object, value: object) -> None:
    if (tags is None) == (columns is None):
        got = "neither" if tags is None else "both"
        raise ValueError(f"expected tags='column', or columns=[...] with one per class, got {got}")
    if columns is not None and (separator, value) != (None, None):
        raise ValueError("expected separator and value only with tags, got them with columns")
    if not isinstance(tags, str | int | None):
        raise TypeError(f"expected tags to name one column, got {tags!r}; for more, pass columns")
    if separator is not None and not (isinstance(separator, str) and separator):
        raise ValueError(f"expected separator to be text such as '|' or ' ', got {separator!r}")


def _checked_columns(columns: Iterable[str], class_names: list[str]) -> list[str]:
    """The columns' names, in the order of the classes."""
    try:
        names = checked_class_names(columns, to_show=True)
        names = checked_class_names(map(name_of, names), to_look_up=True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"columns name the classes: {error}") from None
    ordered = [name_of(name) for name in class_names] or names
    if odd := sorted(set(ordered) ^ set(names)):
        raise ValueError(f"expected columns and class_names to be alike, got {odd} in only one")
    return ordered
