"""Turn an annotation file into text or JSON, however it was saved, within limits."""

from __future__ import annotations

import json
import locale
import os
import stat
from typing import Any, NamedTuple

from mmguard.findings import Code
from mmguard.report.review import Problem, Severity, problem

MOST_JSON_BYTES = 16 * 2**30
AS_UTF8 = "Save it as UTF-8 without a byte order mark (BOM)."


class Unreadable(Exception):
    """Its text continues the file's name: "is missing"."""


class Text(NamedTuple):
    content: str
    flaw: str = ""  # why the host cannot read it as it was meant: "is UTF-16"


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


def decode(data: bytes, expected: str = "utf-8") -> Text:
    """Read what was meant. ``expected`` is the encoding that the host will assume.

    Bytes of an unknown encoding become U+FFFD: they are in names, and the numbers can be checked.
    """
    marked = json.detect_encoding(data)
    if marked == "utf-8-sig":
        return Text(data.decode(marked, "replace"), "begins with a byte order mark")
    if marked != "utf-8":
        return Text(data.decode(marked, "replace"), f"is saved as {marked[:6].upper()}")
    try:
        return Text(data.decode(expected))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        flaw = f"is not {expected.upper()} at line {line:,}, byte {error.start:,}"
        return Text(data.decode("utf-8", "replace"), flaw)


def read_json(path: str) -> tuple[Any, list[Problem]]:
    try:
        # pycocotools opens it in the locale's encoding.
        text, flaw = decode(read_bytes(path, MOST_JSON_BYTES), locale.getpreferredencoding(False))
        content = json.loads(text)
    except json.JSONDecodeError as error:
        raise Unreadable(_not_json(error)) from None
    except RecursionError:
        raise Unreadable("is nested more deeply than Python's JSON parser goes") from None
    except MemoryError:
        raise Unreadable("does not fit in memory") from None
    except ValueError as error:  # a number of thousands of digits
        raise Unreadable(f"is not JSON that Python reads: {str(error).partition(':')[0]}") from None
    return content, [misencoded(path, flaw)] if flaw else []


def misencoded(path: str, flaw: str) -> Problem:
    detail = "MMDetection's loader fails on that, or misreads the names."
    return problem(
        Severity.ERROR, Code.FILE_ENCODING, f"{path} {flaw}", detail, fix=AS_UTF8, files=(path,)
    )


def _not_json(error: json.JSONDecodeError) -> str:
    text, place = error.doc, error.pos
    if place >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
        return (
            f"is cut off at line {error.lineno:,}, column {error.colno:,}" if place else "is empty"
        )
    near = " ".join(text[max(0, place - 30) : place + 20].split())
    what = error.msg[0].lower() + error.msg[1:]
    return f"is not JSON at line {error.lineno:,}, column {error.colno:,}, near `{near}`: {what}"
