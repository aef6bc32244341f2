"""The lines of a text file too large to hold."""

import gzip
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from tqdm.auto import tqdm

MAX_LINE_BYTES = 1_000_000
_SURELY_SHORT = MAX_LINE_BYTES // 4  # A character has at most four bytes.
TOO_LONG = (
    f"expected at most {MAX_LINE_BYTES:,} bytes, got more; pass a text file with a line feed after "
    "each entry"
)
GZIP_ERRORS = (EOFError, gzip.BadGzipFile, zlib.error)


@contextmanager
def open_text(path: str | PathLike[str], errors: str) -> Iterator[tuple[TextIOWrapper, BinaryIO]]:
    """Open UTF-8 text with any line ends, gzipped if named *.gz, and the stored bytes under it."""
    file = Path(path).expanduser()
    with file.open("rb") as stored:
        stream = gzip.GzipFile(fileobj=stored) if file.suffix.lower() == ".gz" else stored
        with TextIOWrapper(stream, encoding="utf-8-sig", errors=errors) as text:
            yield text, stored


def numbered_lines(
    path: str | PathLike[str], *, progress: bool
) -> Generator[tuple[int, str], None, None]:
    """Stream the non-blank lines without their margins. `encoding_problem` finds bad bytes."""
    file = Path(path).expanduser()
    size = file.stat().st_size
    number = 0
    with (
        open_text(file, errors="surrogateescape") as (text, stored),
        tqdm(desc=file.name, total=size, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        try:
            for number, line in enumerate(bounded_lines(text), start=1):
                if len(line) > _SURELY_SHORT and is_too_long(line):
                    raise line_error(path, number, TOO_LONG)
                # Only ASCII space goes: other kinds are tokens in real vocabularies.
                if line := line.strip(" \t\n"):
                    yield number, line
                if number % 1000 == 0 and stored.seekable():  # A pipe has no position.
                    bar.update(stored.tell() - bar.n)
        except GZIP_ERRORS as error:
            raise line_error(path, number + 1, broken_gzip(error)) from error
        bar.update(size - bar.n)


def bounded_lines(text: TextIOWrapper) -> Iterator[str]:
    """The lines of a file, of which an endless one is cut just past the limit."""
    return iter(partial(text.readline, MAX_LINE_BYTES + 1), "")


def is_too_long(line: str) -> bool:
    return len(line.rstrip("\n").encode(errors="surrogateescape")) > MAX_LINE_BYTES


def encoding_problem(text: str) -> str | None:
    """What to say if this text held a byte that is not UTF-8."""
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Such a byte was kept as a surrogate.
        return not_utf8(ord(text[error.start]) - 0xDC00)
    return None


def not_utf8(byte: int) -> str:
    return (
        f"expected UTF-8 text, got the byte {byte:#04x}; save the file as UTF-8 text, unpack it if "
        "it is a zip archive, or name it *.gz if gzipped"
    )


def broken_gzip(error: Exception) -> str:
    return (
        f"expected intact gzip data ({error}); download the file again, or drop .gz from its name "
        "if it is unpacked already"
    )


def line_error(path: str | PathLike[str], number: int, problem: str) -> ValueError:
    """An error that says where to look."""
    return ValueError(f"{Path(path)}, line {number}: {problem}")


def excerpt(text: str) -> str:
    """Quote text, without the middle if it is long."""
    return repr(text if len(text) <= 80 else f"{text[:50]} … {text[-27:]}")
