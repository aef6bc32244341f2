"""The list of label names, whose order is the order of every row and column."""

from collections import Counter
from collections.abc import Iterable, Mapping, Set
from difflib import get_close_matches
from os import PathLike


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
