"""The label graph that a knowledge base implies."""

import json
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from os import PathLike

import numpy as np
import torch
from torch import Tensor
from tqdm.auto import tqdm

from mlcls._checks import checked_class_names, nfc
from mlcls.labels._lines import encoding_problem, excerpt, line_error, numbered_lines
from mlcls.labels._names import aliased, bare_term, concept_prefix, term_of, terms_for

# The positions of the two terms of each assertion, with None for a term that is not a label.
_Matches = Iterator[tuple[int | None, int | None]]


def conceptnet_graph(
    path: str | PathLike[str] | Iterable[Sequence[str]],
    class_names: Iterable[str],
    *,
    aliases: Mapping[str, str] | None = None,
    language: str = "en",
    progress: bool = False,
) -> Tensor:
    """Build MLADG's knowledge graph from ConceptNet 5 (Speer et al., AAAI 2017) or your own pairs.

    Rows are receivers, and the diagonal is zero.

    ```text
    G[i,j] = assertions that hold labels i and j / assertions that hold label i      i ≠ j
    ```

    Every assertion counts once, whatever its relation, direction and weight. A label matches a
    whole term in any sense. The input is streamed, so memory does not grow with it.

    Args:
        path: ConceptNet's assertions file, plain or `.gz`. Or any iterable of `(head, tail)`
            pairs, written as phrases or as ConceptNet URIs.
        class_names: The K class names. Letter case and punctuation need not match.
        aliases: The phrase to look up in place of a name, such as `{"tvmonitor": "television"}`.
        language: The language in which URIs are matched.
        progress: Show a progress bar.

    Returns:
        A float32 graph of shape (K, K).

    Raises:
        ValueError: For a malformed, truncated or over-long line, with its file and number; or if
            a file holds none of the labels.

    Warns:
        UserWarning: With the labels that no assertion holds. They get no edges.

    Examples:
        >>> from mlcls.labels import conceptnet_graph
        >>> pairs = [("cat", "sofa"), ("cat", "pet"), ("TV", "sofa")]
        >>> conceptnet_graph(pairs, ["cat", "sofa", "tvmonitor"], aliases={"tvmonitor": "tv"})
        tensor([[0.0000, 0.5000, 0.0000],
                [0.5000, 0.0000, 0.5000],
                [0.0000, 1.0000, 0.0000]])
    """
    names = checked_class_names(class_names, to_look_up=True)
    prefix = concept_prefix(language)
    choices = [terms_for(phrase, language) for phrase in aliased(names, aliases)]
    terms = list(dict.fromkeys(term for choice in choices for term in choice))
    positions = {term: position for position, term in enumerate(terms)}
    if isinstance(path, str | PathLike):
        matches = _matches_in_file(path, positions, prefix, progress)
    else:
        matches = _matches_in_pairs(path, positions, prefix, progress)

    held = [0] * len(terms)
    together: Counter[tuple[int, int]] = Counter()
    for head, tail in matches:
        if head is not None:
            held[head] += 1
        if tail is not None and tail != head:
            held[tail] += 1
            if head is not None:
                together[head, tail] += 1

    order = [
        max((positions[term] for term in choice), key=lambda position: held[position] > 0)
        for choice in choices
    ]
    if unseen := [name for name, position in zip(names, order, strict=True) if not held[position]]:
        problem = (
            f"no assertion holds {len(unseen)} of the {len(names)} labels, so they get no edges: "
            f"{unseen}; give them other spellings with aliases={{name: phrase}}, or check "
            f"language={language!r}"
        )
        if unseen == names and isinstance(path, str | PathLike):
            raise ValueError(f"{path}: {problem}")
        warnings.warn(problem, stacklevel=2)
    counts = np.zeros((len(terms), len(terms)))
    for pair, count in together.items():
        counts[pair] = count
    graph = (counts + counts.T) / np.maximum(held, 1)[:, None]
    return torch.from_numpy(graph[np.ix_(order, order)]).float()


def _matches_in_file(
    path: str | PathLike[str], positions: dict[str, int], prefix: str, progress: bool
) -> _Matches:
    def position_of(uri: str) -> int | None:
        return positions.get(nfc(uri.strip().removeprefix(prefix).partition("/")[0]))

    last = None
    for number, line in numbered_lines(path, progress=progress):
        if not (line := line.strip(" \t\n")):
            continue
        cells = line.split("\t")
        # Table writers, such as that of pandas, put the JSON in quotes.
        is_whole = len(cells) == 5 and line[:3] == "/a/" and line.endswith(("}", '}"'))
        if (problem := encoding_problem(line)) or not (is_whole and cells[2] and cells[3]):
            raise line_error(path, number, problem or _not_an_assertion(line))
        head = position_of(cells[2]) if prefix in cells[2] else None
        tail = position_of(cells[3]) if prefix in cells[3] else None
        if head is not None or tail is not None:
            yield head, tail
        last = number, line
    if last is None:
        raise line_error(path, 1, "expected assertions, got an empty file; download it again")
    # Parsing all the JSON would be slow, and only the last line can be cut by a broken download.
    try:
        json.loads(cells[4][1:-1].replace('""', '"') if cells[4][0] == '"' else cells[4])
    except ValueError:
        raise line_error(path, last[0], _not_an_assertion(last[1])) from None


def _matches_in_pairs(
    pairs: Iterable[Sequence[str]], positions: dict[str, int], prefix: str, progress: bool
) -> _Matches:
    def position_of(text: str) -> int | None:
        phrase = " ".join(text.split())
        if phrase.startswith(prefix):
            phrase = phrase.removeprefix(prefix).partition("/")[0]
        term = term_of(phrase)
        # Most phrases have no punctuation to drop, and a URI of another language must not match.
        if term not in positions and not (term.replace("_", "").isalnum() or phrase[:3] == "/c/"):
            term = bare_term(phrase)
        return positions.get(term)

    for index, pair in enumerate(tqdm(pairs, unit=" pairs", disable=not progress)):
        match pair.tolist() if isinstance(pair, np.ndarray) else pair:
            case [str(head), str(tail)]:
                yield position_of(head), position_of(tail)
            case _:
                raise ValueError(
                    f"expected a (head, tail) pair of strings at index {index}, got "
                    f"{excerpt(str(pair))}; drop the relation from triples, and pass a file by "
                    "its path"
                )


def _not_an_assertion(line: str) -> str:
    columns = len(line.split("\t"))
    return (
        "expected 5 tab-separated columns (a URI '/a/…', a relation, two terms and a whole JSON "
        f"object), got {columns} in {excerpt(line)}; delete the line if it is a title or a header, "
        "download the file again if it is cut short or was saved with another separator, or pass "
        "another format as (head, tail) pairs"
    )
