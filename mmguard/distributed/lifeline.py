"""A connection to the next rank, which the operating system closes when that process dies.

A silent heartbeat may be a busy rank's, so it counts only after minutes. A closed connection is
proof at once.
"""

from __future__ import annotations

import socket
from contextlib import suppress

_GOODBYE = b"."


class Lifeline:
    """Behind a firewall either end may be missing. The heartbeat alone then remains."""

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
