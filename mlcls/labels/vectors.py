"""Label vectors from pretrained word embeddings."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import checked_class_names
from mlcls.labels._lines import encoding_problem, excerpt, line_error, numbered_lines
from mlcls.labels._names import aliased, concept_prefix, term_of, terms_for, underscored, words_of

# The vectors of the file's spellings of each term, in the file's order.
_Vocabulary = dict[str, dict[str, list[float]]]


def word_vectors(
    path: str | PathLike[str],
    class_names: Iterable[str],
    *,
    aliases: Mapping[str, str] | None = None,
    language: str = "en",
    progress: bool = False,
) -> Tensor:
    """Look up label vectors in a GloVe, word2vec, fastText or Numberbatch text file.

    A name gets the vector of its whole phrase if the file has it (`hot dog`, `hot_dog` or
    `hot-dog`), and else the mean of its words. The file is streamed, so memory does not grow.

    Args:
        path: A UTF-8 file, plain or `.gz`, with a token and its E numbers on each line. A first
            line with the count and the width is optional.
        class_names: The K class names.
        aliases: The phrase to look up in place of a name, such as `{"tvmonitor": "tv monitor"}`.
        language: The language to take from multilingual Numberbatch, whose tokens are written
            as `/c/en/cat`.
        progress: Show a progress bar.

    Returns:
        Float32 vectors of shape (K, E), not normalised.

    Raises:
        ValueError: With all the words that the file lacks; or for a malformed, truncated or
            over-long line, with its file and number.

    Examples:
        >>> from pathlib import Path
        >>> from tempfile import TemporaryDirectory
        >>> from mlcls.labels import word_vectors
        >>> with TemporaryDirectory() as folder:
        ...     path = Path(folder, "vectors.txt")
        ...     _ = path.write_text("cat 1 0\\ntv 0 2\\nmonitor 1 4\\n")
        ...     word_vectors(path, ["Cat", "tvmonitor"], aliases={"tvmonitor": "tv monitor"})
        tensor([[1.0000, 0.0000],
                [0.5000, 3.0000]])
    """
    names = checked_class_names(class_names, to_look_up=True)
    prefix = concept_prefix(language)
    phrases = aliased(names, aliases)
    wanted = {term for phrase in phrases for term in _all_terms(phrase, language)}
    vocabulary: _Vocabulary = {}
    undecodable = ""  # Tokens that were cut inside a character occur in real files.
    for number, token, values in _entries(path, progress):
        spelling = token.removeprefix(prefix)
        if (term := term_of(spelling)) in wanted:
            vocabulary.setdefault(term, {}).setdefault(spelling, _vector(path, number, values))
        elif not undecodable and (problem := encoding_problem(token)):
            undecodable = f". A token was skipped in line {number}: {problem}"

    found = [_look_up(phrase, vocabulary, language) for phrase in phrases]
    missing = [
        repr(name) + ("" if words == [name] else f" (lacks {', '.join(map(repr, words))})")
        for name, (_, words) in zip(names, found, strict=True)
        if words
    ]
    if missing:
        raise ValueError(
            f"expected a vector for every label, but {Path(path)} has none for {len(missing)} of "
            f"{len(names)}: {', '.join(missing)}; give them other words with "
            "aliases={name: phrase}, or embed the names with a text encoder" + undecodable
        )
    return torch.from_numpy(np.stack([vector for vector, _ in found])).float()


def _entries(path: str | PathLike[str], progress: bool) -> Iterator[tuple[int, str, list[bytes]]]:
    """Each line's number, token and values. Those are its last fields: a token may hold spaces."""
    promised = width = count = 0
    for number, line in numbered_lines(path, progress=progress):
        # Bytes split at ASCII space alone. Other kinds of space are tokens in real files.
        if not (fields := line.encode(errors="surrogateescape").split()):
            continue
        if not width and len(fields) == 2 and all(field.isdigit() for field in fields):
            promised, width = map(int, fields)
            continue
        width = width or len(list(takewhile(_is_number, fields[:0:-1])))
        words = fields[:-width]
        if not words or any(b"." in word and _is_number(word) for word in words[1:]):
            problem = (
                f"expected a token and {width or 'its'} numbers, separated by spaces, got "
                f"{len(fields) - 1} fields after the first in {excerpt(line.strip())}; delete the "
                "line if it is a title, write decimals with a point, or download the file again"
            )
            raise line_error(path, number, encoding_problem(line) or problem)
        count += 1
        yield number, b" ".join(words).decode(errors="surrogateescape"), fields[-width:]
    if not width:
        raise line_error(path, 1, "expected word vectors, got an empty file; download it again")
    if count < promised:
        problem = f"expected the {promised:,} vectors that the header promises, got {count:,}"
        fix = "download the file again or, if you shortened it, delete its header line"
        raise line_error(path, number, f"{problem}; {fix}")


def _vector(path: str | PathLike[str], number: int, values: list[bytes]) -> list[float]:
    largest = float(np.finfo(np.float32).max)
    if faults := [v for v in values if not (_is_number(v) and abs(float(v)) <= largest)]:
        problem = f"expected finite numbers, got {excerpt(faults[0].decode(errors='replace'))}"
        raise line_error(path, number, f"{problem}; repair the line, or download the file again")
    return list(map(float, values))


def _is_number(text: bytes) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _whole_terms(phrase: str, language: str) -> list[str]:
    """The terms that stand for all of a phrase. One word does not: 'vitamin A' is no 'vitamin'."""
    terms = terms_for(phrase, language)
    if len(words_of(phrase)) > 1:
        return [terms[0], *(term for term in terms[1:] if "_" in term)]
    return [*terms, terms[-1].removesuffix("'s")]  # GloVe writes a possessive as two tokens.


def _pieces(phrase: str) -> list[str]:
    """The words of a phrase, or the parts of a word that punctuation divides, or else nothing."""
    for separator in (" ", "_", "-"):
        if separator in phrase:
            # A dash between words is punctuation, not a word.
            return [piece for piece in phrase.split(separator) if piece.strip("_-")]
    words = words_of(phrase)
    return words if len(words) > 1 else []


def _all_terms(phrase: str, language: str) -> list[str]:
    inner = [term for piece in _pieces(phrase) for term in _all_terms(piece, language)]
    return _whole_terms(phrase, language) + inner


def _look_up(phrase: str, vocabulary: _Vocabulary, language: str) -> tuple[np.ndarray, list[str]]:
    """The vector of a phrase, which is empty if words are missing, and those words."""

    def distance(spelling: str) -> tuple[bool, ...]:
        same_words = words_of(spelling) == words_of(phrase)
        same_joints = underscored(spelling) == underscored(phrase)
        return spelling != phrase, not same_joints, not same_words, not spelling.islower()

    for term in _whole_terms(phrase, language):
        if spellings := vocabulary.get(term):
            return np.array(spellings[min(spellings, key=distance)]), []
    # Punctuation between words, such as '&', counts only if the file has it.
    pieces = [piece for piece in _pieces(phrase) if words_of(piece) or term_of(piece) in vocabulary]
    found = [_look_up(piece, vocabulary, language) for piece in pieces]
    if missing := [word for _, words in found for word in words] if found else [phrase]:
        return np.empty(0), missing
    return np.mean([vector for vector, _ in found], axis=0), []
