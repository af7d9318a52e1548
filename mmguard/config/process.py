"""Leave the process as it was before a config was run."""

from __future__ import annotations

import logging
import os
import sys
from contextlib import contextmanager
from typing import Iterator


@contextmanager
def restoring_process() -> Iterator[None]:
    """A config is code, and so are the modules that it imports."""
    environment, path, folder = dict(os.environ), list(sys.path), os.getcwd()
    root = logging.getLogger()
    loggers: list[logging.Logger | logging.Handler] = [root, *root.handlers]
    levels = {part: part.level for part in loggers}  # MMCV 1.x raises these
    handlers = list(root.handlers)
    try:
        yield
    finally:
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
        sys.path[:], root.handlers[:] = path, handlers
        for part, level in levels.items():
            part.setLevel(level)
        os.chdir(folder)
