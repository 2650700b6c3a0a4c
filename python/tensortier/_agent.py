"""Direct transfers between two processes, with no store between them."""

import logging
import os
from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Literal, NamedTuple, Self, TypeAlias

from tensortier import _native
from tensortier._errors import ArgumentError
from tensortier._native import Handle
from tensortier._types import Value

# A loaded agent's name, or a file. A `str` is always a name.
Peer: TypeAlias = str | os.PathLike[str]
Ranges: TypeAlias = Iterable[tuple[int, int]]


class Range(NamedTuple):
    """A span of an agent's memory. Every call that takes one also takes `(address, size)`."""

    address: int
    size: int

    def part(self, offset: int, size: int) -> "Range":
        """Return the `size` bytes that start `offset` bytes into this range, unchecked."""
        return Range(self.address + offset, size)


def _log_rdma_fallback(reason: str | None) -> str | None:
    """Log why RDMA is not in use, if there is a reason, and return the reason."""
    if reason is not None:
        logging.getLogger("tensortier").info("using TCP, not RDMA: %r", reason)
    return reason


class Prepared:
    """Two lists of ranges, between which any number of transfers can be started.

    It comes from `Agent.prepare`, holds no memory or registration, and needs no closing.
    """

    def __init__(self, agent: _native.Agent, peer: Peer, lists: _native.RangeLists) -> None:
        self._start = agent.transfer_prepared
        self._peer = peer
        self._lists = lists

    def read(
        self,
        local: Iterable[int] | None = None,
        remote: Iterable[int] | None = None,
        notification: bytes | None = None,
    ) -> Handle[None]:
        """Like `Agent.read`, for the ranges at these indices of the lists, by default all."""
        return self._start(False, self._peer, self._lists, local, remote, notification)

    def write(
        self,
        local: Iterable[int] | None = None,
        remote: Iterable[int] | None = None,
        notification: bytes | None = None,
    ) -> Handle[None]:
        """Like `Agent.write`, for the ranges at these indices of the lists, by default all."""
        return self._start(True, self._peer, self._lists, local, remote, notification)


class Agent:
    """Reads and writes the registered memory of other agents, over shared memory or a network.

    Both sides `register` their memory. One sends its `connection_info()` and its ranges to the
    other by any means. The other calls `load`, and can then `read`, `write` and `notify`.

    Threads: any number of threads may share an agent.

    Fork: an agent and its handles raise `Error` in a forked child, which must create its own.

    Cancellation: once a transfer's handle is done or `cancel()` has returned, nothing touches its
    local ranges. Bytes that a failed or cancelled write had sent may still reach the peer. Dropping
    a handle leaves its transfer running.

    Closing: `close()`, or the end of a `with` block, ends every transfer and registration.
    """

    def __init__(
        self,
        name: str,
        listen: str = "127.0.0.1:0",
        transport: Literal["auto", "shm", "rdma", "tcp", "tls", "quic"] | None = None,
        timeout: float | str | None = None,
        *,
        advertise: str | None = None,
        rdma_devices: str | Sequence[str] | None = None,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Start to listen for other agents.

        The arguments that `Client` also has take the same forms, and default to the same
        environment variables.

        Args:
            name: The name by which other agents address this one.
            listen: The address to listen on. For other hosts to connect, it must be one of this
                host's addresses, or a wildcard together with `advertise`.
            transport: "auto" uses shared memory within a host, RDMA where both agents have it, and
                otherwise TCP.
            timeout: How long a peer may stay silent, in seconds. The default is 10.
            advertise: The address that peers connect to. The default is `listen`.
            rdma_devices: The RDMA devices that may be used.
            token: A shared secret. Two agents connect only if they have the same one, or none.
            token_file: A file that holds the token.

        Raises:
            ArgumentError: An argument is invalid.
        """
        client_options = {
            "transport": transport,
            "timeout": timeout,
            "rdma_devices": rdma_devices,
            "token": token,
            "token_file": token_file,
        }
        self._agent = _native.Agent(name, listen, advertise, client_options)
        self._name = name
        self._rdma_fallback = _log_rdma_fallback(self._agent.rdma_fallback)

    @property
    def name(self) -> str:
        """The name by which other agents address this one."""
        return self._name

    def connection_info(self) -> bytes:
        """Return the bytes that another agent passes to `load`.

        They contain a secret: whoever has them can read and write all registered memory.
        """
        return self._agent.connection_info()

    def register(
        self, buffer: Value | Range, *, device: Literal["cpu", "cuda"] | None = None
    ) -> Range:
        """Make a contiguous buffer or tensor available for transfers, and return its range.

        The agent keeps the buffer alive until `deregister`. Registrations are counted. Raises
        `ArgumentError` if the memory is not contiguous.

        Memory that no Python object stands for is given as `(address, size)`, and with
        `device="cuda"` if it is a GPU's. It is then the caller who must keep it allocated until
        `deregister` or `close` has returned.
        """
        if device not in (None, "cpu", "cuda"):
            raise ArgumentError(f'device must be "cpu" or "cuda", not {device!r}')
        if isinstance(buffer, tuple) and any(isinstance(it, Integral) for it in buffer):
            return Range(*self._agent.register_address(buffer, device == "cuda"))
        if device is not None:
            raise ArgumentError("device is only for an address, since a buffer knows its own")
        return Range(*self._agent.register(buffer))

    def deregister(self, buffer: Value | Range) -> None:
        """Undo one `register` of a buffer, which may also be given by its range.

        Undoing the last registration waits for the transfers that have begun on the memory. Raises
        `ArgumentError` if the buffer is not registered.
        """
        self._agent.deregister(buffer)

    def load(self, connection_info: bytes) -> str:
        """Connect to the agent that `connection_info` came from, and return its name.

        Raises:
            ArgumentError: The bytes did not come from `connection_info()`.
            UnreachableError: The other agent does not answer.
            RefusedError: The other agent rejects this one, as for a different token.
        """
        name = self._agent.load(connection_info)
        self._rdma_fallback = self._rdma_fallback or _log_rdma_fallback(self._agent.rdma_fallback)
        return name

    def invalidate(self, name: str) -> None:
        """Forget the loaded agent `name`. Transfers with it that are in progress fail."""
        self._agent.invalidate(name)

    def transport_to(self, name: str) -> str:
        """Return the transport that reaches the loaded agent `name`, which is never "auto"."""
        return self._agent.transport_to(name)

    def is_registered(self, name: str, ranges: Ranges) -> bool:
        """Ask the loaded agent `name` whether all of `ranges` lie in its registered memory."""
        return self._agent.is_registered(name, ranges)

    def read(
        self,
        peer: Peer,
        local: Iterable[Value | Range],
        remote: Ranges,
        notification: bytes | None = None,
    ) -> Handle[None]:
        """Start to copy each remote range into the local range at the same index.

        Transfers are not ordered with respect to each other.

        Args:
            peer: The name of a loaded agent, or a `Path` to read from a file.
            local: Ranges, buffers or tensors, all inside this agent's registered memory.
            remote: `(address, size)` in the peer's registered memory, or `(offset, size)` in the
                file. Each must have the size of its local range.
            notification: A message that the peer receives after the bytes have moved. It is not
                delivered if the transfer fails.

        Returns:
            A handle, whose `wait()` returns `None` once the bytes have moved.

        Raises:
            ArgumentError: A range is invalid or the peer is not loaded. No byte has moved. This
                call raises it, or `wait()` does.
            UnreachableError: From `wait()`, if the peer is dead or silent. Some bytes may have
                moved.
        """
        return self._agent.transfer(False, peer, local, remote, notification)

    def write(
        self,
        peer: Peer,
        local: Iterable[Value | Range],
        remote: Ranges,
        notification: bytes | None = None,
    ) -> Handle[None]:
        """Start to copy each local range into the remote range at the same index.

        The arguments, the handle and the errors are those of `read`. A file is created or extended
        as needed, and is not synced.
        """
        return self._agent.transfer(True, peer, local, remote, notification)

    def prepare(self, peer: Peer, local: Ranges, remote: Ranges) -> Prepared:
        """Read two lists of ranges once, so that each transfer only has to give indices into them.

        The lists may differ in length. The peer and the ranges are checked at each transfer.
        """
        return Prepared(self._agent, peer, _native.RangeLists(local, remote))

    def notify(self, name: str, message: bytes) -> Handle[None]:
        """Start to send `message` to the loaded agent `name`, and return a handle.

        The message arrives after this agent's earlier ones to that peer, and cannot be cancelled.
        If the handle's `wait()` raises, the message may or may not have arrived.
        """
        return self._agent.notify(name, message)

    def notifications(self, timeout: float = 0.0) -> dict[str, list[bytes]]:
        """Remove and return the messages that have arrived, in order, by the sender's name.

        If there are none, wait up to `timeout` seconds for one, and then return an empty dict.
        """
        return self._agent.notifications(timeout)

    def close(self) -> None:
        """End every transfer and registration. Afterwards nothing touches the memory."""
        self._agent.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
