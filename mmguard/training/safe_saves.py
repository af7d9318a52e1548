"""Change the order of a framework's own save: write, rename, and only then delete.

The framework's code runs as it is. While it saves, its calls that write, link or delete a local
file go through this module. Calls of other threads pass untouched.
"""

from __future__ import annotations

import builtins
import os
import shutil
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import IO, Any, Callable, Iterator, Sequence

from mmguard.boundary import UserCall, blame_user_code, is_own
from mmguard.findings import Finding, limited, quote
from mmguard.patches import Patches
from mmguard.threads import in_this_thread
from mmguard.training.atomic_files import replacing, temporary_beside, where_allowed

_NO_ROOM = limited(
    "cannot keep the old checkpoint until the new one is written",
    "The disk has no room for both. A crash during a save would lose them.",
    fix="Free some space on the disk that holds the checkpoints.",
)


class SafeSaves:
    """One for each run. ``write`` and ``rotate`` are wrappers for the framework's methods.

    Args:
        openers: The modules whose code writes with ``open``.
        backends: The classes whose ``put(content, path)`` writes a local file.
        linkers: The modules whose ``symlink(source, path)`` deletes a link and makes it again.
    """

    def __init__(
        self,
        warn: Callable[[Finding], None],
        openers: Sequence[ModuleType],
        backends: Sequence[type] = (),
        linkers: Sequence[ModuleType] = (),
    ) -> None:
        self._warn = warn
        self._openers, self._backends, self._linkers = openers, backends, linkers
        self._began = time.monotonic()
        self._saves: dict[int, _Save] = {}  # by thread

    def write(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a method that writes a checkpoint. It may call user code, so it deletes at once."""
        with self._saving(postpones=False):
            return stock(*args, **kwargs)

    def rotate(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """For a method that also deletes older checkpoints. They go once it has succeeded."""
        with self._saving(postpones=True):
            return stock(*args, **kwargs)

    @contextmanager
    def _saving(self, postpones: bool) -> Iterator[None]:
        thread = threading.get_ident()
        try:
            with ExitStack() as stack:
                save = self._saves.get(thread)
                if save is None:
                    save = self._saves[thread] = _Save(self._began, self._warn)
                    stack.callback(self._saves.pop, thread)
                    self._intercept(save, stack.enter_context(Patches()))
                with save.part(postpones):
                    yield
        except OSError as error:
            blame_user_code(error)  # the disk's trouble is none of the guard's
            raise

    def _intercept(self, save: _Save, patches: Patches) -> None:
        for module in self._openers:
            patches.set(module, "open", vars(module).get("open", builtins.open))
            patches.wrap(module, "open", self._stand_in(save.open))
        for backend in self._backends:
            patches.wrap(backend, "put", self._stand_in(save.put))
        for module in self._linkers:
            patches.wrap(module, "symlink", self._stand_in(_relink))
        patches.wrap(os, "remove", self._stand_in(save.remove))

    def _stand_in(self, wrapper: Callable[..., Any]) -> Callable[..., Any]:
        """After an error of its own it makes the original call, also if it has written a copy."""

        def call(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            try:
                return wrapper(UserCall(stock), *args, **kwargs)
            except Exception as error:
                if isinstance(error, OSError) or not is_own(error):
                    raise
                self._warn(limited("cannot protect a checkpoint while it is written", quote(error)))
            return stock(*args, **kwargs)

        return in_this_thread(call)


class _Save:
    """One thread's save. The stand-ins pass a call that they do not understand to the original."""

    def __init__(self, began: float, warn: Callable[[Finding], None]) -> None:
        self._began = began
        self._warn = warn
        self._postpones = False
        self._to_delete: dict[str, os.stat_result] = {}
        self._open_files = ExitStack()

    @contextmanager
    def part(self, postpones: bool) -> Iterator[None]:
        """Enclose a method. At its end, the disk is as it would be without the guard."""
        outer, earlier = (self._postpones, self._open_files), set(self._to_delete)
        self._postpones, self._open_files = postpones, ExitStack()
        try:
            with self._open_files:
                yield
            self._delete([path for path in self._to_delete if path not in earlier])
        finally:
            self._postpones, self._open_files = outer

    def remove(self, stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        path = None if kwargs else _path_at(args, 0)
        if path and self._postpones and path not in self._to_delete and os.path.isfile(path):
            self._to_delete[path] = os.lstat(path)
        else:
            stock(*args, **kwargs)

    def put(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = _path_at(args, 2)
        if path is None or not isinstance(args[1], bytes):
            return stock(*args, **kwargs)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        if self._fits_only_alone(path, len(args[1])):
            self._warn(_NO_ROOM)
            self._delete(list(self._to_delete))
            return stock(*args, **kwargs)
        with replacing(path, self._began, path in self._to_delete) as name:
            return stock(*args[:2], name, *args[3:], **kwargs)

    def open(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        path = _path_at(args, 0)
        if path is None or args[1:2] not in (("w",), ("wb",)):
            return stock(*args, **kwargs)
        with ExitStack() as stack:
            name = stack.enter_context(replacing(path, self._began, path in self._to_delete))
            file = stack.enter_context(stock(name, *args[1:], **kwargs))
            return _File(file, self._open_files.enter_context(stack.pop_all()))

    def _fits_only_alone(self, path: str, size: int) -> bool:
        """A run that has room for one checkpoint, but not for two, must not fail for that."""
        with where_allowed():
            free = shutil.disk_usage(os.path.dirname(path)).free
            old = [os.lstat(name) for name in {path, *self._to_delete} if os.path.lexists(name)]
            return free < size <= free + sum(file.st_size for file in old if file.st_nlink == 1)
        return False

    def _delete(self, paths: Sequence[str]) -> None:
        """A file that was written again since, by whatever means, stays."""
        for path in paths:
            then = self._to_delete.pop(path)
            with suppress(FileNotFoundError):
                now = os.lstat(path)
                if (now.st_ino, now.st_mtime_ns) == (then.st_ino, then.st_mtime_ns):
                    os.unlink(path)


class _File:
    """An open file that gets its real name when it is closed without an error."""

    def __init__(self, file: IO[Any], closing: ExitStack) -> None:
        self._file = file
        self._closing = closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def __enter__(self) -> IO[Any]:
        return self._file

    def __exit__(self, *error: Any) -> None:
        self._closing.__exit__(*error)

    def close(self) -> None:
        self._closing.close()


def _relink(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    path = _path_at(args, 1)
    if path is None or len(args) > 2 or kwargs:
        return stock(*args, **kwargs)
    temporary = temporary_beside(path)
    stock(args[0], temporary)
    return os.replace(temporary, path)


def _path_at(args: Sequence[Any], place: int) -> str | None:
    """Not ``abspath``, which would drop a ``..`` that follows a link."""
    if place < len(args) and isinstance(args[place], (str, os.PathLike)):
        path = os.fsdecode(args[place])
        return path if os.path.isabs(path) else os.path.join(os.getcwd(), path)
    return None
