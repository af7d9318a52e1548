"""Read a config, and note each file that it is made of."""

from __future__ import annotations

import io
import linecache
import os
import traceback
from contextlib import redirect_stderr
from typing import Any, Callable, Sequence

from mmguard.config.dialects import MMDET2, MMDET3, Config
from mmguard.config.files import NO_FILE, ConfigFile
from mmguard.config.tree import plain
from mmguard.errors import advice_for
from mmguard.findings import GuardError, quote
from mmguard.integrations.mmdet.framework import Framework
from mmguard.patches import Patches


def open_config(
    framework: Framework, file: str, overrides: Sequence[str], loaded: Config | None = None
) -> tuple[dict[str, Any], ConfigFile]:
    """Return the settings that a run would have. ``loaded`` stands in for the file's content."""
    try:
        if loaded is None:
            read, lineage = read_with_lineage(framework, file)
        else:
            read, lineage = framework.config_class(plain(dict(loaded.items()))), NO_FILE
        config = plain(dict(framework.activate(framework.merge_options(read, overrides)).items()))
    except Exception as error:
        lines = (
            f"cannot read {file}: {quote(error)}",
            vars(error).get("config_line"),
            advice_for(error),
        )
        _release(error)
        raise GuardError("\n".join(filter(None, lines))) from error
    if not framework.dialect.datasets(config):
        other = MMDET2 if framework.dialect is MMDET3 else MMDET3
        is_other = any(key in config for key in other.typical_keys)
        hint = f" It is for {other.name}, so check it where that is installed." if is_other else ""
        raise GuardError(f"{file} has no dataset to check.{hint}")
    return config, lineage


def read_with_lineage(framework: Framework, file: str) -> tuple[Any, ConfigFile]:
    """Both generations read each file by ``_file2dict``, and then merge it into its bases."""
    bases: list[list[ConfigFile]] = [[]]
    merged: list[Any] = []

    def read(stock: Callable[..., Any], filename: str, *args: object, **kwargs: object) -> object:
        bases.append([])
        try:
            result = stock(filename, *args, **kwargs)
        except Exception as error:
            vars(error).setdefault("config_line", _line_of(error, filename))
            raise
        finally:
            inherited = bases.pop()
        settings = plain(result[0])
        own = merged[-1] if inherited and merged else settings
        bases[-1].append(ConfigFile(os.path.abspath(filename), own, settings, inherited))
        return result

    def merge(stock: Callable[..., object], own: object, *args: object, **kwargs: object) -> object:
        settings = plain(own)
        result = stock(own, *args, **kwargs)
        merged[:] = [settings]  # the outermost call ends last
        return result

    with Patches() as patches:
        patches.wrap(framework.config_class, "_file2dict", read)
        patches.wrap(framework.config_class, "_merge_a_into_b", merge)
        config = framework.read_config(file)
    return config, bases[0][0] if bases[0] else NO_FILE


def _line_of(error: Exception, file: str) -> str:
    """Return the line of a config that raised. MMCV 1.x runs a copy, under another name."""
    frames = traceback.extract_tb(error.__traceback__)
    number = next((frame.lineno for frame in frames if frame.name == "<module>"), None)
    return f"At {file}:{number}: {linecache.getline(file, number).strip()}" if number else ""


def _release(error: BaseException | None) -> None:
    """MMCV 1.x leaves a temporary file in these frames, which prints a traceback as it goes."""
    with redirect_stderr(io.StringIO()):
        while error:
            traceback.clear_frames(error.__traceback__)
            error = error.__context__


def with_options(framework: Framework, config: Config, options: Sequence[str]) -> Config:
    """Return a copy of a config, changed as ``--cfg-options`` would change it."""
    merged = framework.merge_options(framework.config_class(plain(config)), options)
    return plain(dict(merged.items()))
