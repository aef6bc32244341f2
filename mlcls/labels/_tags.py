"""The classes in a column of tags. What looks like a misreading is refused."""

import re
from collections.abc import Iterable
from functools import cache
from itertools import chain

import numpy as np

from mlcls._checks import checked_class_names, repeated
from mlcls.labels._cells import FAILED, LIST_START, items_of, key_of, name_of, text_of, unescaped
from mlcls.labels._lines import excerpt
from mlcls.labels._names import nearest_name
from mlcls.labels._sheet import Sheet

_WAY_OUT = "or pass class_names, which are taken as written"


class Tags:
    """A tag stands for the number of its class, or for the negative number that `special` gives."""

    def __init__(self, separator: str | None, names: list[str], special: dict[str, int]) -> None:
        self.separator, self.names, self.special = separator, names, special
        spelled = names and checked_class_names(map(name_of, names), to_look_up=True)
        self.numbers = {name: number for number, name in enumerate(spelled)}
        self.given = {*map(str.casefold, spelled), *special}
        # Another spelling finds a given class too, unless two classes share it.
        shared = repeated(map(key_of, names))
        self.by_key = {key: k for k, key in enumerate(map(key_of, names)) if key not in shared}
        self.unquoted: set[str] = set()
        self.lengths: set[int] = set()

    def read(self, sheet: Sheet, column: int) -> tuple[list[str], np.ndarray, np.ndarray]:
        """The class names, and the row and the class of each tag."""
        class_of = cache(self._class_of)

        def classes_in(cell: object) -> list[int]:
            classes = [class_of(tag) for tag in self._tags_in(cell) if tag.strip()]
            self.lengths.add(len(classes))
            return classes or [self.special[""]]

        in_text, lists = cache(classes_in), []
        try:
            for cell in sheet.cells[column].tolist():
                lists.append(in_text(cell) if isinstance(cell, str) else classes_in(cell))
        except ValueError as error:
            raise sheet.error(len(lists), column, str(error)) from None
        if not self.names and (problem := self._misreading()):
            raise ValueError(f"{sheet.name}: {problem}, {_WAY_OUT}")
        rows = np.arange(len(lists)).repeat(list(map(len, lists)))
        classes = np.fromiter(chain.from_iterable(lists), np.int32)
        names = self.names or sorted(self.numbers, key=_numbers_first)
        ranks = np.argsort([self.numbers[name_of(name)] for name in names])
        return names, rows, np.where(classes < 0, classes, ranks[classes.clip(min=0)])

    def _tags_in(self, cell: object) -> list[str]:
        if not isinstance(cell, str | bytes) and isinstance(cell, Iterable):
            return items_of(cell, self.separator)
        tags = [text := unescaped(text_of(cell))]
        if self.separator is not None and text.casefold() not in self.given:
            tags = text.split(None if self.separator == " " else self.separator)
        if LIST_START.match(text) and any(t.strip().casefold() not in self.given for t in tags):
            tags = items_of(text, self.separator)
            if "'" in text or '"' in text:
                return tags
        self.unquoted.update(tags)
        return tags

    def _class_of(self, tag: str) -> int:
        name, key = name_of(tag), key_of(tag)
        number = self.special.get(key, self.numbers.get(name, self.by_key.get(key)))
        if number is not None and (self.names or number < 0):
            return number
        if self.names:
            raise ValueError(
                f"expected a tag among class_names, got {excerpt(name)}; the nearest is "
                f"{nearest_name(name, self.numbers)!r}. Correct it, check separator=, or drop it: "
                f"with absent=[{name!r}] or, if value= is given, with its rows"
            )
        if "\n" in tag.strip():
            wanted, fix = "a tag on one line", "close the cell's quote, pass separator='\\n'"
        elif FAILED.fullmatch(name):
            wanted, fix = "a tag, not a spreadsheet's error", f"mend it, pass unknown=[{name!r}]"
        elif name[0] + name[-1] in ("[]", "{}"):
            wanted, fix = "brackets only around a whole list", "drop them"
        else:
            return self.numbers.setdefault(name, len(self.numbers))
        raise ValueError(f"expected {wanted}, got {excerpt(tag)}; {fix}, {_WAY_OUT}")

    def _misreading(self) -> str | None:
        """What the classes as a whole give away."""
        keys, lengths = {name: key_of(name) for name in self.numbers}, self.lengths - {0}
        if not keys:
            return "expected a tag, got none; check tags="
        are_values = all(re.fullmatch(r"-?[01]|0\.\d+|true|false", key) for key in keys.values())
        if are_values and (min(lengths) > 1 or max(lengths) > 2):
            return f"expected tags, got rows of targets such as {[*keys][:3]}; use columns="
        tags = {name_of(tag) for tag in self.unquoted} & set(keys)
        for mark in sorted(set(re.findall(r"\W|_", "".join(tags))), key=lambda m: (m == " ", m)):
            is_sure = mark in "|;｜；，、" or (mark == "," and self.separator is None)
            if is_sure or ((mark == "," or max(lengths) == 1) and _are_lists(tags, mark)):
                joined = excerpt(min(tag for tag in tags if mark in tag))
                return f"expected one tag, got {joined}; if it is several, pass separator={mark!r}"
        for key in repeated(keys.values()):
            alike = sorted(name for name in keys if keys[name] == key)
            return f"expected distinct tags, got {alike}, which differ only in case or form; fix it"
        return None


def _are_lists(tags: set[str], mark: str) -> bool:
    """To split names makes more of them. Lists are made of few tags, and of shorter lists."""
    joined = {tag for tag in tags if mark in tag.strip(mark)}
    pieces = {piece.strip() for tag in joined for piece in tag.split(mark)} - {""}
    ends = {end.strip() for t in joined for end in (t.partition(mark)[2], t.rpartition(mark)[0])}
    return len(pieces - (tags - joined)) < len(joined) and not ends.isdisjoint(tags)


def _numbers_first(name: str) -> tuple[bool, float, str]:
    is_number = re.fullmatch(r"-?\d+(\.\d+)?", name)
    return not is_number, float(name) if is_number else 0, name
