"""Reads the options that make a named job: its name and its secret."""

import hmac
import re
from dataclasses import dataclass, field
from pathlib import Path

from tensortier._errors import ArgumentError

NAME = re.compile(r"[A-Za-z0-9._-]{1,128}")
MIN_SECRET_BYTES = 32
MAX_SECRET_BYTES = 4096


@dataclass(frozen=True)
class Naming:
    name: str
    # The job's signing key.
    secret: bytes = field(repr=False)


def _read_secret(path: object) -> bytes:
    if not isinstance(path, str | Path):
        raise ArgumentError("secret_file must be the path of a file")
    try:
        with open(path, "rb") as file:
            content = file.read(MAX_SECRET_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ArgumentError(f"cannot read secret_file: {error}") from None
    secret = content.strip()
    if len(secret) < MIN_SECRET_BYTES or len(content) > MAX_SECRET_BYTES:
        raise ArgumentError(
            f"secret_file {str(path)!r} must hold {MIN_SECRET_BYTES} to {MAX_SECRET_BYTES} bytes, "
            "such as the output of `openssl rand -hex 32`"
        )
    return secret


def read_naming(job_name: object, secret_file: object) -> Naming | None:
    """Return `None` if neither option is given. Raises `ArgumentError` for an invalid one."""
    if job_name is None:
        if secret_file is not None:
            raise ArgumentError("secret_file is for a named job, so give job_name too")
        return None
    if not isinstance(job_name, str) or not NAME.fullmatch(job_name):
        raise ArgumentError(
            f"job_name must be a string of 1 to 128 letters, digits and ._-, not {job_name!r}"
        )
    if secret_file is None:
        raise ArgumentError("job_name needs secret_file, with which the job signs its pickles")
    # The key depends on the name, so that jobs that share a secret accept none of each other's
    # pickles.
    return Naming(job_name, hmac.digest(_read_secret(secret_file), job_name.encode(), "sha256"))
