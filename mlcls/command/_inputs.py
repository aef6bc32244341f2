"""What the command is given: the images of a folder, and the names of the classes."""

import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

SUFFIXES: tuple[str, ...] = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".tif", ".tiff", ".bmp")
SUFFIXES += (".gif", ".avif", ".heic", ".heif", ".jp2", ".ppm", ".pgm")
# Where Windows, Synology and QNAP keep thumbnails, deleted files and old versions.
_SYSTEM_FOLDERS = {"$recycle.bin", "system volume information", "@eadir", "#recycle", "#snapshot"}
_SYSTEM_FOLDERS |= {"@recycle", "@recently-snapshot", "lost+found"}
_NO_LINE_OF_TEXT = re.compile("[\r\n\ud800-\udfff]")
_TABLES = (".csv", ".tsv", ".xlsx", ".xls", ".ods", ".parquet", ".json", ".yaml", ".yml")


class Listing(NamedTuple):
    """Paths from a folder, in a fixed order."""

    stamps: dict[str, str]  # Of each image: its size and time, which change if it is replaced.
    unreadable: dict[str, str]  # The reasons.


def images_in(folder: Path) -> Listing:
    """The images of a folder and its subfolders, without hidden ones."""
    listing = Listing({}, {})

    def visit(path: str, prefix: str, above: tuple[str, ...]) -> None:
        if (real := os.path.realpath(path)) in above:  # A link leads in a circle.
            return
        for entry in sorted(os.scandir(path), key=lambda entry: entry.name):
            name, lower = prefix + entry.name, entry.name.lower()
            if lower.startswith(".") or lower in _SYSTEM_FOLDERS:
                continue
            try:
                if entry.is_dir():
                    visit(entry.path, f"{name}/", (*above, real))
                elif lower.endswith(SUFFIXES):
                    listing.stamps[name] = _stamp(name, entry.stat())
            except OSError as error:
                listing.unreadable[name] = str(error)

    visit(str(folder), "", ())
    if not listing.stamps:
        but = "".join(f"; {name}: {why}" for name, why in [*listing.unreadable.items()][:1])
        raise ValueError(f"expected images in {folder}, got no {', '.join(SUFFIXES)} file{but}")
    return listing


def _stamp(name: str, status: os.stat_result) -> str:
    if _NO_LINE_OF_TEXT.search(name):
        raise OSError("its name holds a line break or is not UTF-8; rename it")
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is no regular file")
    return f"{status.st_size} {status.st_mtime_ns}"


def names_from(arguments: list[str]) -> list[str]:
    """The names after `--names`: each an argument, joined by commas in one, or in files."""
    names, is_alone = [], len(arguments) == 1
    for text in arguments:
        # A file that is missing must not become a class.
        is_path = re.fullmatch(r"[^,]*\.[A-Za-z]\w{0,6}|(~|\.\.?)?[/\\].*", text)
        if is_path or os.path.isdir(os.path.dirname(text)) or (is_alone and os.path.isfile(text)):
            names += _names_in(Path(text).expanduser())
        else:
            names += text.split(",") if is_alone else [text]
    if not (names := [name for text in names if (name := text.strip().strip(", "))]):
        raise ValueError(f"expected names after --names, got {arguments}")
    return names


def _names_in(file: Path) -> list[str]:
    wanted = f"expected {file} to be UTF-8 text with one name on each line"
    try:
        text = file.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        fix = "if it is the name of a class, put it into one"
        raise ValueError(f"{wanted}, got no such file; {fix}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise ValueError(f"{wanted}, got other bytes, such as UTF-16; save it as UTF-8 text")
    lines = [name for line in text.split("\n") if (name := line.strip().strip(",; "))]
    lines = lines[0].split(",") if len(lines) == 1 else lines
    if not lines:
        raise ValueError(f"{wanted}, got an empty file")
    # Nothing tells a table's header from a name.
    has_cells = all(re.search("[,;\t|，]", line) for line in lines)
    if has_cells or lines[0].startswith(("[", "{")) or file.suffix.lower() in _TABLES:
        raise ValueError(f"{wanted}, got a table or a list; copy the names alone into a .txt file")
    return lines
