"""Values and numbers under keys of the guard's own, by those calls of torch's that are safe.

Torch's binding builds its result without the GIL in ``compare_set`` before 2.4, and in ``get``
before 1.12. Beside another thread, that corrupts the heap. So ``compare_set`` is never called, and
``get`` only where it is safe.
"""

from __future__ import annotations

import json
import re
import zlib
from datetime import timedelta
from typing import Any

import torch

_WAITING = timedelta(days=20)  # the heartbeat ends a wait, not the store
_CHUNK = 7  # bytes that fit in the store's signed 64-bit integer
_READS = 100  # attempts at a value that keeps changing


def is_get_safe(torch_version: str) -> bool:
    """A pre-release of 1.12, as in NVIDIA's containers, may be older than the fix."""
    major, minor = map(int, re.findall(r"\d+", torch_version)[:2])
    return (major, minor) >= (1, 12) and not re.match(r"1\.12\.0(a|\.dev)", torch_version)


class StoreClient:
    """One connection. It serves one thread, as a read blocks it until the key is there.

    A key holds either a value, for ``write`` and ``read``, or a number, which begins at 0.
    """

    def __init__(self, store: Any, prefix: str) -> None:
        store.set_timeout(_WAITING)
        self._store = store
        self._prefix = prefix

    def write(self, key: str, value: Any) -> None:
        self._store.set(self._prefix + key, json.dumps(value))

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(self._prefix + key))

    def erase(self, key: str) -> None:
        self.erase_number(key)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(self._prefix + key, amount)

    def claim(self, key: str) -> bool:
        """Return whether this is the first claim to the key."""
        return self.add(key, 1) == 1

    def write_number(self, key: str, number: int) -> None:
        self._store.set(self._prefix + key, str(number))

    def read_number(self, key: str) -> int:
        return self.add(key, 0)

    def erase_number(self, key: str) -> None:
        """Torch 1.8 holds a deletion back for 40 ms, so there the key stays."""
        if not torch.__version__.startswith("1.8."):
            self._store.delete_key(self._prefix + key)


class IntegerStoreClient(StoreClient):
    """Spells values in integers, which ``add`` can read.

    The number at the key is the head. A positive one is the JSON text itself. A negative one has
    the length, CRC and slot of the compressed text, which lies in chunks under further keys. Writes
    take turns between two slots, so the head points at a whole text even if its writer dies. Only
    one client may write long values to a key.
    """

    def __init__(self, store: Any, prefix: str) -> None:
        super().__init__(store, prefix)
        self._slots: dict[str, int] = {}

    def write(self, key: str, value: Any) -> None:
        text = json.dumps(value).encode()
        if len(text) <= _CHUNK:
            self.write_number(key, int.from_bytes(text, "little"))
            return
        packed, slot = zlib.compress(text), 1 - self._slots.get(key, 1)
        head = -(len(packed) << 33 | zlib.crc32(packed) << 1 | slot)
        for start, name in zip(range(0, len(packed), _CHUNK), _chunk_keys(key, head)):
            self.write_number(name, int.from_bytes(packed[start : start + _CHUNK], "little"))
        self.write_number(key, head)
        self._slots[key] = slot

    def read(self, key: str) -> Any:
        self._store.wait([self._prefix + key])
        for _ in range(_READS):
            head = self.read_number(key)
            if head >= 0:
                return json.loads(head.to_bytes(_CHUNK, "little").rstrip(b"\0"))
            chunks = [self.read_number(name) for name in _chunk_keys(key, head)]
            packed = b"".join(chunk.to_bytes(_CHUNK, "little") for chunk in chunks)[: -head >> 33]
            if zlib.crc32(packed) == -head >> 1 & 0xFFFFFFFF:  # or its slot was written again
                return json.loads(zlib.decompress(packed))
        raise ValueError(f"the store's entry {key} never matches its checksum")

    def erase(self, key: str) -> None:
        """For a key that was written once."""
        head = self.read_number(key)
        for name in [key, *(_chunk_keys(key, head) if head < 0 else ())]:
            self.erase_number(name)
        self._slots.pop(key, None)


def _chunk_keys(key: str, head: int) -> list[str]:
    return [f"{key}#{-head & 1}.{start}" for start in range(0, -head >> 33, _CHUNK)]
