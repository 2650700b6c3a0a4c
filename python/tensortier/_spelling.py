"""Errors for misspelt options."""

import difflib
from collections.abc import Collection, Iterable

from tensortier._errors import ArgumentError

# Names this similar are taken for slips of one another, where other names are allowed too.
SLIP_SIMILARITY = 0.8


def nearest(name: object, known: Iterable[str], similarity: float = 0.0) -> str | None:
    """The known name that is most like `name`, whatever their case, if one is similar enough."""
    spellings = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(str(name).lower(), spellings, 1, similarity)
    return spellings[matches[0]] if matches else None


def misspelt(name: object, meant: str | None) -> ArgumentError:
    return ArgumentError(f"tensortier has no option {name!r}; did you mean {meant!r}?")


def check_names(names: Iterable[object], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise misspelt(name, nearest(name, known))
