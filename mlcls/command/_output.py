"""The table that the command writes. A user may correct it between runs, so it only ever grows.

Beside `tags.csv` stands `tags.csv.run`: a line of JSON with the table's origin, and then lines
with the size and time that each image had. While rows are being added, `.tags.csv.adding` holds
them too, which tells a row that a crash cut short from one that a user saved without a line end.
"""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from unicodedata import normalize

from filelock import FileLock, Timeout

from mlcls.labels import escape_cell

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".txt": ",", "": ","}
_MAX_HEADER_ROW = 50


@contextmanager
def reserved(path: Path) -> Iterator[None]:
    """Keep other runs from this table, since two at once would double its rows."""
    if path.is_dir() or path.suffix.lower() not in _DELIMITERS:
        raise ValueError(f"expected --out to be a .csv or .tsv file, got {path}")
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(real.with_name(f".{real.name}.lock")).acquire(timeout=0)
    except Timeout:
        fix = "wait for it, or choose another --out"
        raise ValueError(f"another run is writing {path}; {fix}") from None
    with lock:
        if path.exists() and path.stat().st_size and not _record_of(path).exists():
            raise _foreign(path)  # Now, since loading the model takes a while.
        yield


def _record_of(path: Path) -> Path:
    return path.with_name(f"{path.name}.run")


def _foreign(path: Path) -> ValueError:
    problem = f"was not written by this command, or has lost {_record_of(path).name}"
    return ValueError(f"{path} {problem}; choose another --out")


class Output:
    """A new table, or one of the same `origin`, whose layout is kept as it was last saved."""

    def __init__(self, path: Path, columns: list[str], origin: Mapping[str, object]) -> None:
        self.path, self._columns = path, columns
        self._record = _record_of(path)
        self._adding = path.with_name(f".{path.name}.adding")
        self._delimiter, self._line_end = _DELIMITERS[path.suffix.lower()], "\r\n"
        self._order: list[int | None] = [*range(len(columns))]
        self._images, self._stamps = set[str](), dict[str, str]()
        self._undo_a_cut_write()
        self._size = path.stat().st_size if path.exists() else 0
        if self._size:
            self._read_record(origin)
            self._read_table()
        else:
            self._record.write_text(json.dumps(origin), "utf-8")
            self._lacks_line_end = False
            self.add([columns], {})

    def __contains__(self, image: str) -> bool:
        return normalize("NFC", escape_cell(image)) in self._images

    def was_replaced(self, image: str, stamp: str) -> bool:
        return image in self and self._stamps.get(image, stamp) != stamp

    def add(self, rows: Iterable[list[str]], stamps: Mapping[str, str]) -> None:
        """Append rows in the order of `columns`, and note the stamps of their images."""
        text = io.StringIO()
        text.write(self._line_end * self._lacks_line_end)
        writer = csv.writer(text, delimiter=self._delimiter, lineterminator=self._line_end)
        writer.writerows(["" if k is None else row[k] for k in self._order] for row in rows)
        with self.path.open("ab") as table:
            if table.tell() != self._size:
                raise ValueError(f"{self.path} was changed during this run; run the command again")
            with self._record.open("a", encoding="utf-8") as record:
                record.write(f"\n{json.dumps(stamps)}")
            self._adding.write_text(json.dumps([self._size, text.getvalue()]), "utf-8")
            self._size += table.write(text.getvalue().encode())
            table.flush()
            os.fsync(table.fileno())
        self._adding.unlink()
        self._lacks_line_end = False

    def _undo_a_cut_write(self) -> None:
        # If the note itself was cut, then the table had not been touched yet.
        with suppress(FileNotFoundError, json.JSONDecodeError):
            size, text = json.loads(self._adding.read_text("utf-8"))
            with self.path.open("r+b") as table:
                table.seek(size)
                if (tail := table.read()) and text.encode().startswith(tail):
                    table.truncate(size)
        self._adding.unlink(missing_ok=True)

    def _read_record(self, origin: Mapping[str, object]) -> None:
        entries = []
        with suppress(FileNotFoundError), self._record.open(encoding="utf-8") as lines:
            for line in lines:
                with suppress(json.JSONDecodeError):  # A crash may have cut a line.
                    entries.append(json.loads(line))
        if not entries:
            raise _foreign(self.path)
        if other := [key for key in origin if entries[0].get(key) != origin[key]]:
            raise ValueError(
                f"{self.path} was written with another {other[0]}; choose another --out"
            )
        self._stamps = {image: stamp for entry in entries[1:] for image, stamp in entry.items()}

    def _read_table(self) -> None:
        csv.field_size_limit(1 << 30)
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as table:
                header = self._read_header(table)
                column = header.index("image")
                for row in csv.reader(
                    table, delimiter=self._delimiter, skipinitialspace=True, strict=True
                ):
                    cell = normalize("NFC", "".join(row[column : column + 1]).strip())
                    # A spreadsheet may have taken the apostrophe off.
                    self._images.add(cell if cell.startswith("'") else escape_cell(cell))
        except (UnicodeError, csv.Error) as error:
            fix = "save it as CSV in UTF-8, with each quote closed"
            raise ValueError(f"cannot add to {self.path} ({error}); {fix}") from None
        places = {normalize("NFC", name): k for k, name in enumerate(self._columns)}
        self._order = [places.get(name) for name in header]
        with self.path.open("rb") as stored:
            stored.seek(-1, os.SEEK_END)
            self._lacks_line_end = stored.read() not in b"\r\n"

    def _read_header(self, table: Iterable[str]) -> list[str]:
        """The names of the columns. Their line shows the delimiter and the line end."""
        for line in islice(table, _MAX_HEADER_ROW):
            for delimiter in ",;\t|":
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = [normalize("NFC", cell.strip()) for cell in cells]
                names = [n.lower() if n.lower() in ("image", "tags") else n for n in names]
                if {"image", "tags"} <= set(names):
                    self._delimiter = delimiter
                    self._line_end = "".join(re.findall("[\r\n]", line)) or self._line_end
                    return names
        fix = "restore its header, and save it as CSV in UTF-8"
        raise ValueError(f"expected the columns image and tags in {self.path}, got none; {fix}")


def write_notes(path: Path, reasons: Mapping[str, str]) -> None:
    """List images with a reason for each. With none, remove the list of an earlier run."""
    if not reasons:
        path.unlink(missing_ok=True)
        return
    with path.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file:
        rows = [("image", "reason"), *sorted(reasons.items())]
        csv.writer(file).writerows(map(escape_cell, row) for row in rows)
