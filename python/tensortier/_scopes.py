"""Key prefixes, which keep apart the values of writers that would compute other bytes."""

import hashlib
import logging
import uuid

from tensortier._errors import ArgumentError

MAX_LABEL_CHARACTERS = 256

logger = logging.getLogger("tensortier")


def digest_of(*facts: object) -> str:
    """It is the same in every process whose facts have the same `repr`."""
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


def private_scope() -> str:
    return uuid.uuid4().hex


def log_unshared(cause: str, remedy: str) -> None:
    logger.warning("tensortier shares nothing from this process, since %s. %s.", cause, remedy)


def read_label(option: str, value: object) -> str | None:
    """An option that names something. YAML and JSON may give it as a number."""
    if value is None:
        return None
    # An empty one is most often a variable that was never set, and so equal everywhere.
    label = str(value).strip() if type(value) in (str, int) else ""
    if not 0 < len(label) <= MAX_LABEL_CHARACTERS:
        raise ArgumentError(
            f"{option} must be a whole number or a text of 1 to {MAX_LABEL_CHARACTERS} characters, "
            f"not {value!r:.60}"
        )
    return label
