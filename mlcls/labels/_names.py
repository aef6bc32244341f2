"""The spellings under which class names are looked up."""

import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches

from mlcls._checks import nfc

# ConceptNet keeps a point or an apostrophe inside a word or a number: "u.s", "adam's", "3.5".
_INSIDE_A_WORD = r"(?<=[^\W\d_])[.'](?=[^\W\d_])|(?<=\d)[.,'](?=\d)"
# It also drops + and #, which stay here, or "C++" would silently be read as "C".
_PUNCTUATION = r"""[-_.,;:!?'"`()\[\]{}<>/\\|&*~=^@%$¡¿«»\u2010-\u2027、。「」（）]"""
_BREAK = re.compile(f"({_INSIDE_A_WORD})|{_PUNCTUATION}")
_ELISION = re.compile(r"(?<![^\W_])([^\W_]{1,2})'(?=[aehiouyáéíóúàèìòùâêîôûåïöœ])", re.IGNORECASE)
_ARTICLES = {"a", "an", "the"}


def nearest_name(name: str, names: Iterable[str]) -> str:
    """The known name that is spelled most like this one."""
    by_lower_case = {known.lower(): known for known in names}
    return by_lower_case[get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)[0]]


def aliased(names: list[str], aliases: Mapping[str, str] | None) -> list[str]:
    """What to look up for each name: its alias or else itself, with single spaces."""
    aliases = {} if aliases is None else aliases
    if not isinstance(aliases, Mapping):
        raise TypeError(f"expected aliases to map names to phrases, got {type(aliases).__name__}")
    aliases = {nfc(str(name)): alias for name, alias in aliases.items()}
    for name, alias in aliases.items():
        if name not in names:
            raise ValueError(
                f"expected the keys of aliases to be among the names, got {name!r}; "
                f"the nearest is {nearest_name(str(name), names)!r}"
            )
        if not isinstance(alias, str) or not alias.strip():
            raise ValueError(f"expected one word or phrase as the alias of {name!r}, got {alias!r}")
    return [" ".join(nfc(aliases.get(name, name)).split()) for name in names]


def underscored(phrase: str) -> str:
    """One spelling for 'hot dog', 'hot-dog' and 'hot_dog'."""
    return phrase.replace(" ", "_").replace("-", "_")


def term_of(phrase: str) -> str:
    """The key under which spellings meet that differ in case, or in what joins their words."""
    return underscored(nfc(phrase).lower())


def words_of(phrase: str) -> list[str]:
    """The words between the spaces and the punctuation, as ConceptNet divides them."""
    text = _ELISION.sub(r"\1 ", phrase.replace("’", "'"))
    return _BREAK.sub(lambda mark: mark[1] or " ", text).split()


def bare_term(phrase: str) -> str:
    """The term without punctuation: 'St. Bernard' is 'st_bernard'."""
    return "_".join(words_of(nfc(phrase))).casefold()


def terms_for(phrase: str, language: str) -> list[str]:
    """The terms to try in turn: as it is written, without punctuation, and without articles."""
    words = bare_term(phrase).split("_")
    terms = [term_of(phrase), "_".join(words)]
    if language == "en":
        words = [word for word in words if word not in _ARTICLES]
        terms.append("_".join(words).removeprefix("to_"))
    return [term for term in dict.fromkeys(terms) if term]


def concept_prefix(language: str) -> str:
    """What ConceptNet and Numberbatch put before each term of a language."""
    if not isinstance(language, str) or not re.fullmatch(r"[a-z]{2,3}(-[a-z]+)*", language):
        raise ValueError(f"expected a lower-case language code such as 'en', got {language!r}")
    return f"/c/{language}/"
