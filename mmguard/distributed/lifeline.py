"""A connection to the next rank, which the operating system closes when that process dies.

A silent heartbeat may be a busy rank's, so it counts only after minutes. A closed connection is
proof at once.
"""

from __future__ import annotations

import os
import socket
import weakref
from contextlib import suppress

_CONNECTING = 5.0  # seconds; behind a firewall, the heartbeat alone remains
_GOODBYE = b"."


class Lifeline:
    """Each rank builds one, hands its ``address`` to the rank before it, joins, and accepts.

    Args:
        store_address: Ranks reach each other on the interface that leads there.
    """

    def __init__(self, store_address: tuple[str, int]) -> None:
        self.address: tuple[str, int] | None = None
        self._sockets: list[socket.socket] = []
        self._listener: socket.socket | None = None
        self._next: socket.socket | None = None
        self._previous: socket.socket | None = None
        with suppress(OSError):
            family, *_, target = socket.getaddrinfo(*store_address, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, socket.SOCK_DGRAM) as route:
                route.connect(target)  # this sends nothing
                host = route.getsockname()[0]
            listener = self._listener = self._own(socket.socket(family))
            listener.bind((host, 0))
            listener.listen(1)
            self.address = listener.getsockname()[:2]

    def join(self, next_address: tuple[str, int] | None) -> None:
        with suppress(OSError):
            if next_address:
                self._next = self._own(socket.create_connection(next_address, _CONNECTING))
                self._next.setblocking(False)

    def accept(self) -> None:
        """Call this once all ranks have joined. No port stays open afterwards."""
        if self._listener:
            with self._listener, suppress(OSError):
                self._listener.settimeout(1)
                self._previous = self._own(self._listener.accept()[0])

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
        self.close()

    def close(self) -> None:
        for end in self._sockets:
            end.close()

    def _own(self, end: socket.socket) -> socket.socket:
        self._sockets.append(end)
        _OPEN.add(self)
        return end


def _close_in_child() -> None:
    """A dataloader's worker outlives its rank by seconds, and would keep the connection open."""
    for lifeline in _OPEN:
        lifeline.close()


_OPEN: weakref.WeakSet[Lifeline] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # not on Windows, which does not fork
    os.register_at_fork(after_in_child=_close_in_child)
