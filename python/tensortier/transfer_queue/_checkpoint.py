"""A namespace in a ZIP file, whose checksums find damage before anything is replaced.

The file is the user's own, and another job may load it, so its values have no signatures.
"""

import os
import pickle
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from tensortier._client import Client
from tensortier._errors import Error
from tensortier._memory import bytes_of, tensor_of
from tensortier.transfer_queue._samples import with_signature, without_signature
from tensortier.transfer_queue._signing import Signer

BATCH_BYTES = 64 << 20
BATCH_KEYS = 16_384


def _batches(client: Client) -> Iterator[list[bytes]]:
    keys = client.list_keys()
    for first in range(0, len(keys), BATCH_KEYS):
        some, batch, size = keys[first : first + BATCH_KEYS], list[bytes](), 0
        for key, stat in zip(some, client.batch_stat(some), strict=True):
            batch.append(key)
            size += stat.size if stat else 0
            if size >= BATCH_BYTES or key is some[-1]:
                yield batch
                batch, size = [], 0


def _name(key: bytes) -> str:
    return key.decode(errors="replace")


def _flatten(value: Any) -> Any:
    """Pickling a tensor as it is takes twenty times as long."""
    if isinstance(value, bytes):
        return value
    return bytes_of(value).numpy(), value.dtype, tuple(value.shape)


def _restore(value: Any) -> Any:
    return value if isinstance(value, bytes) else tensor_of(torch.from_numpy(value[0]), *value[1:])


def save(client: Client, signer: Signer, path: Path) -> None:
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for number, keys in enumerate(_batches(client)):
                found = zip(keys, client.batch_get(keys), strict=True)
                batch = {
                    key: _flatten(without_signature(signer, _name(key), value))
                    for key, value in found
                    if value is not None
                }
                archive.writestr(f"{number}.pickle", pickle.dumps(batch, protocol=5))
        file.flush()
        os.fsync(file.fileno())


def load(client: Client, signer: Signer, path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            client.clear()
            for name in archive.namelist():
                batch = pickle.loads(archive.read(name))
                values = [with_signature(signer, _name(k), _restore(v)) for k, v in batch.items()]
                client.batch_put(list(batch), values)
    except zipfile.BadZipFile as error:
        raise Error(f"the checkpoint {str(path)!r} is damaged: {error}") from error
