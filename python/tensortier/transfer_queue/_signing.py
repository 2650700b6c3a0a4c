"""Signatures on a job's pickles, since whoever can write to the store could otherwise run code."""

import hashlib
import hmac
from typing import TypeAlias

from tensortier._errors import Error

SECRET_BYTES = 32
SIGNATURE_BYTES = hashlib.sha256().digest_size

Bytes: TypeAlias = bytes | bytearray | memoryview


def foreign_value_error(key: str) -> Error:
    """Return the error for a stored value that lacks this job's signature."""
    return Error(f"the value of {key!r} in the store was not written there by this job")


class Signer:
    """Signs with HMAC-SHA256. A signature covers the value's key, so it is valid under no other."""

    def __init__(self, secret: bytes) -> None:
        self._keyed = hmac.new(secret, digestmod=hashlib.sha256)

    def signature(self, key: str, *content: Bytes) -> bytes:
        """Return the signature of the concatenated `content` under `key`."""
        name = key.encode()
        code = self._keyed.copy()
        for piece in (len(name).to_bytes(8), name, *content):
            code.update(piece)
        return code.digest()

    def is_valid(self, signature: Bytes, key: str, *content: Bytes) -> bool:
        """Check a signature, in constant time."""
        return hmac.compare_digest(signature, self.signature(key, *content))

    def sign(self, key: str, content: Bytes) -> bytes:
        """Return `content` with its signature in front."""
        return self.signature(key, content) + content

    def verified(self, key: str, signed: bytes) -> memoryview:
        """Undo `sign`. Raises `Error` if the signature is invalid."""
        content = memoryview(signed)[SIGNATURE_BYTES:]
        if not self.is_valid(signed[:SIGNATURE_BYTES], key, content):
            raise foreign_value_error(key)
        return content
