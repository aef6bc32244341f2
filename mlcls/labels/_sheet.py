"""The rows of a table, from a file or a DataFrame, in chunks that fit the memory."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from mlcls.labels._cells import name_of, text_of
from mlcls.labels._header import Header, find_header, no_column
from mlcls.labels._lines import GZIP_ERRORS, broken_gzip, not_utf8, open_text

if TYPE_CHECKING:
    from pandas import DataFrame


@dataclass
class Sheet:
    """The columns of each chunk are numbered as in `header`, and its index names the rows."""

    name: str
    header: list[str]
    chunks: Iterator["DataFrame"]

    def position(self, column: str) -> int:
        """Where a column is. Its case matters only if that tells two columns apart."""
        alike = [i for i, name in enumerate(self.header) if name.casefold() == column.casefold()]
        found = [i for i in alike if self.header[i] == column] or alike
        if len(found) > 1:
            raise ValueError(
                f"{self.name}: expected one column {column!r}, got {len(found)}; rename the others"
            )
        if not found:
            raise ValueError(f"{self.name}: {no_column(column, self.header)}")
        return found[0]

    def error(self, row: object, column: int, problem: str) -> ValueError:
        return ValueError(f"{self.name}, row {row}, column {self.header[column]!r}: {problem}")


@contextmanager
def open_sheet(source: Any, named: list[str], coded: list[str]) -> Iterator[Sheet]:
    """Open a table that has the `named` columns, of which the `coded` hold 0, 1 and the like."""
    try:
        import pandas
    except ImportError as error:
        raise ImportError("read_table needs pandas: pip install 'mlcls[tables]'") from error

    if isinstance(source, pandas.DataFrame):
        yield _sheet_of_frame(source)
        return
    if not isinstance(source, str | PathLike):
        raise TypeError(f"expected a path or a pandas DataFrame, got {type(source).__name__}")
    try:
        header = find_header(source, named, allow_spaces=bool(coded))
        # With a spare column, a row that is too long cannot lose its end unseen.
        names = header.names + [""] * (header.widest_row + 1 - len(header.names))
        folded = {name.casefold() for name in coded}
        dtypes = ["category" if name.casefold() in folded else object for name in names]
        with open_text(source, errors="strict") as (text, _):
            for _ in range(header.last_line):
                text.readline()
            chunks = pandas.read_csv(
                text,
                sep=r"\s+" if header.delimiter == " " else header.delimiter,
                names=range(len(names)),
                dtype=dict(enumerate(dtypes)),
                index_col=False,
                na_filter=False,
                skipinitialspace=True,
                skip_blank_lines=False,
                low_memory=False,
                chunksize=_rows_at_once(len(names)),
            )
            yield Sheet(str(source), header.names, _numbered(chunks, source, header))
    except UnicodeDecodeError as error:
        raise ValueError(f"{source}: {not_utf8(error.object[error.start])}") from error
    except GZIP_ERRORS as error:
        raise ValueError(f"{source}: {broken_gzip(error)}") from error
    except pandas.errors.ParserError as error:
        if line := re.search(r"fields in line (\d+)", str(error)):
            raise _long_row(source, int(line[1]) + header.last_line, header) from error
        row = re.search(r"starting at row (\d+)", str(error))
        place = f"{source}, row {int(row[1]) + header.last_line + 1}" if row else source
        raise ValueError(
            f"{place}: expected whole rows ({str(error).strip()}); close each quote that a cell "
            "opens, or fetch the file again if it is cut short"
        ) from error


def _rows_at_once(width: int) -> int:
    return min(max(4_000_000 // width, 2_000), 50_000)


def _numbered(
    chunks: Iterator["DataFrame"], path: str | PathLike[str], header: Header
) -> Iterator["DataFrame"]:
    """Number the rows as a spreadsheet does, and refuse cells that stand under no name."""
    # A delimiter at the end of the header makes no column.
    width = max(position for position, name in enumerate(header.names) if name) + 1
    for chunk in chunks:
        chunk.index += header.last_line + 1
        spare = chunk.iloc[:, width:].to_numpy()
        for row, column in np.argwhere(spare != ""):
            if spare[row, column].strip():
                raise _long_row(path, chunk.index[row], header)
        yield chunk


def _long_row(path: str | PathLike[str], row: int, header: Header) -> ValueError:
    return ValueError(
        f"{path}, row {row}: expected a cell for each name in the header, got more; put a cell "
        f"that holds {header.delimiter!r} in double quotes, or give each column a name"
    )


def _sheet_of_frame(frame: "DataFrame") -> Sheet:
    header = [name_of(column) for column in frame.columns]
    # An index that holds more than row numbers comes first, as it does in a saved file.
    levels = [
        level
        for level, name in enumerate(frame.index.names)
        if (name or frame.index.get_level_values(level).dtype.kind not in "iu")
        and text_of(name) not in header
    ]

    def chunks() -> Iterator["DataFrame"]:
        step = _rows_at_once(len(header) + 1)
        for start in range(0, len(frame), step):
            chunk = frame.iloc[start : start + step]
            chunk = chunk.set_axis(range(len(levels), len(levels) + len(header)), axis=1)
            for position, level in enumerate(levels):
                chunk.insert(position, position, chunk.index.get_level_values(level))
            yield chunk

    index_names = [name_of(frame.index.names[level]) for level in levels]
    return Sheet("the DataFrame", index_names + header, chunks())
