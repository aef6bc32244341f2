"""Label names: their order, and the spellings under which they are looked up."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Set
from difflib import get_close_matches
from os import PathLike
from unicodedata import normalize


def checked_names(names: Iterable[str]) -> list[str]:
    """Require distinct strings in a definite order."""
    if isinstance(names, str | PathLike | Set | Mapping) or not isinstance(names, Iterable):
        raise TypeError(
            f"expected names to be a list of strings in class order, got {type(names).__name__}"
        )
    names = list(names)
    if not names:
        raise ValueError("expected at least one name, got none")
    for name in names:
        if not isinstance(name, str):
            raise TypeError(f"expected names to be strings, got {name!r}; convert them with str")
        if not name.strip():
            raise ValueError(f"expected names to hold text, got {name!r}; drop the blank ones")
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"expected distinct names, got {repeated} more than once")
    return [str(name) for name in names]  # NumPy's strings would print as np.str_('cat').


def nearest_name(name: str, names: Iterable[str]) -> str:
    """The known name that is spelled most like this one."""
    by_lower_case = {known.lower(): known for known in names}
    return by_lower_case[get_close_matches(name.lower(), by_lower_case, n=1, cutoff=0)[0]]


def phrases_for(names: list[str], aliases: Mapping[str, str] | None) -> list[str]:
    """What to look up for each name: its alias or else itself, with single spaces."""
    if aliases is None:
        aliases = {}
    if not isinstance(aliases, Mapping):
        raise TypeError(f"expected aliases to map names to phrases, got {type(aliases).__name__}")
    for name, alias in aliases.items():
        if name not in names:
            raise ValueError(
                f"expected the keys of aliases to be among the names, got {name!r}; "
                f"the nearest is {nearest_name(str(name), names)!r}"
            )
        if not isinstance(alias, str) or not alias.strip():
            raise ValueError(f"expected one word or phrase as the alias of {name!r}, got {alias!r}")
    return [" ".join(normalize("NFC", aliases.get(name, name)).split()) for name in names]


def joined(phrase: str) -> str:
    """One spelling for 'hot dog', 'hot-dog' and 'hot_dog'."""
    return phrase.replace(" ", "_").replace("-", "_")


def term_of(phrase: str) -> str:
    """The key under which spellings of a phrase meet. It is how ConceptNet writes its terms."""
    return joined(normalize("NFC", phrase).lower())


def concept_prefix(language: str) -> str:
    """What ConceptNet and Numberbatch put before each term of a language."""
    if not isinstance(language, str) or not re.fullmatch(r"[a-z]{2,3}(-[a-z]+)*", language):
        raise ValueError(f"expected a lower-case language code such as 'en', got {language!r}")
    return f"/c/{language}/"
