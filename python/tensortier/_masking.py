"""Masks a token for a pickle, so that a pickle that is printed or searched does not show it.

This is not encryption, since the mask travels with the token.
"""

import operator
import os


def mask(token: str) -> bytes:
    """Return a random mask, followed by the token XORed with it."""
    noise = os.urandom(len(token.encode()))
    return noise + bytes(map(operator.xor, noise, token.encode()))


def unmask(masked: bytes) -> str:
    half = len(masked) // 2
    return bytes(map(operator.xor, masked[:half], masked[half:])).decode()
