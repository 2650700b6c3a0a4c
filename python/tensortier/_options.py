"""Checks the options in a framework's configuration, and makes clients from them."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

from tensortier import _native
from tensortier._client import Client
from tensortier._errors import ArgumentError
from tensortier._option_names import check_names

# The arguments of `Client` that every adapter takes as options. Each adapter fixes the kind.
OPTIONS = frozenset(inspect.signature(Client).parameters) - {"kind"}


def check_options(options: Mapping[str, Any], *adapter_options: str) -> None:
    """Raise `ArgumentError` for an unknown option, or for a client option with an invalid value.

    `adapter_options` are further names to accept. The adapter checks their values itself.
    """
    check_names(options, OPTIONS.union(adapter_options))
    for name in OPTIONS.intersection(options):
        if options[name] is not None:
            _native.check_option(name, options[name])


def connect(options: Mapping[str, Any], kind: Literal["cache", "retained"]) -> Client:
    """Return a new client. An option whose value is `None` takes its default."""
    check_names(options, OPTIONS)
    given = {name: value for name, value in options.items() if value is not None}
    return Client(kind=kind, **given)


def read_seconds(name: str, value: object, minimum: float, maximum: float) -> float:
    """Parse the option `name`, a number of seconds or a time such as "30s", and check its range."""
    seconds = _native.read_seconds(name, value)
    if not minimum <= seconds <= maximum:
        raise ArgumentError(f"{name} must be from {minimum} to {maximum} s, not {value!r}")
    return seconds


def default_address() -> str | None:
    """Return TENSORTIER_ADDRESS, or `None` if it is not set."""
    return _native.read_variable("TENSORTIER_ADDRESS")


def default_namespace(adapter: str) -> str:
    """Return the namespace for an adapter whose options name none.

    TENSORTIER_NAMESPACE goes in front of the adapter's own name, and does not replace it. The
    clients and adapters of one process would otherwise share a namespace, whatever their kinds.
    """
    prefix = _native.read_variable("TENSORTIER_NAMESPACE")
    return adapter if prefix is None else f"{prefix}-{adapter}"
