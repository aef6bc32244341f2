"""The text format that GloVe, word2vec, fastText and Numberbatch share."""

import re
from collections.abc import Callable, Iterator
from itertools import takewhile
from os import PathLike

import numpy as np

from mlcls.labels._lines import encoding_problem, excerpt, line_error, numbered_lines

_HEADER = re.compile(r"([0-9]{1,18})[ \t]+([1-9][0-9]{0,5})")
_SEPARATOR = re.compile(r"[ \t]+")
_NUMBER_CHARACTERS = b"0123456789+-.eE"
_LARGEST = float(np.finfo(np.float32).max)
_NO_VECTOR = (
    "expected a token and its numbers, or a header of two integers, separated by spaces; got %s. "
    "Delete the line if it is a title, and write decimals with a point"
)


def read_vectors(
    path: str | PathLike[str],
    is_wanted: Callable[[str], bool],
    on_undecodable: Callable[[str], object],
    *,
    progress: bool,
) -> Iterator[tuple[str, list[float]]]:
    """Check every line, and yield the wanted tokens with their vectors.

    Tokens that were cut inside a character occur in real files. They match no name, and
    `on_undecodable` hears of the first.
    """
    promised = width = count = first = 0
    is_decodable = True
    for number, line in numbered_lines(path, progress=progress):
        # Only ASCII space goes: other kinds are tokens in real vocabularies.
        if not (line := line.strip(" \t\n")):
            continue
        if not first:
            first, header = number, _HEADER.fullmatch(line)
            promised, width = map(int, header.groups()) if header else (0, _width_of(line))
            if not width:
                raise line_error(path, number, encoding_problem(line) or _NO_VECTOR % excerpt(line))
            gaps = b" " * (width - 1)
            if header:
                continue
        count += 1
        if is_decodable and (problem := encoding_problem(line)):
            is_decodable = False
            on_undecodable(f"line {number}: {problem}")

        # Converting numbers takes most of the time, so skip sound lines that nobody wants.
        token, _, values = line.partition(" ")
        is_plain = values.encode(errors="replace").translate(None, _NUMBER_CHARACTERS) == gaps
        if values and is_plain and "  " not in values and not is_wanted(token):
            continue
        try:
            token, vector = _parse(line, width, first)
        except ValueError as error:
            raise line_error(path, number, encoding_problem(line) or str(error)) from None
        if is_wanted(token):
            yield token, vector
    if not first:
        raise line_error(path, 1, "expected word vectors, got an empty file; download it again")
    if count < promised:
        problem = f"expected the {promised:,} vectors that the header promises, got {count:,}"
        fix = "download the file again or, if you shortened it, delete its header line"
        raise line_error(path, number, f"{problem}; {fix}")


def _width_of(line: str) -> int:
    return len(list(takewhile(_is_number, reversed(_SEPARATOR.split(line)[1:]))))


def _parse(line: str, width: int, first: int) -> tuple[str, list[float]]:
    """Take the numbers from the right, since a token may contain spaces."""
    fields = _SEPARATOR.split(line)
    words, values = fields[:-width], fields[-width:]
    if not words or _holds_values(words, values):
        raise ValueError(
            f"expected a token and {width} numbers, the width that line {first} sets, got "
            f"{len(fields) - 1} fields after the first in {excerpt(line)}; repair or delete the "
            "faulty line, or download the file again"
        )
    if faults := [v for v in values if not (_is_number(v) and abs(float(v)) <= _LARGEST)]:
        raise ValueError(
            f"expected a token and {width} finite numbers, got {excerpt(faults[0])} among them; "
            "repair or delete the line, or download the file again"
        )
    return " ".join(words), list(map(float, values))


def _holds_values(words: list[str], values: list[str]) -> bool:
    """Tell surplus numbers from a token with spaces, such as 'route 66' or 'to infinity'."""
    numbers = [word for word in words[1:] if _is_number(word) and not word.isalpha()]
    is_part_of_token = len(numbers) == 1 and numbers[0].isdigit() and "." in values[0]
    return bool(numbers) and not is_part_of_token


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
