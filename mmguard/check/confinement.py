"""The user's hooks run in a check too. Stop them before they change anything outside a folder."""

from __future__ import annotations

import builtins
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import contextmanager
from functools import partial
from typing import Any, Callable, Iterator, NoReturn

import cv2
import torch

from mmguard.diagnosis.stock_code import OUR_FOLDER, is_users_file
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.patches import Patches

# Functions that change files, with the places of their paths among the arguments.
_WRITERS = (
    (os, "remove", (0,)),
    (os, "unlink", (0,)),
    (os, "rename", (0, 1)),
    (os, "replace", (0, 1)),
    (os, "symlink", (1,)),
    (shutil, "rmtree", (0,)),
    (torch, "save", (1,)),
    (cv2, "imwrite", (0,)),
)


class Refused(Skipped):
    """The user's code would have had an effect outside the check."""


@contextmanager
def confined() -> Iterator[tuple[Patches, str]]:
    """Give a temporary folder, and the patches that keep the enclosed code to it."""
    with tempfile.TemporaryDirectory() as folder, Patches() as patches:
        confine(patches, folder)
        yield patches, folder


def confine(patches: Patches, folder: str) -> None:
    """Until ``patches`` closes, such an attempt raises ``Refused``."""

    def allow(path: object) -> None:
        is_path = isinstance(path, (str, os.PathLike)) and path != os.devnull
        if is_path and not os.path.abspath(str(path)).startswith(folder):
            raise Refused(f"it would write to {path}")

    def open_file(
        stock: Callable[..., object], file: object, mode: str = "r", *args: object, **kwargs: object
    ) -> object:
        if set(mode) & set("wax+"):
            allow(file)
        return stock(file, mode, *args, **kwargs)

    def make_folder(stock: Callable[..., object], path: Any, *args: Any, **kwargs: Any) -> object:
        if not os.path.isdir(path):
            allow(path)
        return stock(path, *args, **kwargs)

    def write(
        places: tuple[int, ...], stock: Callable[..., object], *args: object, **kwargs: object
    ) -> object:
        if kwargs.get("dir_fd") is None:  # else it is a part of an rmtree that was allowed
            for path in (*(args[n] for n in places if n < len(args)), *kwargs.values()):
                allow(path)
        return stock(*args, **kwargs)

    def connect(*args: object) -> NoReturn:
        raise Refused("it would use the network")

    patches.wrap(builtins, "open", open_file).wrap(io, "open", open_file)
    patches.wrap(os, "mkdir", make_folder).set(tempfile, "tempdir", folder)
    for owner, name, places in _WRITERS:
        patches.wrap(owner, name, partial(write, places))
    patches.set(socket.socket, "connect", connect)
    patches.wrap(subprocess.Popen, "__init__", _start_program).wrap(os, "system", _start_program)


def _start_program(stock: Callable[..., object], *args: object, **kwargs: object) -> object:
    """Libraries start programs to learn about the machine. What the user's do is not known."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    caller = next(f for f in files if f != subprocess.__file__ and not f.startswith(OUR_FOLDER))
    if is_users_file(caller):
        raise Refused("it would start another program")
    return stock(*args, **kwargs)
