"""Direct TCP connections between ranks, made through a port that is open only during the start."""

from __future__ import annotations

import os
import selectors
import socket
import time
import weakref
from contextlib import suppress
from typing import Collection, Tuple

Address = Tuple[str, int]

_CONNECTING = 5.0  # seconds; a firewall may drop the request without an answer
_BACKLOG = 128
_GREETING = 64  # bytes
_GOODBYE = b"."
_IDLE = 60  # seconds after which a probe keeps a firewall from forgetting the connection


class Listener:
    """Where other ranks ``dial`` this one. ``address`` is None if no port can be opened.

    Args:
        store_address: Ranks reach each other on the interface that leads there.
    """

    def __init__(self, store_address: Address) -> None:
        self.address: Address | None = None
        self._socket: socket.socket | None = None
        with suppress(OSError):
            family, *_, target = socket.getaddrinfo(*store_address, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)  # this sends nothing
                host = route.getsockname()[0]
            self._socket = _own(socket.socket(family))
            self._socket.bind((host, 0))
            self._socket.listen(_BACKLOG)
            self.address = self._socket.getsockname()[:2]

    def accept(self, names: Collection[str]) -> dict[str, socket.socket]:
        """Return the connections that were dialled under these names, and close all others."""
        wanted = {_greeting(name): name for name in names}
        found: dict[str, socket.socket] = {}
        if self._socket is None:
            return found
        heard: dict[socket.socket, bytes] = {}
        deadline = time.monotonic() + _CONNECTING
        with suppress(OSError), selectors.DefaultSelector() as selector:
            self._socket.setblocking(False)
            selector.register(self._socket, selectors.EVENT_READ, self._socket)
            while wanted and time.monotonic() < deadline:
                for end in [key.data for key, _ in selector.select(0.1)]:
                    if end is self._socket:
                        with suppress(ConnectionError, BlockingIOError):  # the caller has gone
                            caller = _own(end.accept()[0])
                            heard[caller] = b""
                            selector.register(caller, selectors.EVENT_READ, caller)
                        continue
                    part = _receive(end, _GREETING - len(heard[end]))
                    heard[end] += part
                    if not part or len(heard[end]) == _GREETING:
                        selector.unregister(end)
                    if heard[end] in wanted:
                        found[wanted.pop(heard.pop(end))] = _tune(end)
        for stray in heard:
            stray.close()
        return found

    def close(self) -> None:
        if self._socket:
            self._socket.close()


class Lifeline:
    """A connection to the next rank, which the operating system closes when that process dies.

    A silent heartbeat may be a busy rank's, so it counts only after minutes. A closed connection is
    proof at once. Behind a firewall either end may be missing. The heartbeat alone then remains.
    """

    def __init__(self, to_next: socket.socket | None, to_previous: socket.socket | None) -> None:
        self._next, self._previous = to_next, to_previous
        if to_next:
            to_next.setblocking(False)

    def is_cut(self) -> bool:
        """Return whether the next rank has gone without a goodbye.

        A reset is no proof, as a firewall may send one for an idle connection.
        """
        if self._next is None:
            return False
        with suppress(OSError):
            return self._next.recv(1, socket.MSG_PEEK) == b""
        return False

    def say_goodbye(self) -> None:
        with suppress(OSError):
            if self._previous:
                self._previous.sendall(_GOODBYE)
        for end in filter(None, (self._next, self._previous)):
            end.close()


def dial(address: Address | None, name: str) -> socket.socket | None:
    """Connect to a listener, which need not accept yet. Only the job's ranks may know ``name``."""
    if address is None:
        return None
    try:
        end = _tune(_own(socket.create_connection(address, _CONNECTING)))
        end.sendall(_greeting(name))
    except OSError:
        return None
    return end


def _greeting(name: str) -> bytes:
    return name.encode().ljust(_GREETING)


def _receive(end: socket.socket, most: int) -> bytes:
    try:
        return end.recv(most)
    except OSError:
        return b""


def _tune(end: socket.socket) -> socket.socket:
    with suppress(OSError):
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        if hasattr(socket, "TCP_KEEPIDLE"):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _IDLE)
    return end


def _own(end: socket.socket) -> socket.socket:
    _OPEN.add(end)
    return end


def _close_in_child() -> None:
    """A dataloader's worker outlives its rank by seconds, and would keep the connections open."""
    for end in _OPEN:
        end.close()


_OPEN: weakref.WeakSet[socket.socket] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # not on Windows, which does not fork
    os.register_at_fork(after_in_child=_close_in_child)
