"""Before torch 1.12, the TCP store's ``get`` allocates its result without holding the GIL.

That corrupts the heap if another thread is running. ``add`` is safe, so texts are stored as
integers.
"""

from __future__ import annotations

import re
import zlib

import torch.distributed as dist

_CHUNK = 7  # bytes that fit in the store's signed 64-bit integer
_READS = 100  # attempts to read a text that keeps changing


def is_get_safe(torch_version: str) -> bool:
    """A pre-release of 1.12, as in NVIDIA's containers, may be older than the fix."""
    major, minor = map(int, re.findall(r"\d+", torch_version)[:2])
    return (major, minor) >= (1, 12) and not re.match(r"1\.12\.0(a|\.dev)", torch_version)


class IntegerTexts:
    """Has a store's ``set``, ``get`` and ``delete_key``, but never calls the store's ``get``.

    The number at the key is the head. A positive head is the text itself. A negative head holds the
    length, CRC and slot of the compressed text, which is stored in chunks under further keys.
    Writes alternate between two slots, so the head points to a complete text even if its writer
    dies. Only one client may write long texts to a key.
    """

    def __init__(self, store: dist.Store) -> None:
        self._store = store
        self._slots: dict[str, int] = {}

    def set(self, key: str, text: str) -> None:
        data = text.encode()
        if len(data) <= _CHUNK:
            self._set_chunk(key, data)
            return
        packed, slot = zlib.compress(data), 1 - self._slots.get(key, 1)
        head = -(len(packed) << 33 | zlib.crc32(packed) << 1 | slot)
        for start, name in zip(range(0, len(packed), _CHUNK), _chunk_keys(key, head)):
            self._set_chunk(name, packed[start : start + _CHUNK])
        self._store.set(key, str(head))
        self._slots[key] = slot

    def get(self, key: str) -> bytes:
        self._store.wait([key])
        for _ in range(_READS):
            head = self._store.add(key, 0)
            if head >= 0:
                return head.to_bytes(_CHUNK, "little").rstrip(b"\0")
            chunks = [self._store.add(name, 0) for name in _chunk_keys(key, head)]
            packed = b"".join(chunk.to_bytes(_CHUNK, "little") for chunk in chunks)[: -head >> 33]
            if zlib.crc32(packed) == -head >> 1 & 0xFFFFFFFF:  # else the slot was written again
                return zlib.decompress(packed)
        raise ValueError(f"the store's entry {key} never matches its checksum")

    def delete_key(self, key: str) -> None:
        """For a key that was written once."""
        for name in (key, *_chunk_keys(key, self._store.add(key, 0))):
            self._store.delete_key(name)
        self._slots.pop(key, None)

    def _set_chunk(self, key: str, data: bytes) -> None:
        self._store.set(key, str(int.from_bytes(data, "little")))


def _chunk_keys(key: str, head: int) -> list[str]:
    return [f"{key}#{-head & 1}.{start}" for start in range(0, -head >> 33, _CHUNK)]
