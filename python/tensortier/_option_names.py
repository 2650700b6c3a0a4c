"""Rejects unknown option names, and suggests the name that was probably meant."""

import difflib
from collections.abc import Collection, Iterable

from tensortier._errors import ArgumentError

# Where a configuration also has other programs' entries, an unknown name counts as a typo only if
# it is at least this similar to a known one.
TYPO_SIMILARITY = 0.8


def closest_name(name: object, known: Iterable[str], similarity: float = 0.0) -> str | None:
    """Return the known name most like `name`, ignoring case, or `None` if none is close enough."""
    spellings = {each.lower(): each for each in known}
    matches = difflib.get_close_matches(str(name).lower(), spellings, 1, similarity)
    return spellings[matches[0]] if matches else None


def unknown_option(name: object, meant: str | None) -> ArgumentError:
    """Return the error for the unknown option `name`, which suggests `meant`."""
    return ArgumentError(f"tensortier has no option {name!r}; did you mean {meant!r}?")


def check_names(names: Iterable[object], known: Collection[str]) -> None:
    """Raise `ArgumentError` for the first of `names` that is not in `known`."""
    for name in names:
        if name not in known:
            raise unknown_option(name, closest_name(name, known))
