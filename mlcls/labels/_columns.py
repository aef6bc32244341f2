"""What a table's columns say: the ids, the tags, and whether a class is present."""

import re
from functools import cache
from itertools import chain
from posixpath import normpath

import numpy as np

from mlcls._checks import checked_class_names, repeated
from mlcls.labels._lines import excerpt
from mlcls.labels._names import nearest_name
from mlcls.labels._sheet import Sheet
from mlcls.labels.cells import DAMAGED, key_of, name_of, tags_in, text_of, unescaped

PRESENT, ABSENT, UNKNOWN, OTHER = 1, 0, -1, -2

# Names hold commas and spaces too, so those two pass once the caller has stated the separator.
_SEPARATORS, _ALSO_IN_NAMES = "\n|;｜；，、", ",\t "
_WAY_OUT = "or pass class_names, which are taken as written"


def read_ids(sheet: Sheet, id: str | None, used: list[int]) -> tuple[Sheet, list[str], np.ndarray]:
    """The rows that are not blank, the ids as they appear, and the number of each row's id."""
    from pandas import factorize

    header, cells = sheet.header, sheet.cells
    column = sheet.first_column() if id is None else sheet.position(name_of(id))
    if column in used:
        raise ValueError(
            f"{sheet.name}: expected a column of ids, got {header[column]!r}, which holds labels; "
            "name the ids with id=, or number a DataFrame's rows with reset_index()"
        )
    names, (codes, distinct) = {name.casefold() for name in header}, sheet.distinct(column)
    texts = [text_of(cell) for cell in distinct]
    is_odd = [t[:1] in "\ufeff" or t.casefold() in names or DAMAGED.fullmatch(t) for t in texts]
    for row in np.flatnonzero(np.array(is_odd, bool)[codes]):
        text, beside = texts[codes[row]], {name_of(c).casefold() for c in cells.iloc[row]} - {""}
        if len(beside & names) > 1 or text[:1] == "\ufeff":
            raise sheet.error(row, column, "expected an id, got the header again; delete the row")
        if beside and not text:
            raise sheet.error(row, column, "expected an id; fill it in, or name the ids with id=")
        if DAMAGED.fullmatch(text):
            problem = f"expected an id, got {text!r}, a spreadsheet's error or rounded number"
            fix = "keep the ids as text or, if this is one, put an apostrophe before it"
            raise sheet.error(row, column, f"{problem}; {fix}")
    # `a.jpg` and `./a.jpg` are one image, under the spelling that comes first.
    texts = [unescaped(t) for t in texts]
    paths = [normpath(t.replace("\\", "/")) if "/" in t or "\\" in t else t or None for t in texts]
    numbers, _ = factorize(np.array(paths, object))
    _, firsts = np.unique(numbers, return_index=True)
    if not (ids := [texts[first] for first in firsts.tolist() if texts[first]]):
        raise ValueError(f"{sheet.name}: expected rows under the header, got none")
    images = numbers[codes]
    cells, images = (each[images >= 0] if images.min() < 0 else each for each in (cells, images))
    sheet = sheet._replace(cells=cells, id_column=column)
    if id is None:
        _check_first_column(sheet, column, used, ids)
    return sheet, ids, images


def _check_first_column(sheet: Sheet, column: int, used: list[int], ids: list[str]) -> None:
    """Ask for the ids where the table has a choice, and the first column does not look it."""
    header = sheet.header
    others = sorted(set(range(column + 1, len(header))) - set(used))
    ask = f"pass id= with the column of ids, or id={header[column]!r} if it is this one"
    if others and re.fullmatch(r"(Unnamed: \d+)?", header[column]) and all(map(str.isdecimal, ids)):
        raise ValueError(f"{sheet.name}: expected ids first, got row numbers; {ask}")
    for other in others if len(ids) < len(sheet.cells) else []:
        if (count := len(sheet.distinct(other)[1])) > len(ids):
            raise ValueError(
                f"{sheet.name}: expected ids first, got {header[column]!r} with {len(ids):,} "
                f"values, where {header[other]!r} has {count:,}; {ask}"
            )


def read_tags(
    sheet: Sheet, column: int, separator: str | None, names: list[str], special: dict[str, int]
) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The class names, and each tag's row and class, or the negative number that is `special`."""
    spelled = names and checked_class_names(map(name_of, names), to_look_up=True)
    numbers = {name: number for number, name in enumerate(spelled)}
    given = {*map(str.casefold, spelled), *special}
    # Another spelling finds a given class too, unless two share it, or it is a code such as 1.10.
    shared = set(repeated(keys := [key_of(name) for name in names]))
    by_key = {key: k for k, key in enumerate(keys) if key not in shared and key.islower()}

    @cache
    def class_of(tag: str, is_quoted: bool) -> int | None:
        name, key = name_of(tag), key_of(tag)
        if not name or key in special:
            return special[key] if name else None
        if not names:
            _check_is_one_tag(tag.strip(), is_quoted, separator)
        elif name not in numbers and key not in by_key:
            raise ValueError(
                f"expected a tag among class_names, got {excerpt(name)}; the nearest is "
                f"{nearest_name(name, names)!r}. Correct it, check separator=, or drop it: with "
                f"absent=[{name!r}] or, if value= is given, with its rows"
            )
        return numbers.setdefault(name, by_key.get(key, len(numbers)))

    codes, cells = sheet.distinct(column)
    lists = []
    for code, cell in enumerate(cells):
        try:
            tags, are_quoted = tags_in(cell, separator, given)
            classes = [k for tag in tags if (k := class_of(tag, are_quoted)) is not None]
        except ValueError as error:
            raise sheet.error((codes == code).argmax(), column, str(error)) from None
        lists.append(tuple(classes) or (special[""],))
    if not names and (problem := _problem_with([*numbers], max(map(len, lists)))):
        raise ValueError(f"{sheet.name}: {problem}, {_WAY_OUT}")
    names = names or sorted(numbers, key=_numbers_first)
    ranks = np.argsort([numbers[name_of(name)] for name in names]).astype(np.int32)
    of_rows = [lists[code] for code in codes.tolist()]
    rows = np.arange(len(codes)).repeat(list(map(len, of_rows)))
    ks = np.fromiter(chain.from_iterable(of_rows), np.int32, len(rows))
    return names, rows, np.where(ks < 0, ks, ranks[ks.clip(0)])


def _check_is_one_tag(tag: str, is_quoted: bool, separator: str | None) -> None:
    name, got = name_of(tag), excerpt(tag)
    if DAMAGED.fullmatch(name):
        fix = f"mend it, pass unknown=[{name!r}], {_WAY_OUT}"
        raise ValueError(f"expected no spreadsheet's error, got {got}; {fix}")
    if name[0] + name[-1] in ("[]", "{}"):
        fix = f"drop them, {_WAY_OUT}"
        raise ValueError(f"expected brackets only around a whole list, got {got}; {fix}")
    for mark in "" if is_quoted else _SEPARATORS + _ALSO_IN_NAMES * (separator is None):
        if mark in tag or mark in name:
            other = "a separator that no tag holds, such as '|', " * (mark in _ALSO_IN_NAMES)
            raise ValueError(
                f"expected one tag, got {got}; if it is several, pass separator={mark!r}. If it "
                f"is one, pass {other}{'or ' * bool(other)}class_names"
            )


def _problem_with(names: list[str], most_in_a_cell: int) -> str | None:
    if not (keys := [key_of(name) for name in names]):
        return "expected a tag, got none; check tags="
    if most_in_a_cell > 1 and all(re.fullmatch(r"-?[01]|0\.\d+|true|false", key) for key in keys):
        return f"expected tags, got rows of targets that hold {names[:3]}; use columns="
    for twice in repeated(keys):
        alike = sorted(name for name, key in zip(names, keys, strict=True) if key == twice)
        return f"expected distinct tags, got {alike}, which differ only in case or form; unify them"
    return None


def _numbers_first(name: str) -> tuple[bool, float, str]:
    is_number = re.fullmatch(r"-?\d+(\.\d+)?", name)
    return not is_number, float(name) if is_number else 0, name


def read_values(sheet: Sheet, column: int, declared: dict[str, int]) -> np.ndarray:
    """Whether each cell says present, absent or unknown."""
    coded = sheet.cells[column].array  # A file's column comes with codes, and -1 is missing.
    is_coded = coded.dtype == "category"
    codes, cells = (coded.codes, [*coded.categories, ""]) if is_coded else sheet.distinct(column)
    meanings = {"1": PRESENT, "true": PRESENT, "0": ABSENT, "false": ABSENT} | declared
    values = np.array([meanings.get(key_of(cell), OTHER) for cell in cells], np.int8).take(codes)
    for row in np.flatnonzero(values == OTHER):
        text, fix = text_of(cells[codes[row]]), "present=[...], absent=[...] or unknown=[...]"
        if spelled := {"": "''", "-1": "-1"}.get(key_of(text)):
            fix = f"absent=[{spelled}] or unknown=[{spelled}]"
        got = excerpt(text) if text else "an empty cell"
        problem = f"expected 1, 0 or a declared value, got {got}; correct it, or declare it in"
        raise sheet.error(row, column, f"{problem} {fix}")
    return values
