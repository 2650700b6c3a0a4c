"""Signatures on a job's pickles, since whoever can write to the store could otherwise run code."""

import hashlib
import hmac
from typing import Any, TypeAlias

from tensortier._errors import Error

SECRET_BYTES = 32
SIGNATURE_BYTES = hashlib.sha256().digest_size

Bytes: TypeAlias = bytes | bytearray | memoryview


class ForeignValueError(Error):
    """A stored value lacks this job's signature."""


def _foreign_value_error(key: str) -> ForeignValueError:
    return ForeignValueError(f"the value of {key!r} in the store was not written there by this job")


class Signer:
    """Signs with HMAC-SHA256. A signature covers the value's key, so it is valid under no other."""

    def __init__(self, secret: bytes) -> None:
        self._keyed = hmac.new(secret, digestmod=hashlib.sha256)

    def _signature(self, key: str, content: Bytes) -> bytes:
        name = key.encode()
        code = self._keyed.copy()
        for piece in (len(name).to_bytes(8), name, content):
            code.update(piece)
        return code.digest()

    def sign(self, key: str, content: Bytes) -> bytes:
        """Return `content` with its signature in front."""
        return self._signature(key, content) + content

    def sign_if_pickle(self, key: str, value: Any) -> Any:
        """Sign an encoded value, unless it is a tensor, which is never unpickled."""
        return self.sign(key, value) if isinstance(value, bytes) else value

    def verified(self, key: str, signed: object) -> memoryview:
        """Undo `sign`. Raises `Error` if the signature is invalid."""
        if not isinstance(signed, bytes):
            raise _foreign_value_error(key)
        content = memoryview(signed)[SIGNATURE_BYTES:]
        if not hmac.compare_digest(signed[:SIGNATURE_BYTES], self._signature(key, content)):
            raise _foreign_value_error(key)
        return content
