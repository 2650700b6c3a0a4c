"""Clients made from the settings in a framework's configuration."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from tensortier._client import Client
from tensortier._errors import ArgumentError
from tensortier._spelling import check_names

# Frameworks log their configuration, so a token is better named by its file.
OPTIONS = frozenset(inspect.signature(Client).parameters) - {"kind"} | {"token_file"}


def check_options(options: Mapping[str, Any], *others: str) -> None:
    check_names(options, OPTIONS.union(others))


def connect(options: Mapping[str, Any], kind: Literal["cache", "retained"]) -> Client:
    check_options(options)
    given = {name: value for name, value in options.items() if value is not None}
    if "token_file" in given:
        try:
            given["token"] = Path(given.pop("token_file")).read_text().strip()
        except (OSError, TypeError, UnicodeError) as error:
            raise ArgumentError(f"token_file: {error}") from error
    return Client(kind=kind, **given)
