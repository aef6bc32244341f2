"""The lines of a text file too large to hold."""

import gzip
import zlib
from collections.abc import Generator
from functools import partial
from io import TextIOWrapper
from os import PathLike
from pathlib import Path

from tqdm.auto import tqdm

MAX_LINE_LENGTH = 1_000_000
_LINES_PER_PROGRESS_UPDATE = 4096


def numbered_lines(
    path: str | PathLike[str], *, progress: bool
) -> Generator[tuple[int, str], None, None]:
    """Stream the non-blank lines of a UTF-8 file, gzipped if named *.gz, without their margins."""
    file = Path(path).expanduser()
    number = 0
    with (
        file.open("rb") as stored,
        TextIOWrapper(
            gzip.GzipFile(fileobj=stored) if file.suffix.lower() == ".gz" else stored, "utf-8-sig"
        ) as text,
        tqdm(
            desc=file.name,
            total=file.stat().st_size,
            unit="B",
            unit_scale=True,
            disable=not progress,
        ) as bar,
    ):
        progress = progress and stored.seekable()  # A pipe has no position.
        try:
            for number, line in enumerate(iter(partial(text.readline, MAX_LINE_LENGTH + 1), ""), 1):
                if len(line) > MAX_LINE_LENGTH and not line.endswith("\n"):
                    raise line_error(
                        path,
                        number,
                        f"expected at most {MAX_LINE_LENGTH:,} characters, got more; "
                        "pass a text file with one entry per line",
                    )
                if progress and number % _LINES_PER_PROGRESS_UPDATE == 0:
                    bar.update(stored.tell() - bar.n)
                # Only ASCII space goes: other kinds are tokens in real vocabularies.
                if line := line.strip(" \t\n"):
                    yield number, line
        except UnicodeDecodeError as error:
            raise line_error(
                path,
                number + 1 + error.object.count(b"\n", 0, error.start),  # Decoding runs ahead.
                f"expected UTF-8 text, got the byte {error.object[error.start]:#04x}; save the "
                "file as UTF-8 text, unpack it if it is a zip archive, or name it *.gz if gzipped",
            ) from error
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise line_error(
                path,
                number + 1,
                f"expected intact gzip data ({error}); download the file again, or drop .gz "
                "from its name if it is unpacked already",
            ) from error
        bar.update(bar.total - bar.n)


def line_error(path: str | PathLike[str], number: int, problem: str) -> ValueError:
    """An error that says where to look."""
    return ValueError(f"{Path(path)}, line {number}: {problem}")


def excerpt(text: str) -> str:
    """Quote text, without the middle if it is long."""
    return repr(text if len(text) <= 80 else f"{text[:50]} … {text[-27:]}")
