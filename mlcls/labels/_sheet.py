"""The cells of a table under their header, from a file or a DataFrame. Pandas does the parsing."""

import csv
from collections.abc import Iterable, Iterator
from itertools import islice, product
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from mlcls.labels._cells import name_of, text_of, unescaped
from mlcls.labels._lines import encoding_problem, excerpt, line_error, numbered_lines, open_text
from mlcls.labels._names import nearest_name

if TYPE_CHECKING:
    from pandas import DataFrame

MAX_HEADER_ROW = 50
_ENCODINGS = "pass encoding=, such as 'cp1252' for Excel's CSV or 'utf-16' for its Unicode text"


class Sheet(NamedTuple):
    """The columns of `cells` are numbered as in `header`, and its index names the rows."""

    name: str
    header: list[str]
    cells: "DataFrame"
    id_column: int | None = None

    def position(self, column: str) -> int:
        """Where a column is. Its case matters only if that tells two columns apart."""
        _require(self.name, self.header, [column])
        alike = [i for i, name in enumerate(self.header) if _folded(name) == _folded(column)]
        found = [i for i in alike if self.header[i] == column] or alike
        if len(found) > 1:
            raise ValueError(
                f"{self.name}: expected one column {column!r}, got {len(found)}; rename the others"
            )
        return found[0]

    def distinct(self, column: int) -> tuple[np.ndarray, list]:
        """Which of a column's distinct cells each row has, and those, so as to judge each once."""
        try:
            codes, cells = self.cells[column].array.factorize(use_na_sentinel=False)
        except (TypeError, NotImplementedError):  # A list has no hash.
            codes, cells = np.arange(len(self.cells)), self.cells[column]
        return codes, cells.tolist()

    def error(self, row: int | np.integer, column: int, problem: str) -> ValueError:
        place = f"row {self.cells.index[row]}"
        if self.id_column not in (None, column):
            place += f" (id {excerpt(text_of(self.cells[self.id_column].iloc[row]))})"
        return ValueError(f"{self.name}, {place}, column {self.header[column]!r}: {problem}")


def read_sheet(source: object, named: list[str], coded: list[str], encoding: str) -> Sheet:
    """Read a table that has the `named` columns, of which the `coded` hold 0, 1 and the like."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("reading a table needs pandas: pip install 'mlcls[tables]'") from error

    if isinstance(source, pandas.DataFrame):
        return _from_frame("the DataFrame", source)
    if not isinstance(source, str | PathLike):
        raise TypeError(f"expected a path or a pandas DataFrame, got {type(source).__name__}")
    path = Path(source).expanduser()
    if path.suffix.lower() == ".parquet":
        return _from_frame(str(path), pandas.read_parquet(path))
    if path.suffix.lower() == ".xlsx":
        pages = pandas.read_excel(path, None, header=None, dtype=object, na_filter=False)
        return _from_workbook(path, pages, named)
    limit = csv.field_size_limit(1 << 20)
    try:
        return _from_text(path, named, coded, encoding)
    except (pandas.errors.ParserError, csv.Error, UnicodeError) as error:
        raise ValueError(f"{path}: {error}; close each quote, and check encoding=") from error
    finally:
        csv.field_size_limit(limit)


def _from_frame(name: str, frame: "DataFrame") -> Sheet:
    # An index that holds more than row numbers comes first, as it does in a saved file.
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    levels = [x for x in levels if (x.name or x.dtype.kind not in "iu") and x.name not in frame]
    header = _names([*(level.name for level in levels), *frame.columns])
    cells = frame.set_axis(range(len(levels), len(header)), axis=1)
    for position, level in enumerate(levels):
        cells.insert(position, position, level)
    return Sheet(name, header, cells)


def _from_workbook(path: Path, pages: dict[str, "DataFrame"], named: list[str]) -> Sheet:
    sheets = []
    for title, cells in pages.items():
        # An empty cell is "" here, so only a failed formula is missing.
        cells = cells.mask(cells.isna(), "#N/A").set_axis(cells.index + 1)
        top = [_names(row) for row in cells.head(MAX_HEADER_ROW).to_numpy()] or [[]]
        header = max(top, key=lambda names: _fit(names, named))
        sheets.append(Sheet(f"{path}, sheet {title!r}", header, cells[top.index(header) + 1 :]))
    best, *others = sorted(sheets, key=lambda sheet: _fit(sheet.header, named), reverse=True)
    _require(best.name, best.header, named)
    if others and _fit(others[0].header, named)[0] == len(named):
        raise ValueError(
            f"{best.name}: expected one sheet with these columns, got several; choose one with "
            "pandas.read_excel(path, sheet_name, dtype=str, keep_default_na=False)"
        )
    width = len(_trimmed(best.header))
    for row in np.flatnonzero((best.cells.iloc[:, width:] != "").any(axis=1)):
        raise best.error(row, width, "expected no cell under no name; give each column a name")
    return best


def _from_text(path: Path, named: list[str], coded: list[str], encoding: str) -> Sheet:
    import pandas

    top = list(islice(_lines(path, encoding), MAX_HEADER_ROW + 1))
    # The delimiter is the one that sets the named columns apart, so nothing is guessed. A space
    # can be one only where a shifted cell would be refused, so not between tags.
    readings = []
    for row, mark in product(range(min(len(top), MAX_HEADER_ROW)), ",\t;|" + " " * bool(coded)):
        rest = [top[row].strip() if mark == " " else top[row], *top[row + 1 :]]
        record = next(csv.reader(rest, delimiter=mark, skipinitialspace=True))
        readings.append((_names(record), mark, row + 1 + "".join(record).count("\n")))
    header, delimiter, above = max(
        readings, key=lambda r: (*_fit(r[0], named), r[1] != " "), default=([], ",", 0)
    )
    _require(path, header, named)
    header = _trimmed(header)
    lines: Iterator[str] = islice(_lines(path, encoding), above, None)
    if delimiter == " ":
        lines = (" ".join(line.split()) for line in lines)
        if len("".join(top[above : above + 1]).split()) == len(header) + 1:
            header.insert(0, "")  # CelebA has no name for its ids.
    is_kept = np.fromiter(_checked_rows(path, lines, delimiter, len(header), above + 1), bool)
    if not is_kept.any():
        return Sheet(str(path), header, pandas.DataFrame(columns=range(len(header))))

    few = set(map(_folded, coded))
    with open_text(path, encoding) as (text, _):
        for _ in range(above):
            text.readline()
        chunks = pandas.read_csv(
            text,
            sep=r"\s+" if delimiter == " " else delimiter,
            header=None,
            usecols=range(len(header)),
            dtype={i: "category" if _folded(n) in few else object for i, n in enumerate(header)},
            skiprows=set(np.flatnonzero(~is_kept).tolist()),
            skip_blank_lines=False,
            skipinitialspace=True,
            na_filter=False,
            low_memory=False,
            chunksize=1 + 4_000_000 // len(header),
        )
        cells = pandas.concat(chunks)
    return Sheet(str(path), header, cells.set_axis(np.flatnonzero(is_kept) + above + 1))


def _lines(path: Path, encoding: str) -> Iterator[str]:
    for number, line in numbered_lines(path, encoding=encoding):
        if "\0" in line or (not line.isascii() and encoding_problem(line)):
            problem = encoding_problem(line, encoding.upper()) or "expected text, got a zero byte"
            raise line_error(path, number, f"{problem}. Or {_ENCODINGS}")
        yield line.lstrip("\ufeff")


def _checked_rows(
    path: Path, lines: Iterator[str], delimiter: str, width: int, first: int
) -> Iterator[bool]:
    """Whether each row holds cells. Pandas would pad a short row, and follow a stray quote."""
    held: list[str] = []  # Most lines need no reader. It takes further ones inside quotes.
    fed = iter(lambda: held.pop() if held else next(lines, ""), "")
    reader = csv.reader(fed, delimiter=delimiter, skipinitialspace=True)
    for row, line in enumerate(lines, first):
        if '"' not in line and line.count(delimiter) == width - 1:
            yield True
            continue
        held.append(line)
        before, cells = reader.line_num, next(reader)
        if len(cells) == width and reader.line_num == before + 1:
            yield True
            continue
        spanned = [part for part in delimiter.join(cells).split("\n") if part.strip()]
        if len(spanned) > 1 and all(part.count(delimiter) >= width - 1 for part in spanned):
            raise ValueError(
                f"{path}, row {row}: expected a row on one line, got a quote that takes in the "
                f"next {len(spanned) - 1}; close each quote or, if these lines are one cell, read "
                "the file with pandas and pass the DataFrame"
            )
        has_text = any(map(str.strip, cells))
        if has_text and (len(cells) < width or any(map(str.strip, cells[width:]))):
            short = f"the row is cut short: complete it, with {delimiter!r} before empty cells too"
            long = f"give each column a name, or put a cell with {delimiter!r} in double quotes"
            raise ValueError(
                f"{path}, row {row}: expected the header's {width} cells, got {len(cells)} in "
                f"{excerpt(line.strip())}; {short if len(cells) < width else long}"
            )
        yield has_text


def _trimmed(header: list[str]) -> list[str]:
    """A delimiter at the end of the header makes no column."""
    return header[: max(position for position, name in enumerate(header) if name) + 1]


def _names(cells: Iterable[object]) -> list[str]:
    return [name_of(unescaped(name_of(cell))) for cell in cells]


def _folded(name: str) -> str:
    return name.lstrip("'").casefold()


def _fit(names: list[str], named: list[str]) -> tuple[int, bool]:
    """How much a row looks like the header. A title has a single cell."""
    found = set(map(_folded, names))
    return sum(_folded(name) in found for name in named), len(found - {""}) > 1


def _require(source: object, header: list[str], named: list[str]) -> None:
    found = set(map(_folded, header))
    if missing := [name for name in named if _folded(name) not in found]:
        got = excerpt(", ".join(header)) if any(header) else "an empty file or blank rows"
        nearest = f"; the nearest is {nearest_name(missing[0], header)!r}" if any(header) else ""
        raise ValueError(
            f"{source}: expected a column {missing[0]!r}, got {got}{nearest}. The header must be "
            f"in the first {MAX_HEADER_ROW} lines, with commas, tabs, semicolons or bars"
        )
