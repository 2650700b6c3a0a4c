"""Key prefixes, which keep apart writers that compute different bytes for the same key.

Writers that are known to agree use a digest of their settings, and share values. A writer that
cannot tell uses a random prefix, and shares nothing.
"""

import hashlib
import logging
import uuid

from tensortier._errors import ArgumentError

MAX_LABEL_CHARACTERS = 256

logger = logging.getLogger("tensortier")


def digest_of(*settings: object) -> str:
    """Return a digest that is the same in every process whose `settings` have the same `repr`."""
    return hashlib.sha256(repr(settings).encode()).hexdigest()[:32]


def random_prefix() -> str:
    """Return a prefix that no other writer has."""
    return uuid.uuid4().hex


def warn_not_shared(cause: str, remedy: str) -> None:
    """Tell the user why this process uses a random prefix, and how to change that."""
    logger.warning("tensortier shares nothing from this process, since %s. %s.", cause, remedy)


def read_label(option: str, value: object) -> str | None:
    """Parse an option whose value is a free-form name. YAML and JSON may give it as a number."""
    if value is None:
        return None
    # An empty label usually comes from an unset variable, and would be the same in every process.
    label = str(value).strip() if type(value) in (str, int) else ""
    if not 0 < len(label) <= MAX_LABEL_CHARACTERS:
        raise ArgumentError(
            f"{option} must be a whole number or a text of 1 to {MAX_LABEL_CHARACTERS} characters, "
            f"not {value!r:.60}"
        )
    return label
