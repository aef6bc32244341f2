"""The cells of a table under their header, from a file or a DataFrame. Pandas does the parsing."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from io import BytesIO
from itertools import islice, product
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple
from xml.etree.ElementTree import iterparse
from zipfile import ZipFile

import numpy as np

from mlcls.labels._lines import encoding_problem, excerpt, line_error, numbered_lines, open_text
from mlcls.labels._names import nearest_name
from mlcls.labels.cells import is_missing, is_text, name_of, text_of, unescaped

if TYPE_CHECKING:
    from pandas import DataFrame, ExcelFile

MAX_HEADER_ROW = 50
_ENCODINGS = "pass encoding=, such as 'cp1252' for Excel's CSV or 'utf-16' for its Unicode text"
# Where a workbook has no value though it shows one, these stand in, and read as damage.
_NO_RESULT, _MERGED = "#UNCALCULATED!", "#MERGED!"
_GAPS = {
    _NO_RESULT: "expected a value, got a formula with no stored result; open the file in a "
    "spreadsheet, and save it",
    _MERGED: "expected a value, got a cell that is merged with the one to its left; unmerge them",
}


class Sheet(NamedTuple):
    """The columns of `cells` are numbered as in `header`, and its index names the rows."""

    name: str
    header: list[str]
    cells: "DataFrame"
    id_column: int | None = None

    def position(self, column: str) -> int:
        return position_in(self.name, self.header, column)

    def first_column(self) -> int:
        """The first that is not empty."""
        columns = enumerate(self.header)
        return next(i for i, name in columns if name or any(map(text_of, self.cells[i])))

    def distinct(self, column: int) -> tuple[np.ndarray, list]:
        """Which of a column's distinct cells each row has, and those, so as to judge each once."""
        try:
            codes, cells = self.cells[column].array.factorize(use_na_sentinel=False)
        except (TypeError, NotImplementedError):  # A list has no hash.
            codes, cells = np.arange(len(self.cells)), self.cells[column]
        # Pandas' own tolist is many times as slow on text.
        return codes, (np.asarray(cells) if cells.dtype.kind == "O" else cells).tolist()

    def error(self, row: int | np.integer, column: int, problem: str) -> ValueError:
        place = f"row {self.cells.index[row]}"
        if self.id_column not in (None, column):
            place += f" (id {excerpt(text_of(self.cells[self.id_column].iloc[row]))})"
        problem = _GAPS.get(text_of(self.cells[column].iloc[row]), problem)
        return ValueError(f"{self.name}, {place}, column {self.header[column]!r}: {problem}")


def position_in(source: str, header: list[str], column: str) -> int:
    """Where a column is. Its case matters only if that tells two columns apart."""
    _require(source, header, [column])
    alike = [i for i, name in enumerate(header) if _folded(name) == _folded(column)]
    found = [i for i in alike if header[i] == column] or alike
    if len(found) > 1:
        raise ValueError(
            f"{source}: expected one column {column!r}, got {len(found)}; rename the others"
        )
    return found[0]


def read_sheet(
    source: object, labelled: list[str], id: str | None, coded: list[str], encoding: str
) -> Sheet:
    """Read a table that has the `labelled` columns, of which the `coded` hold 0, 1 and the like."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("reading a table needs pandas: pip install 'mlcls[tables]'") from error

    named = labelled if id is None else [*labelled, id]
    if isinstance(source, pandas.DataFrame):
        return _from_frame("the DataFrame", source, named)
    if not isinstance(source, str | PathLike):
        raise TypeError(f"expected a path or a pandas DataFrame, got {type(source).__name__}")
    path = Path(source).expanduser()
    if path.suffix.lower() == ".parquet":
        return _from_frame(str(path), _read_parquet(path, named), named)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        return _from_workbook(path, named, labelled)
    limit = csv.field_size_limit(1 << 20)
    try:
        return _from_text(path, named, coded, encoding)
    except (pandas.errors.ParserError, csv.Error, UnicodeError) as error:
        raise ValueError(f"{path}: {error}; close each quote, and check encoding=") from error
    finally:
        csv.field_size_limit(limit)


@contextmanager
def _intact(path: Path, kind: str) -> Iterator[None]:
    """The parsers raise a dozen types for a damaged file, and few of them name it."""
    path.stat()
    try:
        yield
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:
        problem = f"expected an intact {kind} ({error})"
        raise ValueError(f"{path}: {problem}; save it again, or correct its suffix") from error


def _read_parquet(path: Path, named: list[str]) -> "DataFrame":
    import pandas
    from pyarrow.dataset import dataset

    with _intact(path, "Parquet file"):
        # A column of images may be larger than the memory, so a few rows tell which to read.
        start = dataset(path, partitioning="hive").head(16, batch_size=16, batch_readahead=0)
        columns = _without_data(start.to_pandas(ignore_metadata=True), named).columns
        return pandas.read_parquet(path, columns=list(columns))


def _without_data(frame: "DataFrame", named: list[str]) -> "DataFrame":
    """Leave out the columns of images, lists and the like, unless they are named."""
    wanted = set(map(_folded, named))
    is_kept = [
        _folded(name) in wanted or cells.dtype.kind not in "OS" or all(map(is_text, cells.tolist()))
        for name, (_, cells) in zip(_names(frame.columns), frame.items(), strict=True)
    ]
    return frame.iloc[:, np.flatnonzero(is_kept)]


def _from_frame(name: str, frame: "DataFrame", named: list[str]) -> Sheet:
    frame = _without_data(frame, named)
    # An index that holds more than row numbers comes first, as it does in a saved file.
    levels = [frame.index.get_level_values(level) for level in range(frame.index.nlevels)]
    levels = [x for x in levels if (x.name or x.dtype.kind not in "iu") and x.name not in frame]
    header = _names([*(level.name for level in levels), *frame.columns])
    cells = frame.set_axis(range(len(levels), len(header)), axis=1)
    for position, level in enumerate(levels):
        cells.insert(position, position, level)
    return Sheet(name, header, cells)


def _from_workbook(path: Path, named: list[str], labelled: list[str]) -> Sheet:
    import pandas

    # openpyxl warns of what it could not write back, such as a drop-down list.
    with warnings.catch_warnings(), ExitStack() as stack:
        warnings.filterwarnings("ignore", module="openpyxl")
        with _intact(path, "workbook"):
            book = stack.enter_context(pandas.ExcelFile(path, "openpyxl"))
            tops = {title: _cells_of(book, title, MAX_HEADER_ROW) for title in book.sheet_names}
        title, header, above = _sheet_with_ids(path, tops, named, labelled)
        with _intact(path, "workbook"):
            cells = _cells_of(book, title)
            cells = _with_gaps_marked(path, book.book[title], cells, above).iloc[above:]
    header += [""] * (cells.shape[1] - len(header))
    sheet, width = Sheet(f"{path}, sheet {title!r}", header, cells), len(_trimmed(header))
    for row in np.flatnonzero((cells.iloc[:, width:] != "").any(axis=1)):
        raise sheet.error(row, width, "expected no cell under no name; give each column a name")
    return sheet


def _cells_of(book: "ExcelFile", title: str, rows: int | None = None) -> "DataFrame":
    """A sheet's cells by the numbers of their rows, as a CSV file would hold them."""
    from pandas import read_excel

    def as_shown(cell: object) -> object:
        if isinstance(cell, str):
            return cell.replace("_x000D_", "\r")
        if isinstance(cell, int) and abs(cell) >= 1e15:  # A spreadsheet keeps 15 digits.
            return f"{cell:E}"
        return "#N/A" if is_missing(cell) else cell  # An empty cell is "", so this is an error.

    cells = read_excel(book, title, header=None, nrows=rows, dtype=object, na_filter=False)
    return cells.map(as_shown).astype(object).set_axis(cells.index + 1)


def _sheet_with_ids(
    path: Path, tops: dict[str, "DataFrame"], named: list[str], labelled: list[str]
) -> tuple[str, list[str], int]:
    """The title, the header and the header's row of the one sheet that holds the table."""
    ranks, found = {}, {}
    for title, cells in tops.items():
        rows = [_names(row) for row in cells.to_numpy()] or [[]]
        header = max(rows, key=lambda names: _fit(names, named))
        # A sheet that only lists the tags, as for a drop-down list, has no ids before them.
        first = _folded(next(filter(None, header), ""))
        has_ids = named != labelled or first not in map(_folded, labelled)
        ranks[title] = _fit(header, named)[0], has_ids
        found[title] = title, header, rows.index(header) + 1
    best = [title for title, rank in ranks.items() if rank == max(ranks.values())]
    _require(f"{path}, sheet {best[0]!r}", found[best[0]][1], named)
    if len(best) > 1:
        raise ValueError(
            f"{path}: expected one sheet with these columns, got several, {best}; pass id=, or "
            "choose one with pandas.read_excel(path, sheet_name, dtype=str, keep_default_na=False)"
        )
    return found[best[0]]


def _with_gaps_marked(path: Path, page: Any, cells: "DataFrame", above: int) -> "DataFrame":
    """Fill in merged cells, and mark formulas without a result. openpyxl streams both as empty."""
    from openpyxl.utils import coordinate_to_tuple, range_boundaries

    with page._get_source() as source:
        xml = source.read()
    if not re.search(rb"mergeCell|[<:]f[ >/]", xml):  # Most sheets are spared a second parsing.
        return cells
    with ZipFile(path) as archive:  # XlsxWriter stores 0 for each result, and declares this.
        is_stale = b'fullCalcOnLoad="1"' in archive.read("xl/workbook.xml")
    values = cells.to_numpy(copy=True)
    for _, element in iterparse(BytesIO(xml)):
        kind = element.tag.rpartition("}")[2]
        if kind == "c" and len(element) and element[0].tag.endswith("}f"):
            result = element.findtext("{*}v")
            if (result == "0" and is_stale) or not (result or element.get("t") == "str"):
                row, column = coordinate_to_tuple(element.attrib["r"])
                values[row - 1 : row, column - 1 : column] = _NO_RESULT
        elif kind == "mergeCell":
            left, top, right, bottom = range_boundaries(element.attrib["ref"])
            if top > above and (merged := values[top - 1 : bottom, left - 1 : right]).size:
                merged[:, 0] = merged[0, 0]
                merged[:, 1:] = "" if merged[0, 0] == "" else _MERGED
        elif kind == "row":
            element.clear()
    return type(cells)(values, cells.index, dtype=object)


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
