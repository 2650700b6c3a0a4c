"""Saves a job's namespace to a ZIP file, and loads it again.

The file's checksums reveal damage before anything is replaced. Its values have no signatures, since
the file is trusted, and the job that loads it has a different secret.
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
from tensortier.transfer_queue._liveness import check_namespace, mark_namespace
from tensortier.transfer_queue._samples import with_signature, without_signature
from tensortier.transfer_queue._signing import Signer

BATCH_BYTES = 64 << 20
BATCH_KEYS = 16_384


def _batches(client: Client) -> Iterator[list[bytes]]:
    """Yield all keys, in batches of about `BATCH_BYTES` and at most `BATCH_KEYS`."""
    keys = client.list_keys()
    for first in range(0, len(keys), BATCH_KEYS):
        page = keys[first : first + BATCH_KEYS]
        batch: list[bytes] = []
        size = 0
        for key, stat in zip(page, client.batch_stat(page), strict=True):
            batch.append(key)
            size += stat.size if stat else 0
            if size >= BATCH_BYTES or key is page[-1]:
                yield batch
                batch = []
                size = 0


def _key_text(key: bytes) -> str:
    return key.decode(errors="replace")


def _flatten(value: Any) -> Any:
    """Turn a tensor into its bytes, dtype and shape, which pickle twenty times as fast."""
    if isinstance(value, bytes):
        return value
    return bytes_of(value).numpy(), value.dtype, tuple(value.shape)


def _restore(value: Any) -> Any:
    """Undo `_flatten`."""
    if isinstance(value, bytes):
        return value
    content, dtype, shape = value
    return tensor_of(torch.from_numpy(content), dtype, shape)


def save(client: Client, signer: Signer, path: Path) -> None:
    """Write every value to `path` and sync it.

    Raises `Error` if a signature is invalid or the job's namespace is gone.
    """
    check_namespace(client)
    with path.open("wb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for number, keys in enumerate(_batches(client)):
                found = zip(keys, client.batch_get(keys), strict=True)
                batch = {
                    key: _flatten(without_signature(signer, _key_text(key), value))
                    for key, value in found
                    if value is not None
                }
                archive.writestr(f"{number}.pickle", pickle.dumps(batch, protocol=5))
        # If the namespace has gone meanwhile, the file lacks values.
        check_namespace(client)
        file.flush()
        os.fsync(file.fileno())


def load(client: Client, signer: Signer, path: Path) -> None:
    """Replace the namespace's values, also if the namespace is gone.

    A damaged file raises `Error`, and changes nothing.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if (damaged := archive.testzip()) is not None:
                raise zipfile.BadZipFile(f"{damaged} does not match its checksum")
            client.clear()
            mark_namespace(client)
            for name in archive.namelist():
                batch = pickle.loads(archive.read(name))
                values = [
                    with_signature(signer, _key_text(k), _restore(v)) for k, v in batch.items()
                ]
                client.batch_put(list(batch), values)
    except zipfile.BadZipFile as error:
        raise Error(f"the checkpoint {str(path)!r} is damaged: {error}") from error
