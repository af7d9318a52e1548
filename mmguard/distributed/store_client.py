"""Values and numbers under the guard's own keys in the job's store.

It never calls the store's ``compare_set``. Before torch 2.4, that allocates its result without
holding the GIL, which corrupts the heap if another thread is running.
"""

from __future__ import annotations

import json
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from mmguard.old_torch.before_1_9 import DELETES_KEYS_QUICKLY
from mmguard.old_torch.before_1_12 import IntegerTexts

_WAITING = timedelta(days=20)  # the heartbeat ends a wait, not the store
_INTERRUPTED = "Socket Timeout"  # what torch 2.1 raises if a signal arrives during a wait


class StoreClient:
    """One connection. It serves one thread, because a read blocks until the key exists.

    A key holds either a JSON value, for ``write`` and ``read``, or a number, which begins at 0.
    """

    def __init__(self, store: dist.Store, prefix: str, can_get: bool = True) -> None:
        store.set_timeout(_WAITING)
        self._store = store
        self._texts: dist.Store | IntegerTexts = store if can_get else IntegerTexts(store)
        self._prefix = prefix

    def write(self, key: str, value: object) -> None:
        self._texts.set(self._prefix + key, json.dumps(value))

    def read(self, key: str) -> Any:
        while True:
            try:
                return json.loads(self._texts.get(self._prefix + key))
            except RuntimeError as error:
                if str(error) != _INTERRUPTED:
                    raise

    def erase(self, key: str) -> None:
        if DELETES_KEYS_QUICKLY:
            self._texts.delete_key(self._prefix + key)

    def add(self, key: str, amount: int) -> int:
        return self._store.add(self._prefix + key, amount)

    def write_number(self, key: str, number: int) -> None:
        self._store.set(self._prefix + key, str(number))

    def read_number(self, key: str) -> int:
        return self.add(key, 0)
