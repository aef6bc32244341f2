"""The classes in a column of tags. What looks like a misreading is refused."""

import re
from functools import cache

import numpy as np

from mlcls._checks import checked_class_names, repeated
from mlcls.labels._cells import FAILED, key_of, name_of, tags_in
from mlcls.labels._lines import excerpt
from mlcls.labels._names import nearest_name
from mlcls.labels._sheet import Sheet

_WAY_OUT = "or pass class_names, which are taken as written"


def read_tags(
    sheet: Sheet, column: int, separator: str | None, names: list[str], special: dict[str, int]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The class names, and each tag's row and class, or the negative number that is `special`."""
    from pandas import Series

    spelled = names and checked_class_names(map(name_of, names), to_look_up=True)
    numbers = {name: number for number, name in enumerate(spelled)}
    given = {*map(str.casefold, spelled), *special}
    # Another spelling finds a given class too, unless two share it, or it is a code such as 1.10.
    shared = repeated(keys := [key_of(name) for name in names])
    by_key = {key: k for k, key in enumerate(keys) if key not in shared and key.islower()}

    @cache
    def class_of(tag: str) -> int | None:
        name, key = name_of(tag), key_of(tag)
        if not name or key in special:
            return special[key] if name else None
        if name not in numbers and key not in by_key:
            _check_new(tag, names)
        return numbers.setdefault(name, by_key.get(key, len(numbers)))

    codes, cells = sheet.distinct(column)
    lists, unquoted = [], set[object]()
    for code, cell in enumerate(cells):
        try:
            tags, are_quoted = tags_in(cell, separator, given)
            classes = [k for k in map(class_of, tags) if k is not None]
        except ValueError as error:
            raise sheet.error((codes == code).argmax(), column, str(error)) from None
        lists.append(tuple(classes) or (special[""],))
        unquoted.update(() if are_quoted else tags)
    lengths = {len(classes) for classes in lists if classes[0] >= 0}
    if not names and (problem := _misreading([*numbers], unquoted, lengths, separator)):
        raise ValueError(f"{sheet.name}: {problem}, {_WAY_OUT}")
    found = Series(lists).iloc[codes].reset_index(drop=True).explode()
    ks, names = found.to_numpy(np.int32), names or sorted(numbers, key=_numbers_first)
    ranks = np.argsort([numbers[name_of(name)] for name in names])
    return names, found.index.to_numpy(), np.where(ks < 0, ks, ranks[ks.clip(0)])


def _check_new(tag: str, class_names: list[str]) -> None:
    name = name_of(tag)
    if class_names:
        raise ValueError(
            f"expected a tag among class_names, got {excerpt(name)}; the nearest is "
            f"{nearest_name(name, class_names)!r}. Correct it, check separator=, or drop it: with "
            f"absent=[{name!r}] or, if value= is given, with its rows"
        )
    for is_wrong, wanted, fix in [
        ("\n" in tag.strip(), "a tag on one line", "close the quote, pass separator='\\n'"),
        (FAILED.fullmatch(name), "no spreadsheet's error", f"mend it, pass unknown=[{name!r}]"),
        (name[0] + name[-1] in ("[]", "{}"), "brackets only around a whole list", "drop them"),
    ]:
        if is_wrong:
            raise ValueError(f"expected {wanted}, got {excerpt(tag)}; {fix}, {_WAY_OUT}")


def _misreading(names: list[str], unquoted: set, lengths: set[int], separator: str | None) -> str:
    """What the classes as a whole give away, with the numbers of tags that the cells have."""
    if not (keys := [key_of(name) for name in names]):
        return "expected a tag, got none; check tags="
    are_values = all(re.fullmatch(r"-?[01]|0\.\d+|true|false", key) for key in keys)
    if are_values and (min(lengths, default=0) > 1 or max(lengths, default=0) > 2):
        return f"expected tags, got rows of targets that hold {names[:3]}; use columns="
    tags = set(map(name_of, unquoted)).intersection(names)
    for mark in sorted(set(re.findall(r"\W|_", "".join(tags))), key=lambda m: (m == " ", m)):
        # Names hold commas and spaces too. But to split names makes more of them, whereas lists
        # are made of few tags, and of shorter lists.
        joined = {tag for tag in tags if mark in tag.strip(mark)}
        pieces = {piece.strip() for tag in joined for piece in tag.split(mark)} - (tags - joined)
        ends = {e.strip() for t in joined for e in (t.partition(mark)[2], t.rpartition(mark)[0])}
        are_lists = len(pieces) < len(joined) and ends & tags and (mark == "," or lengths == {1})
        if are_lists or mark in "|;｜；，、" + "," * (separator is None):
            example = excerpt(min(tag for tag in tags if mark in tag))
            return f"expected one tag, got {example}; if it is several, pass separator={mark!r}"
    for twice in repeated(keys):
        alike = sorted(name for name, key in zip(names, keys, strict=True) if key == twice)
        return f"expected distinct tags, got {alike}, which differ only in case or form; unify them"
    return ""


def _numbers_first(name: str) -> tuple[bool, float, str]:
    is_number = re.fullmatch(r"-?\d+(\.\d+)?", name)
    return not is_number, float(name) if is_number else 0, name
