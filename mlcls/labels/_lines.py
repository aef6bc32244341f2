"""The lines of a text file too large to hold."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from io import TextIOWrapper
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from tqdm.auto import tqdm

MAX_LINE_BYTES = 1_000_000
_SURELY_SHORT = MAX_LINE_BYTES // 4  # A character has at most four bytes.


@contextmanager
def open_text(file: Path, encoding: str) -> Iterator[tuple[TextIOWrapper, BinaryIO]]:
    """Open text with any line ends, gzipped if named *.gz, and the stored bytes under it."""
    with file.open("rb") as stored:
        stream = gzip.GzipFile(fileobj=stored) if file.suffix.lower() == ".gz" else stored
        with TextIOWrapper(stream, encoding, errors="surrogateescape") as text:
            yield text, stored


def numbered_lines(
    path: str | PathLike[str], *, progress: bool = False, encoding: str = "utf-8-sig"
) -> Iterator[tuple[int, str]]:
    """Stream the lines. `encoding_problem` finds the bytes that could not be decoded."""
    file, number = Path(path).expanduser(), 0
    size = file.stat().st_size
    with (
        open_text(file, encoding) as (text, stored),
        tqdm(desc=file.name, total=size, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_BYTES + 1), ""), 1):
                if len(line) > _SURELY_SHORT and (
                    len(line.rstrip("\n").encode(errors="surrogateescape")) > MAX_LINE_BYTES
                ):
                    problem = f"expected at most {MAX_LINE_BYTES:,} bytes, got more"
                    raise line_error(path, number, f"{problem}; end each entry with a line feed")
                yield number, line
                if progress and number % 1000 == 0 and stored.seekable():  # A pipe is not.
                    bar.update(stored.tell() - bar.n)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            fix = "download the file again, or drop .gz from its name if it is unpacked already"
            problem = f"expected intact gzip data ({error}); {fix}"
            raise line_error(path, number + 1, problem) from error
        bar.update(size - bar.n)


def encoding_problem(text: str, encoding: str = "UTF-8") -> str | None:
    """What to say if this text held a byte that could not be decoded."""
    try:
        text.encode()
    except UnicodeEncodeError as error:  # Such a byte was kept as a surrogate.
        return (
            f"expected {encoding} text, got the byte {ord(text[error.start]) - 0xDC00:#04x}; save "
            "the file as UTF-8 text, unpack it if it is a zip archive, or name it *.gz if gzipped"
        )
    return None


def line_error(path: str | PathLike[str], number: int, problem: str) -> ValueError:
    """An error that says where to look."""
    return ValueError(f"{Path(path)}, line {number}: {problem}")


def excerpt(text: str) -> str:
    """Quote text, without the middle if it is long."""
    return repr(text if len(text) <= 80 else f"{text[:50]} … {text[-27:]}")
