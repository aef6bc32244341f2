"""The lines of a text file too large to hold."""

import gzip
import zlib
from collections.abc import Generator, Iterator
from io import BufferedIOBase
from os import PathLike
from pathlib import Path

from tqdm.auto import tqdm

MAX_LINE_BYTES = 1_000_000
_BLOCK_BYTES = 1 << 16


def numbered_lines(
    path: str | PathLike[str], *, progress: bool
) -> Generator[tuple[int, str], None, None]:
    """Stream the non-blank lines of a UTF-8 file, gzipped if named *.gz, without their margins."""
    file = Path(path).expanduser()
    size = file.stat().st_size
    number = 0
    with (
        file.open("rb") as stored,
        gzip.GzipFile(fileobj=stored) if file.suffix.lower() == ".gz" else stored as stream,
        tqdm(desc=file.name, total=size, unit="B", unit_scale=True, disable=not progress) as bar,
    ):
        try:
            for lines in _blocks_of_lines(stream):
                for raw in lines:
                    number += 1
                    if len(raw) > MAX_LINE_BYTES:
                        raise line_error(
                            path,
                            number,
                            f"expected at most {MAX_LINE_BYTES:,} bytes, got more; pass a text "
                            "file with a line feed after each entry",
                        )
                    line = raw.decode() if number > 1 else raw.decode("utf-8-sig")
                    # Only ASCII space goes: other kinds are tokens in real vocabularies.
                    if line := line.strip(" \t"):
                        yield number, line
                if stored.seekable():  # A pipe has no position.
                    bar.update(stored.tell() - bar.n)
        except UnicodeDecodeError as error:
            raise line_error(
                path,
                number,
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


def _blocks_of_lines(stream: BufferedIOBase) -> Iterator[list[bytes]]:
    """Split a block at a time, which beats `readline`, and stop at a line that will not end."""
    unfinished = b""
    while block := stream.read1(_BLOCK_BYTES):
        block = unfinished + block
        end = block.rfind(b"\n") + 1
        unfinished = block[end:]
        yield block[:end].splitlines()
        if len(unfinished) > MAX_LINE_BYTES + len(b"\r"):
            yield [unfinished]
            return
    yield unfinished.splitlines()


def line_error(path: str | PathLike[str], number: int, problem: str) -> ValueError:
    """An error that says where to look."""
    return ValueError(f"{Path(path)}, line {number}: {problem}")


def excerpt(text: str) -> str:
    """Quote text, without the middle if it is long."""
    return repr(text if len(text) <= 80 else f"{text[:50]} … {text[-27:]}")
