"""Clients made from the settings in a framework's configuration."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from tensortier import _native
from tensortier._client import Client
from tensortier._errors import ArgumentError
from tensortier._spelling import check_names

OPTIONS = frozenset(inspect.signature(Client).parameters) - {"kind"}


def check_options(options: Mapping[str, Any], *others: str) -> None:
    check_names(options, OPTIONS.union(others))
    for name in OPTIONS.intersection(options):
        if options[name] is not None:
            _native.check_option(name, options[name])


def connect(options: Mapping[str, Any], kind: Literal["cache", "retained"]) -> Client:
    check_names(options, OPTIONS)
    return Client(kind=kind, **{name: it for name, it in options.items() if it is not None})


def read_seconds(name: str, value: object, least: float, most: float) -> float:
    """A number of seconds, or a time with units such as "30s"."""
    seconds = _native.read_seconds(name, value)
    if not least <= seconds <= most:
        raise ArgumentError(f"{name} must be from {least} to {most} s, not {value!r}")
    return seconds


def default_address() -> str | None:
    return _native.read_variable("TENSORTIER_ADDRESS")


def default_namespace(adapter: str) -> str:
    """The namespace of an adapter that was given none.

    TENSORTIER_NAMESPACE goes in front of the adapter's own name, and does not replace it. The
    clients and adapters of one process would otherwise share a namespace, whatever their kinds.
    """
    prefix = _native.read_variable("TENSORTIER_NAMESPACE")
    return adapter if prefix is None else f"{prefix}-{adapter}"
