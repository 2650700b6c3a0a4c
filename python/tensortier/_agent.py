"""Direct transfers between two processes, with no store between them."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, Self, TypeAlias

from tensortier import _native
from tensortier._native import Handle
from tensortier._types import Value

# A loaded agent's name, or a file. A `str` is always a name.
Peer: TypeAlias = str | os.PathLike[str]
Ranges: TypeAlias = Iterable[tuple[int, int]]


class Range(NamedTuple):
    """Bytes of an agent's memory. Any tuple of two numbers serves as one."""

    address: int
    size: int

    def part(self, offset: int, size: int) -> "Range":
        return Range(self.address + offset, size)


def log_fallback(reason: str | None) -> str | None:
    if reason is not None:
        logging.getLogger("tensortier").info("using TCP, not RDMA: %r", reason)
    return reason


class Agent:
    """Reads and writes the registered memory of other agents. It is thread-safe."""

    def __init__(
        self,
        name: str,
        listen: str = "127.0.0.1:0",
        transport: Literal["auto", "rdma", "tcp", "quic"] | None = None,
        timeout: float | str | None = None,
        *,
        advertise: str | None = None,
        rdma_devices: str | Sequence[str] | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Other hosts reach it only if `listen`, or with a wildcard `advertise`, is one of this
        host's addresses. `timeout` bounds a peer's silence, and is 10 seconds by default. With a
        token, only agents that have the same one get in.

        The arguments that `Client` has too are written in the same way, and have its variables.
        """
        shared = {
            "transport": transport,
            "timeout": timeout,
            "rdma_devices": rdma_devices,
            "token": token,
            "token_file": token_file,
        }
        self._agent = _native.Agent(name, listen, advertise, shared)
        self._name = name
        self._fallback = log_fallback(self._agent.rdma_fallback)

    @property
    def name(self) -> str:
        return self._name

    def connection_info(self) -> bytes:
        """For another agent's `load`. Whoever has it can read and write all registered memory."""
        return self._agent.connection_info()

    def register(self, buffer: Value) -> Range:
        """Open contiguous memory to transfers, and keep it alive until `deregister`."""
        return Range(*self._agent.register(buffer))

    def deregister(self, buffer: Value | Range) -> None:
        """Undo one `register`. The last waits for the transfers that have begun on the memory."""
        self._agent.deregister(buffer)

    def load(self, connection_info: bytes) -> str:
        """Connect to another agent, and return its name."""
        name = self._agent.load(connection_info)
        self._fallback = self._fallback or log_fallback(self._agent.rdma_fallback)
        return name

    def invalidate(self, name: str) -> None:
        """Forget a loaded agent. Transfers with it that are in progress fail."""
        self._agent.invalidate(name)

    def transport_to(self, name: str) -> str:
        return self._agent.transport_to(name)

    def is_registered(self, name: str, ranges: Ranges) -> bool:
        """Whether each range lies in memory that the loaded agent has registered now."""
        return self._agent.is_registered(name, ranges)

    def read(
        self,
        peer: Peer,
        local: Iterable[Value | Range],
        remote: Ranges,
        notification: bytes | None = None,
    ) -> Handle[None]:
        """Start to copy each remote range into the local one at its index.

        A local one is a range, or a buffer or tensor inside registered memory. In a file, a range
        is an offset and a size. `notification` reaches the peer after the bytes have moved.
        """
        return self._agent.transfer(False, peer, local, remote, notification)

    def write(
        self,
        peer: Peer,
        local: Iterable[Value | Range],
        remote: Ranges,
        notification: bytes | None = None,
    ) -> Handle[None]:
        """`read`, the other way. A file is created and extended, and is not synced."""
        return self._agent.transfer(True, peer, local, remote, notification)

    def notify(self, name: str, message: bytes) -> Handle[None]:
        """Send a message behind this agent's earlier ones to `name`. It cannot be cancelled."""
        return self._agent.notify(name, message)

    def notifications(self, timeout: float = 0.0) -> dict[str, list[bytes]]:
        """Take what has arrived, by sender and in order. If nothing has, wait up to `timeout`."""
        return self._agent.notifications(timeout)

    def close(self) -> None:
        """End every transfer and registration. Afterwards nothing touches the memory."""
        self._agent.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
