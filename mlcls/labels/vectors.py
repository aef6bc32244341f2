"""Label vectors from pretrained word embeddings."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlcls._checks import checked_class_names
from mlcls.labels._names import concept_prefix, underscored, aliased, term_of, terms_for, words_of
from mlcls.labels._vector_file import read_vectors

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

    def is_wanted(token: str) -> bool:
        return term_of(token.removeprefix(prefix)) in wanted

    vocabulary: _Vocabulary = {}
    undecodable: list[str] = []
    for token, vector in read_vectors(path, is_wanted, undecodable.append, progress=progress):
        spelling = token.removeprefix(prefix)
        vocabulary.setdefault(term_of(spelling), {}).setdefault(spelling, vector)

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
            "aliases={name: phrase}, or embed the names with a text encoder"
            + "".join(f". A token was skipped in {problem}" for problem in undecodable)
        )
    return torch.from_numpy(np.stack([vector for vector, _ in found])).float()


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
