"""Which image each row of a table is about."""

import re

import numpy as np

from mlcls.labels._cells import NO_ID, name_of, text_of, unescaped
from mlcls.labels._sheet import Sheet


def with_ids(sheet: Sheet, id: str | None, used: list[int]) -> tuple[Sheet, list[str], np.ndarray]:
    """The rows that are not blank, the ids as they appear, and the number of each row's id."""
    header, cells = sheet.header, sheet.cells
    filled = (i for i, name in enumerate(header) if name or any(map(text_of, cells[i])))
    column = next(filled) if id is None else sheet.position(name_of(id))
    if column in used:
        raise ValueError(
            f"{sheet.name}: expected a column of ids, got {header[column]!r}, which holds labels; "
            "name the ids with id=, or number a DataFrame's rows with reset_index()"
        )
    names = {name.casefold() for name in header} - {""}
    numbers: dict[str, int] = {}
    images = np.full(len(cells), -1)
    for row, text in enumerate(map(text_of, cells[column].tolist())):
        if not text:
            if any(map(text_of, cells.iloc[row])):
                raise sheet.error(row, column, "expected an id; fill it in, or name them with id=")
            continue
        beside = cells.iloc[row] if text.casefold() in names else []
        if text[0] == "\ufeff" or len(names & {name_of(cell).casefold() for cell in beside}) > 1:
            raise sheet.error(row, column, "expected an id, got the header again; delete the row")
        if NO_ID.fullmatch(text):
            raise sheet.error(row, column, _no_id(text, "put an apostrophe before it"))
        images[row] = numbers.setdefault(unescaped(text), len(numbers))
    if not (ids := list(numbers)):
        raise ValueError(f"{sheet.name}: expected rows under the header, got none")
    if images.min() < 0:
        cells, images = cells[images >= 0], images[images >= 0]
    sheet = sheet._replace(cells=cells, id_column=column)
    if id is None:
        _check_first_column(sheet, column, used, ids, images)

    # A total in any language is text below file names or numbers, with no label beside it.
    last = f"{ids[-1]},{text_of(cells[used[0]].iloc[-1])}"
    is_bare = len(ids) > 3 and re.fullmatch(r"[^\d.,]+,([2-9]|\d\d+)?", last)
    if is_bare and all(re.search(r"[\d.]", other) for other in ids[:-1]):
        raise sheet.error(-1, column, _no_id(ids[-1], "move it up"))
    return sheet, ids, images


def _no_id(text: str, way_out: str) -> str:
    return (
        f"expected an id, got {text!r}, which reads as a total, a comment or a spreadsheet's "
        f"damage; delete or mend the row or, if this is an id, {way_out}"
    )


def _check_first_column(
    sheet: Sheet, column: int, used: list[int], ids: list[str], images: np.ndarray
) -> None:
    """The first column holds the ids only if no other has a better claim."""
    name = sheet.header[column]
    ask = f"pass id= with the column of ids, or id={name!r} if it is this one"
    for other in sorted(set(range(column + 1, len(sheet.header))) - set(used)):
        if re.fullmatch(r"(Unnamed: \d+)?", name) and all(map(str.isdecimal, ids)):
            raise ValueError(f"{sheet.name}: expected ids first, got row numbers; {ask}")
        if len(ids) < len(images):
            codes, distinct = sheet.cells[other].map(text_of).factorize()
            # It has more values, and nearly each of them belongs to a single id.
            if len(ids) < len(distinct) >= 0.9 * len(np.unique(codes * len(ids) + images)):
                raise ValueError(
                    f"{sheet.name}: expected ids first, got {name!r} with {len(ids):,} values, "
                    f"where {sheet.header[other]!r} has {len(distinct):,}; {ask}"
                )
