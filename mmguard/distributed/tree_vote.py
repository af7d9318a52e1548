"""A vote over a tree of direct connections: ballots go up to rank 0, and all of them come down.

Each subtree is a range of ranks, so a message can list its ballots in order, with equal neighbours
merged into one run. A healthy vote is thus two short messages for each rank.
"""

from __future__ import annotations

import socket
from typing import Any, Callable, Mapping, Sequence

from mmguard.boundary import is_from_signal

FAN_OUT = 16

_LOOK = 0.2  # seconds between a waiting rank's looks at whether it waits in vain
_HEADER = 8  # bytes, for a message's length
_BUFFER = 1 << 16


class LinkBroken(Exception):
    """``was_closed`` tells a close by the other end from a reset, which may be a firewall's."""

    def __init__(self, peer: int, error: OSError | None) -> None:
        super().__init__(str(error or "closed by the other end"))
        self.peer = peer
        self.was_closed = error is None


def relatives(rank: int, size: int, fan_out: int = FAN_OUT) -> tuple[int | None, Sequence[int]]:
    """Return a rank's parent and its children."""
    parent, node, end = None, 0, size
    while True:
        children = range(node + 1, end, max(1, -((node + 1 - end) // fan_out)))
        if node == rank:
            return parent, children
        parent, node = node, children[(rank - node - 1) // children.step]
        end = min(end, node + children.step)


class TreeVote:
    """One rank's place in the tree. ``links`` has its connection to each of its relatives."""

    def __init__(self, rank: int, links: Mapping[int, socket.socket]) -> None:
        self._links = links
        self._parent = min(links) if rank else None
        self._children = sorted(peer for peer in links if peer > rank)
        for end in links.values():
            end.settimeout(_LOOK)

    def exchange(self, ballot: str, check: Callable[[], None]) -> list[tuple[int, str]]:
        """Return all ballots in the order of the ranks, as runs of a count and a ballot.

        Args:
            ballot: A line of text.
            check: Called during a wait, to end it by raising.
        """
        runs = [(1, ballot)]
        for child in self._children:
            below = _decode(self._receive(child, check))
            if below[0][1] == runs[-1][1]:
                below[0] = runs.pop()[0] + below[0][0], below[0][1]
            runs += below
        message = "\n".join(f"{count} {text}" for count, text in runs).encode()
        if self._parent is not None:
            self._send(self._parent, message, check)
            message = self._receive(self._parent, check)
        for child in self._children:
            self._send(child, message, check)
        return _decode(message)

    def close(self) -> None:
        for end in self._links.values():
            end.close()

    def _send(self, peer: int, message: bytes, check: Callable[[], None]) -> None:
        rest = memoryview(len(message).to_bytes(_HEADER, "big") + message)
        while rest:
            rest = rest[_patiently(self._links[peer].send, rest, peer, check) :]

    def _receive(self, peer: int, check: Callable[[], None]) -> bytes:
        """The two ends take turns, so nothing follows a message."""
        data = bytearray()
        while len(data) < _HEADER + int.from_bytes(data[:_HEADER], "big"):
            part = _patiently(self._links[peer].recv, _BUFFER, peer, check)
            if not part:
                raise LinkBroken(peer, None)
            data += part
        return bytes(data[_HEADER:])


def _patiently(call: Callable[[Any], Any], what: Any, peer: int, check: Callable[[], None]) -> Any:
    while True:
        try:
            return call(what)
        except OSError as error:
            if is_from_signal(error):
                raise
            # From Python 3.10, the kernel's giving up on a connection has the same type.
            if not isinstance(error, socket.timeout) or error.errno is not None:
                raise LinkBroken(peer, error) from error
        check()


def _decode(message: bytes) -> list[tuple[int, str]]:
    lines = (line.partition(" ") for line in message.decode().split("\n"))
    return [(int(count), text) for count, _, text in lines]
