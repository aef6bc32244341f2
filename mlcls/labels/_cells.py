"""What the cells of a label table say."""

import json
import re
from ast import literal_eval
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np
from torch import Tensor

from mlcls.labels._lines import excerpt

PRESENT, ABSENT, UNKNOWN, INVALID = 1, 0, -1, -2

# Most lists have one kind of quote and no escapes, and are split at their quotes.
_PLAIN_LIST = re.compile(r"""\[(['"])[^'"\\]*\1(?:,? ?\1[^'"\\]*\1)*\]""")
_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_ITEM = re.compile(rf"(?:np\.\w+\()?({_QUOTED}|-?\d+(?:\.\d*)?)\)?")
# Python and JSON put commas between the items, and NumPy only spaces.
_ITEMS = re.compile(rf"\s*(?:{_ITEM.pattern}(?:\s*,\s*|\s+|$))*")
_BARE_ITEMS = re.compile(r"""(?!.*\.\.\.)(?!.*(?:^|[,\s])')[^\[\]{}":]*""", re.DOTALL)
# Not every bracket opens a list: '(other)' and '[old] cat' are tags.
_LIST_START = re.compile(
    r"""[\[{(]\s*['"\[{]|[\[{][^\]}]*[\]}]?$|\([\d\s]*,[\d\s,]*\)$|(set)?\(\)$|array\("""
)
# Label Studio writes one choice as its name, and several in this way.
_CHOICES = re.compile(r"""\{\s*['"]choices['"]\s*:\s*(\[.*\])\s*\}""", re.DOTALL)


def is_missing(cell: Any) -> bool:
    """Whether this is None, NaN or pandas' NA."""
    return cell is None or type(cell).__name__ == "NAType" or bool(cell != cell)


def text_of(cell: Any) -> str:
    """A cell without its margins. A column of integers with a gap holds floats, so 7.0 is '7'."""
    if isinstance(cell, str):
        return cell.strip()
    if is_missing(cell):
        return ""
    if isinstance(cell, float | np.floating) and cell.is_integer():
        return str(int(cell))
    return (cell.decode() if isinstance(cell, bytes) else str(cell)).strip()


def name_of(cell: Any) -> str:
    """The one spelling of a tag or a column's name, among those that look the same."""
    visible = text_of(cell).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(normalize("NFC", visible).split())


def tags_in(cell: Any, separator: str | None) -> list[str]:
    """The tags of a cell that holds text, a list, or a list written as text."""
    if isinstance(cell, str):
        text = cell.strip()
        if plain := _PLAIN_LIST.fullmatch(text):
            return text.split(plain[1])[1::2]
        if _LIST_START.match(text):
            return _written_list(text, separator)
        return [text] if separator is None else text.split(None if separator == " " else separator)
    if isinstance(cell, np.ndarray | Tensor):
        return tags_in(cell.tolist(), separator)
    if isinstance(cell, dict) and list(cell) == ["choices"]:
        return tags_in(cell["choices"], separator)
    items = cell if isinstance(cell, list | tuple | set | frozenset) else [cell]
    if any(isinstance(item, list | tuple | set | dict | np.ndarray) for item in items):
        raise _not_a_list(str(cell))
    return [text_of(item) for item in items]


def _written_list(text: str, separator: str | None) -> list[str]:
    if text == "set()":
        return []
    written = choices[1] if (choices := _CHOICES.fullmatch(text)) else text
    if written[0] + written[-1] in ("[]", "()", "{}"):
        inside = written[1:-1]
        if _ITEMS.fullmatch(inside):
            with suppress(ValueError, SyntaxError):  # An escape may be broken.
                return [_unquoted(item) for item in _ITEM.findall(inside)]
        elif _BARE_ITEMS.fullmatch(inside):
            return inside.split("," if "," in inside else separator or ",")
    raise _not_a_list(text)


def _unquoted(item: str) -> str:
    if item[0] not in "'\"":
        return text_of(float(item)) if "." in item else item
    if "\\" not in item:
        return item[1:-1]
    return json.loads(item) if item[0] == '"' else literal_eval(item)


def _not_a_list(text: str) -> ValueError:
    return ValueError(
        f"expected tags, or a whole list of them such as ['cat', 'dog'], got {excerpt(text)}; "
        "repair the cell, or turn the column into lists of names and pass the DataFrame"
    )


class Meanings:
    """What the values of a table mean: 1, 0, and those that the caller declares."""

    def __init__(self, absent: Any, unknown: Any) -> None:
        self.absent, self.unknown = _declared(absent), _declared(unknown)
        absent_keys, unknown_keys = set(map(_key, self.absent)), set(map(_key, self.unknown))
        if both := absent_keys & unknown_keys:
            raise ValueError(f"expected a value in absent or in unknown, got {both} in both")
        self._by_key = {1: PRESENT, 0: ABSENT, "true": PRESENT, "false": ABSENT}
        self._by_key |= dict.fromkeys(absent_keys, ABSENT) | dict.fromkeys(unknown_keys, UNKNOWN)

    def of(self, value: Any) -> int:
        return self._by_key.get(_key(value), INVALID)

    def problem_with(self, value: Any) -> str:
        text = text_of(value)
        key = _key(value)
        declared = text if isinstance(key, str) else text_of(key)
        spelled = repr(declared) if isinstance(key, str) else declared
        return (
            f"expected 1, 0 or a declared value, got {excerpt(text) if text else 'an empty cell'}; "
            f"correct it, or say what it means with absent=[{spelled}] or unknown=[{spelled}]"
        )


def _declared(values: Any) -> set[str]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str)
    return set(map(name_of, values if is_list else [values]))


def _key(value: Any) -> float | str:
    """Values meet as numbers if they are numbers, so that -1 is '-1.0', and else in lower case."""
    text = name_of(value).lower().replace("−", "-")
    is_number = re.fullmatch(r"[+-]?(\d+(\.\d*|,0{1,2})?|\.\d+)(e[+-]?\d+)?", text)
    return float(text.replace(",", ".")) if is_number else text
