"""What one cell of a label table says."""

import json
import re
from ast import literal_eval
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from unicodedata import normalize

import numpy as np
from torch import Tensor

from mlcls._checks import nfc
from mlcls.labels._lines import excerpt

# A formula that failed, such as #N/A or #REF!, or a long number that a spreadsheet rounded.
DAMAGED = re.compile(r"#N/\w|#NV|#[^\sa-z]+[!?]|Err:\d+|\d[.,]\d+[eE]\+\d+")
_NEEDS_APOSTROPHE = re.compile(rf"'*([-=+@\s]|({DAMAGED.pattern})$)")

# Not every bracket opens a list: '(other)' and '[old] cat' are tags.
_LIST_START = re.compile(
    r"""[\[{(]\s*['"\[{]|[\[{][^\]}]*[\]}]?$|\([\d\s]*,[\d\s,]*\)$|(set)?\(\)$|(array|tensor)\("""
)
# Most lists have one kind of quote and no escapes, and are split at their quotes.
_PLAIN_LIST = re.compile(r"""\[(['"])[^'"\\]*\1(?:,? ?\1[^'"\\]*\1)*\]""")
_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_ITEM = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|-?\d+(?:\.\d*)?)\)?")
# Python and JSON put commas between the items, and NumPy only spaces.
_ITEMS = re.compile(rf"\s*(?:{_ITEM.pattern}(?:\s*,\s*|\s+|$))*")
_BARE_ITEMS = re.compile(r"""(?!.*\.\.\.)(?!.*(?:^|[,\s])')[^\[\]{}":]*""", re.DOTALL)
# Label Studio writes one choice as its name, and several in this way.
_CHOICES = re.compile(r"""\{\s*['"]choices['"]\s*:\s*(\[.*\])\s*\}""", re.DOTALL)
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*|,0{1,2})?|\.\d+)(e[+-]?\d{1,3})?")


def escape_cell(text: str) -> str:
    """Put an apostrophe before a CSV cell's text if a spreadsheet would run it as a formula, or
    `read_table` would trim or refuse it. `read_table` takes the apostrophe off again.

    Examples:
        >>> from mlcls.labels import escape_cell
        >>> escape_cell("=1+1"), escape_cell("cat.jpg")
        ("'=1+1", 'cat.jpg')
    """
    return f"'{text}" if _NEEDS_APOSTROPHE.match(text) else text


def unescaped(text: str) -> str:
    return text[1:] if text[:1] == "'" and _NEEDS_APOSTROPHE.match(text, 1) else text


def is_missing(cell: object) -> bool:
    """Whether this is None, NaN or pandas' NA."""
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def text_of(cell: object) -> str:
    """A cell without its margins. A column of integers with a gap holds floats, so 7.0 is '7'."""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell)) if abs(float(cell)) <= 2**53 else f"{cell:e}"  # Digits were lost.
    if not isinstance(cell, Iterable) and is_missing(cell):
        return ""
    return (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def is_text(cell: object) -> bool:
    """Whether a cell could be an id or a name. A list cannot, nor can the bytes of an image."""
    if isinstance(cell, bytes):
        return b"\0" not in cell and cell.decode(errors="ignore").encode() == cell
    return isinstance(cell, str) or not isinstance(cell, Iterable)


def name_of(cell: object) -> str:
    """The one spelling of a tag or a column's name, among those that look the same."""
    visible = text_of(cell).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(nfc(visible).split())


def key_of(cell: object) -> str:
    """Where spellings meet that nobody means to differ: -1 and '-1.0', 'Hot dog' and 'hot_dog'."""
    text = normalize("NFKC", name_of(cell)).casefold().replace("−", "-")
    if _NUMBER.fullmatch(text):
        return f"{Decimal(text.replace(',', '.')).normalize() + 0:f}"
    return re.sub(r'(?<=\w)[."]$', "", re.sub(r"(?<=\w)[-_](?=\w)", " ", text))


def tags_in(cell: object, separator: str | None, given: set[str]) -> tuple[list[str], bool]:
    """A cell's tags, and whether quotes set them apart. What is `given` is never taken apart."""
    if not isinstance(cell, (str, bytes)) and isinstance(cell, Iterable):
        return _items(cell, separator), True
    tags = [text := unescaped(text_of(cell))]
    if text.casefold() in given:
        return tags, True
    if plain := _PLAIN_LIST.fullmatch(text):
        return text.split(plain[1])[1::2], True
    tags = tags if separator is None else text.split(None if separator == " " else separator)
    if _LIST_START.match(text) and {tag.strip().casefold() for tag in tags} - given:
        return _items(text, separator), "'" in text or '"' in text
    return tags, False


def _items(cell: object, separator: str | None) -> list[str]:
    """The items of a list, which may be written as text."""
    cell = cell["choices"] if isinstance(cell, dict) and list(cell) == ["choices"] else cell
    cell = np.atleast_1d(cell).tolist() if isinstance(cell, np.ndarray | Tensor) else cell
    if isinstance(cell, list | tuple | set | frozenset):
        if not any(isinstance(item, list | tuple | set | dict | np.ndarray) for item in cell):
            return [text_of(item) for item in cell]
    elif isinstance(cell, str):
        written = choices[1] if (choices := _CHOICES.fullmatch(cell)) else cell.removeprefix("set")
        is_closed, inside = written[:1] + written[-1:] in ("[]", "()", "{}"), written[1:-1]
        if is_closed and _ITEMS.fullmatch(inside):
            with suppress(ValueError, SyntaxError):  # An escape may be broken.
                return [_unquoted(item) for item in _ITEM.findall(inside)]
        elif is_closed and _BARE_ITEMS.fullmatch(inside):
            return inside.split("," if "," in inside else separator or ",")
    raise ValueError(
        f"expected tags, or a whole list of them such as ['cat', 'dog'], got {excerpt(str(cell))}; "
        "repair the cell or, if it is the name of a class, pass class_names"
    )


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return text_of(float(item)) if "." in item else item
    return (json.loads if item[0] == '"' else literal_eval)(item) if "\\" in item else item[1:-1]
