"""A connection to the next rank, which the operating system closes when that process ends.

A silent heartbeat may be a busy rank's, so it counts only after minutes. With a closed connection,
it counts at once. The connection is a gloo group of two ranks. It is not made by ``new_group``,
which would change the numbers of the user's later groups. Nothing ever waits on it.
"""

from __future__ import annotations

import ipaddress
import os
import socket
import stat
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any, Sequence

import torch
import torch.distributed as dist

_CONNECTING = timedelta(seconds=10)


class Lifeline:
    """``error`` says why the connection is closed, as of the last ``probe``."""

    def __init__(self) -> None:
        self.error = ""
        self._to_next: Any = None
        self._to_previous: Any = None

    def connect(self, store: dist.Store, rank: int, size: int, address: str) -> None:
        """Link n joins rank n to the next. Even links come first, so no long queue forms."""
        groups, before = {}, _open_sockets()
        for link in sorted({rank, (rank - 1) % size}, key=lambda link: (link % 2, link)):
            groups[link] = _pair(dist.PrefixStore(str(link), store), int(link != rank), address)
        self._to_next, self._to_previous = groups[rank], groups[(rank - 1) % size]
        if hasattr(os, "register_at_fork"):  # Windows does not fork
            os.register_at_fork(after_in_child=partial(_release, _open_sockets() - before))

    def probe(self) -> None:
        """Gloo refuses a receive on a closed connection. It keeps 70 bytes for any other."""
        group = self._to_next  # another thread may close it
        if group is not None:
            try:
                group.recv([torch.empty(1, device="cpu")], 1, 0)
            except RuntimeError as error:
                self.error = str(error)

    def close(self) -> None:
        self.error, self._to_next, self._to_previous = "", None, None


def address_towards(host: str) -> str:
    """Return the address of this machine's interface that leads to a host."""
    family, *_, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as route:
        route.connect(target)  # this sends nothing
        return route.getsockname()[0]


def reachable_address(rank: int, towards_store: Sequence[str]) -> str:
    """Return where the others can reach a rank, given each rank's address towards the store.

    Debian and Ubuntu resolve their own name to 127.0.1.1. So on the store's machine, that address
    may be a loopback address, and so is the one that gloo would choose on any machine.
    """
    remote = [address for address in towards_store if not ipaddress.ip_address(address).is_loopback]
    own = towards_store[rank]
    return address_towards(remote[0]) if remote and own not in remote else own


def _open_sockets() -> set[tuple[int, int]]:
    """Return the descriptor and inode of each open socket. Gloo does not say which are its own."""
    found = set()
    for descriptor in map(int, os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else []):
        with suppress(OSError):  # it has been closed since
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found.add((descriptor, status.st_ino))
    return found


def _release(sockets: set[tuple[int, int]]) -> None:
    """A dataloader's worker can outlive its rank, so it must not hold the connection open.

    The descriptors stay taken, as the child's copy of gloo may still close them.
    """
    with open(os.devnull) as nothing:
        for descriptor, _ in sockets & _open_sockets():
            os.dup2(nothing.fileno(), descriptor)


def _pair(store: dist.Store, rank: int, address: str) -> object:
    gloo: Any = dist.ProcessGroupGloo
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    device = gloo.create_device(interface=interface) if interface else gloo.create_device(address)
    options = gloo._Options()
    options._devices, options._threads, options._timeout = [device], 1, _CONNECTING
    return gloo(store, rank, 2, options)
