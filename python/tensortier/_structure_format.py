"""The stored form of a structure, which is a dict, a tuple or a TensorDict as one value.

The value starts with the length of a JSON text as 4 little-endian bytes, and then that text. These
two are its header. The bytes of the leaves follow in the text's order, each at the next multiple of
`ALIGNMENT`. In the text, a constant (`None`, a bool, a number or a string) stands for itself, and
everything else is an array that starts with its type:

    ["bytes", size]
    ["numpy" or "torch", size, dtype, shape]
    ["tuple" or "list", [item, ...]]
    ["dict" or "ordered_dict", [[key, item], ...]]
    ["tensordict", [[key, item], ...], batch_size, names, has_device]
    ["non_tensor", item, batch_size]

The value's dtype is `DTYPE_PREFIX` and a digest of the header. A node compares dtypes before it
fills a buffer, so buffers of another structure are refused with no byte written.
"""

import hashlib
from collections import OrderedDict

DTYPE_PREFIX = "structure:"
LENGTH_BYTES = 4
ALIGNMENT = 64

MAX_DEPTH = 32
MAX_ITEMS = 1 << 18
MAX_HEADER_BYTES = 16 << 20

CONSTANTS = (type(None), bool, int, float, str)
SEQUENCES: dict[str, type] = {"tuple": tuple, "list": list}
MAPPINGS: dict[str, type] = {"dict": dict, "ordered_dict": OrderedDict}


def dtype_for(header: bytes) -> str:
    return DTYPE_PREFIX + hashlib.blake2b(header, digest_size=16).hexdigest()


def is_key(key: object) -> bool:
    # Longer integers can be chosen to share one hash, and a dict of those takes quadratic time.
    return key.bit_length() <= 64 if type(key) is int else type(key) in CONSTANTS


def check_limits(depth: int, items: int) -> None:
    """Raise `ValueError` if an item lies in too many containers, or comes after too many others."""
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    if items > MAX_ITEMS:
        raise ValueError(f"it has more than {MAX_ITEMS} items")
