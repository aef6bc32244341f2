"""Label vectors from pretrained word embeddings."""

from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mlcls.labels._names import checked_names, concept_prefix, joined, phrases_for, term_of
from mlcls.labels._vector_file import read_vectors

# The vectors of the file's spellings of each term, in the file's order.
_Vocabulary = dict[str, dict[str, list[float]]]


def word_vectors(
    path: str | PathLike[str],
    names: Iterable[str],
    *,
    aliases: Mapping[str, str] | None = None,
    language: str = "en",
    progress: bool = False,
) -> Tensor:
    """Look up label vectors in a GloVe, word2vec, fastText or Numberbatch text file.

    A name gets the vector of its whole phrase if the file has it (`hot dog`, `hot_dog` or
    `hot-dog`), and else the mean of its words. A missing word with hyphens is in turn the mean of
    its parts. The name's own letter case is preferred, then lower case, then the file's first
    spelling. The file is streamed, so memory does not grow with it.

    Args:
        path: A UTF-8 file, plain or `.gz`, with a token and its E numbers on each line. A first
            line with the count and the width is optional.
        names: The K class names.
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
    names = checked_names(names)
    prefix = concept_prefix(language)
    phrases = phrases_for(names, aliases)
    wanted = {term_of(piece) for phrase in phrases for piece in _all_pieces(phrase)}

    def is_wanted(token: str) -> bool:
        return term_of(token.removeprefix(prefix)) in wanted

    vocabulary: _Vocabulary = {}
    for token, vector in read_vectors(path, is_wanted, progress=progress):
        spelling = token.removeprefix(prefix)
        vocabulary.setdefault(term_of(spelling), {}).setdefault(spelling, vector)

    missing = [
        repr(name) + ("" if words == [name] else f" (lacks {', '.join(map(repr, words))})")
        for name, phrase in zip(names, phrases, strict=True)
        if (words := _missing_words(phrase, vocabulary))
    ]
    if missing:
        raise ValueError(
            f"expected a vector for every label, but {Path(path)} has none for {len(missing)} of "
            f"{len(names)}: {', '.join(missing)}; give them other words with "
            "aliases={name: phrase}, or embed the names with a text encoder"
        )
    return torch.from_numpy(np.stack([_vector(phrase, vocabulary) for phrase in phrases])).float()


def _pieces(phrase: str) -> list[str]:
    """The words of a phrase, or the hyphenated parts of a word, or nothing if it is neither."""
    for separator in (" ", "_", "-"):
        if separator in phrase:
            # A dash between words is punctuation, not a word.
            return [piece for piece in phrase.split(separator) if piece.strip("_-")]
    return []


def _all_pieces(phrase: str) -> list[str]:
    return [phrase, *(inner for piece in _pieces(phrase) for inner in _all_pieces(piece))]


def _missing_words(phrase: str, vocabulary: _Vocabulary) -> list[str]:
    if term_of(phrase) in vocabulary:
        return []
    if pieces := _pieces(phrase):
        return [word for piece in pieces for word in _missing_words(piece, vocabulary)]
    return [phrase]


def _vector(phrase: str, vocabulary: _Vocabulary) -> np.ndarray:
    def distance(spelling: str) -> tuple[bool, ...]:
        return spelling != phrase, joined(spelling) != joined(phrase), not spelling.islower()

    if spellings := vocabulary.get(term_of(phrase)):
        return np.array(spellings[min(spellings, key=distance)])
    return np.mean([_vector(piece, vocabulary) for piece in _pieces(phrase)], axis=0)
