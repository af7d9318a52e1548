"""Read an annotation file as its loader does, within limits, and say why that fails."""

from __future__ import annotations

import codecs
import json
import locale
import os
import stat
from itertools import count
from typing import Any, Callable

from mmguard.findings import Code, Finding, Severity
from mmguard.report.problems import problem

MAX_JSON_BYTES = 16 * 2**30
BOM, HAS_BOM = "\ufeff", "begins with a byte order mark"
AS_UTF8 = "Save it as UTF-8 without a byte order mark (BOM)."


class Unreadable(Exception):
    """Its text continues the file's name: "is missing"."""


class Misencoded(Unreadable):
    """The loader cannot decode it: "is saved as UTF-16"."""


def read_bytes(path: str, most: int) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):
            raise Unreadable("is a folder" if stat.S_ISDIR(status.st_mode) else "is not a file")
        if status.st_size > most:
            raise Unreadable(f"has {status.st_size:,} bytes, and the limit is {most:,}")
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except FileNotFoundError:
        raise Unreadable("is missing") from None
    except (OSError, ValueError) as error:
        raise Unreadable(f"cannot be opened: {getattr(error, 'strerror', error)}") from None


def read_text(path: str, most: int, encoding: str) -> str:
    try:
        return read_bytes(path, most).decode(encoding)
    except UnicodeDecodeError as error:
        raise not_encoded_as(encoding, error.object, error.start) from None


def not_encoded_as(encoding: str, data: bytes, offset: int) -> Misencoded:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return Misencoded("is saved as UTF-16")
    line = data.count(b"\n", 0, offset) + 1
    return Misencoded(f"is not {encoding.upper()} at line {line:,}, byte {offset:,}")


def read_json(path: str, as_loader: bool = True) -> Any:
    """The loader expects the locale's encoding. Otherwise, any that JSON allows will do."""
    try:
        if as_loader:
            return json.loads(read_text(path, MAX_JSON_BYTES, locale.getpreferredencoding(False)))
        return json.loads(read_bytes(path, MAX_JSON_BYTES))
    except UnicodeDecodeError as error:
        raise not_encoded_as(error.encoding, error.object, error.start) from None
    except json.JSONDecodeError as error:
        if error.doc.startswith(BOM):
            raise Misencoded(HAS_BOM) from None
        raise Unreadable(_not_json(error)) from None
    except RecursionError:
        raise Unreadable("is nested too deeply for Python's JSON parser") from None
    except MemoryError:
        raise Unreadable("does not fit in memory") from None
    except ValueError as error:  # a number of thousands of digits
        raise Unreadable(f"is not JSON that Python reads: {str(error).partition(':')[0]}") from None


def loads_utf8() -> bool:
    """Return whether this locale has pycocotools read UTF-8."""
    return codecs.lookup(locale.getpreferredencoding(False)).name == "utf-8"


def misencoded(path: str, flaw: str) -> Finding:
    detail = "MMDetection's loader fails on that. The rest of the file is not checked."
    fix, subject = AS_UTF8, f"{path} {flaw}"
    if not loads_utf8():
        fix += " Also set PYTHONUTF8=1, or the loader expects this locale's encoding."
    return problem(Severity.ERROR, Code.FILE_ENCODING, subject, detail, fix=fix, files=(path,))


def _not_json(error: json.JSONDecodeError) -> str:
    text, index = error.doc, error.pos
    if index >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
        return (
            f"is cut off at line {error.lineno:,}, column {error.colno:,}" if index else "is empty"
        )
    near = " ".join(text[max(0, index - 30) : index + 20].split())
    what = error.msg[0].lower() + error.msg[1:]
    return f"is not JSON at line {error.lineno:,}, column {error.colno:,}, near `{near}`: {what}"


def unused(stem: str, is_taken: Callable[[str], bool] = os.path.lexists) -> str:
    """Return the first of ``stem``, ``stem_2`` and so on that is free."""
    names = (f"{stem}_{number}" if number > 1 else stem for number in count(1))
    return next(name for name in names if not is_taken(name))
