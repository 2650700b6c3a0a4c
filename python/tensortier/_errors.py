"""The package's exceptions. The native module looks them up by name."""

from typing import Any


class Error(Exception):
    """The base of every error that tensortier raises."""


class ArgumentError(Error, ValueError, TypeError):
    """An argument is of the wrong type or outside its limit. Nothing was sent."""


class UnreachableError(Error, ConnectionError):
    """No node answered a new client, or an agent's peer is dead or silent."""


class RefusedError(Error):
    """The node or agent rejected the user, the token, the transport or the namespace's kind."""


class TokenExpiredError(RefusedError):
    """The node rejected a limited token that has expired."""


class LeaseError(Error):
    """A put named a value lease that has ended or is another client's. Nothing was sent."""


class OutOfMemoryError(Error, MemoryError):
    """This process could not allocate memory for a value."""


class WaitTimeout(Error, TimeoutError):
    """A wait ran out of time. After `Handle.wait`, the call is still running."""


class VersionError(Error, LookupError):
    """A model has no such version of its weights, or none at all."""


class CancelledError(Error):
    """`Handle.wait` was called on a cancelled call. Not related to `asyncio.CancelledError`."""


class BatchError(Error):
    """Some keys failed. `results` has every key's result, with a `Status` for each failure."""

    def __init__(self, message: str, results: list[Any]) -> None:
        super().__init__(message)
        self.results = results

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.results)
