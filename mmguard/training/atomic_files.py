"""Replace a file whole or not at all, and leave it as a write in place would."""

from __future__ import annotations

import errno
import os
import shutil
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

_PREFIX, _SUFFIX = ".mmguard-", ".partial"
# A full or failing disk. Any other error means that this folder does not allow the operation.
_DISK_TROUBLE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


def temporary_beside(path: str) -> str:
    """Return a new name in the same folder. No search for checkpoints matches it."""
    return os.path.join(os.path.dirname(path), f"{_PREFIX}{uuid.uuid4().hex}{_SUFFIX}")


@contextmanager
def replacing(path: str, began: float, is_new: bool = False) -> Iterator[str]:
    """Give the name to write to. The file gets the name ``path`` only if nothing is raised.

    Args:
        began: When this run began, by ``time.monotonic``. Older temporary files are removed.
        is_new: What is at ``path`` counts as deleted, so its links and permissions do not matter.
    """
    target = path if is_new else os.path.realpath(path)
    overwrites = not is_new and os.path.exists(target)
    if (overwrites and not _is_replaceable(target)) or not _prepare_folder(target, began):
        yield path
        return
    temporary = temporary_beside(target)
    try:
        yield temporary
        if overwrites:
            _copy_permissions(target, temporary)
        _flush(temporary)
        _rename(temporary, target)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(temporary)


def _is_replaceable(path: str) -> bool:
    """A rename would destroy a pipe, split hard links, and get past a write protection."""
    return os.path.isfile(path) and os.stat(path).st_nlink == 1 and os.access(path, os.W_OK)


def _prepare_folder(path: str, began: float) -> bool:
    """Remove what killed runs have left. Return whether a file can be added beside ``path``."""
    probe = Path(temporary_beside(path))
    with where_allowed():
        probe.touch()
        run_began = probe.stat().st_mtime - (time.monotonic() - began)  # by the disk's own clock
        probe.unlink()
        for leftover in probe.parent.glob(f"{_PREFIX}*{_SUFFIX}"):
            with where_allowed():
                if leftover.lstat().st_mtime < run_began:
                    leftover.unlink()
        return True
    return False


def _copy_permissions(old: str, new: str) -> None:
    status = os.stat(old)
    if hasattr(os, "chown"):
        with where_allowed():
            os.chown(new, -1, status.st_gid)
            os.chown(new, status.st_uid, -1)
    with where_allowed():
        shutil.copystat(old, new)
        os.utime(new)


def _flush(path: str) -> None:
    """A network disk may report only now that it is full."""
    with where_allowed(), open(path, "rb") as file:
        os.fsync(file.fileno())


def _rename(source: str, target: str) -> None:
    """A file that is a mount point cannot be replaced, and some mounted buckets cannot rename."""
    with where_allowed():
        os.replace(source, target)
        return
    shutil.copyfile(source, target)


@contextmanager
def where_allowed() -> Iterator[None]:
    """Leave out an operation that this file system does not support or permit."""
    try:
        yield
    except OSError as error:
        if error.errno is None or error.errno in _DISK_TROUBLE:  # a signal handler's has no number
            raise
