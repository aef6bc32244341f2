"""A table's header: the first line that holds the columns that the caller named."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from os import PathLike
from typing import NamedTuple

from mlcls.labels._cells import name_of
from mlcls.labels._lines import (
    TOO_LONG,
    bounded_lines,
    encoding_problem,
    excerpt,
    is_too_long,
    line_error,
    open_text,
)
from mlcls.labels._names import nearest_name

MAX_HEADER_LINE = 50


class Header(NamedTuple):
    names: list[str]
    delimiter: str
    last_line: int
    widest_row: int


def find_header(path: str | PathLike[str], named: list[str], *, allow_spaces: bool) -> Header:
    """The delimiter is the one that sets the named columns apart, so nothing is guessed."""
    top = list(_top_lines(path))
    wanted = _folded(named)
    # A space can be a delimiter only where a shifted cell would be refused, so not between tags.
    readings = [h for delimiter in ",\t;|" + " " * allow_spaces for h in _readings(top, delimiter)]
    if not readings:
        got = "only blank lines" if top else "an empty file"
        raise ValueError(
            f"{path}: expected a header in the first {MAX_HEADER_LINE} lines, got {got}"
        )
    # The nearest miss is the reading with the most columns found. A title has a single cell.
    best = max(
        readings,
        key=lambda h: (
            len(wanted & _folded(h.names)),
            len(h.names) > 1,
            h.delimiter != " ",
            -h.last_line,
        ),
    )
    if missing := [name for name in named if name.casefold() not in _folded(best.names)]:
        raise ValueError(
            f"{path}: {no_column(missing[0], best.names)}. The header must be within the first "
            f"{MAX_HEADER_LINE} lines, with a comma, tab, semicolon or bar between the names"
        )
    if best.delimiter == " " and best.widest_row == len(best.names) + 1:
        return best._replace(names=["", *best.names])  # CelebA has no name for its ids.
    return best


def _folded(names: list[str]) -> set[str]:
    return {name.casefold() for name in names}


def no_column(column: str, names: list[str]) -> str:
    return f"expected a column {column!r}, got {excerpt(', '.join(names))}" + (
        f"; the nearest is {nearest_name(column, names)!r}" if names else ""
    )


def _top_lines(path: str | PathLike[str]) -> Iterator[str]:
    with open_text(path, errors="surrogateescape") as (text, _):
        for number, line in enumerate(islice(bounded_lines(text), MAX_HEADER_LINE + 1), start=1):
            if problem := encoding_problem(line):
                raise line_error(
                    path, number, f"{problem}. For a workbook, pass pandas.read_excel(path)"
                )
            if is_too_long(line):
                raise line_error(path, number, TOO_LONG)
            yield line


def _readings(top: list[str], delimiter: str) -> Iterator[Header]:
    """Each row that is not blank, as the header that it would be with this delimiter."""
    lines = (line.strip() for line in top) if delimiter == " " else top
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    rows = []
    with suppress(csv.Error):  # With the wrong delimiter, a whole line is one over-long cell.
        for cells in reader:
            rows.append((reader.line_num, cells))
    for index, (line, cells) in enumerate(rows):
        if line <= MAX_HEADER_LINE and any(names := [name_of(cell) for cell in cells]):
            yield Header(names, delimiter, line, max(len(later) for _, later in rows[index:]))
