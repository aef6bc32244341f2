"""Which image each row of a table is about."""

import re
from posixpath import normpath

import numpy as np

from mlcls.labels._cells import NO_ID, name_of, text_of, unescaped
from mlcls.labels._sheet import Sheet

_NO_ID = (
    "expected an id, got {!r}, which reads as a total, a comment or a spreadsheet's damage; delete "
    "or mend the row or, if this is an id, {}"
)


def with_ids(sheet: Sheet, id: str | None, used: list[int]) -> tuple[Sheet, list[str], np.ndarray]:
    """The rows that are not blank, the ids as they appear, and the number of each row's id."""
    from pandas import factorize

    header, cells = sheet.header, sheet.cells
    filled = (i for i, name in enumerate(header) if name or any(map(text_of, cells[i])))
    column = next(filled) if id is None else sheet.position(name_of(id))
    if column in used:
        raise ValueError(
            f"{sheet.name}: expected a column of ids, got {header[column]!r}, which holds labels; "
            "name the ids with id=, or number a DataFrame's rows with reset_index()"
        )
    names, (codes, distinct) = {name.casefold() for name in header}, sheet.distinct(column)
    texts = [text_of(cell) for cell in distinct]
    is_odd = [t[:1] in "\ufeff" or t.casefold() in names or NO_ID.fullmatch(t) for t in texts]
    for row in np.flatnonzero(np.array(is_odd, bool)[codes]):
        text, beside = texts[codes[row]], {name_of(c).casefold() for c in cells.iloc[row]} - {""}
        if len(beside & names) > 1 or text[:1] == "\ufeff":
            raise sheet.error(row, column, "expected an id, got the header again; delete the row")
        if beside and not text:
            raise sheet.error(row, column, "expected an id; fill it in, or name the ids with id=")
        if NO_ID.fullmatch(text):
            raise sheet.error(row, column, _NO_ID.format(text, "put an apostrophe before it"))
    # `a.jpg` and `./a.jpg` are one image, under the spelling that comes first.
    texts = [unescaped(t) for t in texts]
    paths = [normpath(t.replace("\\", "/")) if "/" in t or "\\" in t else t or None for t in texts]
    numbers, _ = factorize(np.array(paths, object))
    _, firsts = np.unique(numbers, return_index=True)
    if not (ids := [texts[first] for first in firsts.tolist() if texts[first]]):
        raise ValueError(f"{sheet.name}: expected rows under the header, got none")
    images = numbers[codes]
    cells, images = (each[images >= 0] if images.min() < 0 else each for each in (cells, images))
    sheet = sheet._replace(cells=cells, id_column=column)
    if id is None:
        _check_choice(sheet, column, used, ids, images)

    # A total in any language is text below file names or numbers, with no label beside it.
    last = f"{ids[-1]},{text_of(cells[used[0]].iloc[-1])}"
    is_bare = len(ids) > 3 and re.fullmatch(r"[^\d.,]+,([2-9]|\d\d+)?", last)
    if is_bare and all(re.search(r"[\d.]", other) for other in ids[:-1]):
        raise sheet.error(-1, column, _NO_ID.format(ids[-1], "move it up"))
    return sheet, ids, images


def _check_choice(sheet: Sheet, column: int, used: list, ids: list, images: np.ndarray) -> None:
    """The first column holds the ids only if no other has a better claim."""
    header = sheet.header
    ask = f"pass id= with the column of ids, or id={header[column]!r} if it is this one"
    for other in sorted(set(range(column + 1, len(header))) - set(used)):
        if re.fullmatch(r"(Unnamed: \d+)?", header[column]) and all(map(str.isdecimal, ids)):
            raise ValueError(f"{sheet.name}: expected ids first, got row numbers; {ask}")
        codes, values = sheet.distinct(other) if len(ids) < len(images) else (images, [])
        # It has more values, and nearly each of them belongs to a single id.
        if len(ids) < len(values) >= 0.9 * len(set(codes * len(ids) + images)):
            raise ValueError(
                f"{sheet.name}: expected ids first, got {header[column]!r} with {len(ids):,} "
                f"values, where {header[other]!r} has {len(values):,}; {ask}"
            )
