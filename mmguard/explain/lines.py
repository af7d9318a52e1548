"""Turn a log's bytes back into the lines that were printed, in bounded memory."""

from __future__ import annotations

import codecs
import gzip
import html
import io
import json
import re
import tempfile
import zlib
from functools import lru_cache
from typing import IO, Iterator, NamedTuple

from mmguard.findings import GuardError

LONGEST = 1 << 16  # characters read at a time
LARGEST_UNPACKED = 1 << 28  # bytes of a gzipped log
MOST_UNPACKED_LINES = 5_000_000
_LIMIT = "the limit for a gzipped log"
_GZIP = b"\x1f\x8b"
CACHED_LENGTH = 4000  # characters; the layout of a longer line is not cached
_ZEROS = bytes.maketrans(b"123456789", b"000000000")
_OVERLAP = 500  # read again after a forced cut, so that a message across it is seen whole

_NOT_TEXT = {
    (_GZIP, b"BZh9", b"\xfd7zXZ", b"(\xb5/\xfd"): "is compressed: unpack it first",
    (b"PK\x03\x04", b"\x80\x02", b"\x80\x04"): "is an archive or a checkpoint, not a log",
    (b"\x89PNG", b"\xff\xd8\xff", b"%PDF"): "is a picture or a document: give the text itself",
}
_ESCAPES = re.compile(
    r"\x1b\][^\x07\x1b]{0,500}(\x07|\x1b\\)|\x1b\[[0-?]{0,40}[@-~]|\x1b\(B"
    r"|(\^\[|[\ufffd\u241b])?\[[\d;]{1,20}m(?![a-z]*\])"  # colours whose escape was lost
)
_TAGS = re.compile(r"</?(pre|code|span|details|summary|div|p|b|em|strong)( [^<>]{0,200})?>")
_BREAKS = re.compile(r"[\r\n]|<br ?/?>")
_ENTITY = re.compile(r"&(lt|gt|amp|quot|nbsp|#\d{1,5}|#x[\da-fA-F]{1,4});")
_ASCII = str.maketrans("\u201c\u201d\u2018\u2019\uff1a", "\"\"'':")
_JSON_STRING = re.compile(r'"(?:[^"\\]|\\.)*"?')  # an open one too, so that it is read once
_RANK = r"\[(?:rank|default|\d{1,4},)(\d{1,4})\](?:<std\w\w\w>)?:"
# What quoting, launchers, containers and loggers put before a message.
_HEAD = re.compile(
    rf"(?:[\s>`*]|{_RANK}|(\d{{1,3}}): |\(\w+ pid=\d+\)|\[?[\d/-]{{5,10}}[ T]\d\d:\d\d:\d\d"
    r"[\d,.]{0,10}Z?(?:\]| [\w.]+\]:)?"
    r"|(?:- )?(?:[\w.]{1,50} (?:- )?)?(INFO|WARNING|ERROR)(?: -|:| (?=\[)))"
    r"{0,200}"
)
# Where a line begins or ends, though the line break was lost.
_SEAM = re.compile(
    r"Traceback \(most|File \"|what\(\):|During handling of|The above exception|Exception ignored"
    r"|Epoch ?[\[(]|Iter ?[\[(]|\{\"|\[rank\d|\[default\d|\d{4}[-/]\d\d[-/]\d\d[ T]\d\d:"
    r"|\[\d\d/\d\d \d\d:| \d\d/\d\d \d\d:\d\d:\d\d - | failed\.(?= ?[./]|\s\w:\\)"
)
_ERROR = re.compile(r" [\w.]{1,60}Error: ")


class LogLine(NamedTuple):
    """A printed line without its prefixes. Lines that were joined share a ``number``."""

    number: int
    text: str
    rank: int | None = None
    level: str = ""
    is_indented: bool = False


class _Spans(NamedTuple):
    """Where the rank and the text of a ``LogLine`` are in a line of the file."""

    rank: slice | None
    text: slice
    level: str
    is_indented: bool


def shape_of(text: str) -> bytes:
    """Return a line with all digits as 0.

    A large log repeats a few lines with other numbers, so a line's layout is cached by its shape.
    """
    return text.encode().translate(_ZEROS)


def read_lines(stream: io.BufferedReader, name: str) -> Iterator[LogLine]:
    """Return the lines that are not blank. Nothing unprintable is left in them."""
    if not stream.peek(2).startswith(_GZIP):
        yield from _lines(_decoded(stream, name))
        return
    with tempfile.TemporaryFile() as unpacked:
        _unpack(stream, unpacked, name)
        with open(unpacked.fileno(), "rb", closefd=False) as plain:
            yield from _lines(_decoded(plain, name))


def _unpack(stream: io.BufferedReader, target: IO[bytes], name: str) -> None:
    """Unpacking is much quicker than reading, so a file that is too large is refused at once."""
    advice = "Unpack it first, as with `zcat FILE | mmguard explain -`."
    size, lines = f"{LARGEST_UNPACKED >> 20} MiB", 0
    try:
        with gzip.GzipFile(fileobj=stream) as packed:
            for chunk in iter(lambda: packed.read(LONGEST), b""):
                lines += chunk.count(b"\n") + chunk.count(b"\r") - chunk.count(b"\r\n")
                if target.tell() + len(chunk) > LARGEST_UNPACKED:
                    raise GuardError(f"{name} unpacks to more than {size}, {_LIMIT}. {advice}")
                if lines > MOST_UNPACKED_LINES:
                    most = f"{MOST_UNPACKED_LINES:,} lines"
                    raise GuardError(f"{name} has more than {most}, {_LIMIT}. {advice}")
                target.write(chunk)
    except (EOFError, OSError, zlib.error) as error:
        raise GuardError(f"{name} cannot be unpacked: {error}. {advice}") from error
    target.seek(0)


def _lines(text: io.TextIOWrapper) -> Iterator[LogLine]:
    """Number lines by their line feeds, as grep does; by carriage returns while there is none."""
    feeds, returns, rest = 0, 0, ""
    while True:
        chunk = text.readline(LONGEST)
        whole, rest = rest + chunk.replace("\t", " "), ""
        if not whole:
            return
        number = 1 + (feeds or returns)
        if chunk.endswith("\n"):
            feeds += 1
        elif chunk.endswith("\r"):
            returns += 1
        elif len(chunk) == LONGEST:
            whole, rest = _cut(whole)
        plain = _plain_layout(shape_of(whole)) if len(whole) < CACHED_LENGTH else None
        parts = [(whole, plain)] if plain else _restored_parts(whole)
        for part, layout in parts:
            rank = None
            for rank_span, body, level, is_indented in layout:
                if rank_span:
                    rank = int(part[rank_span])
                yield LogLine(number, part[body], rank, level, is_indented)


def _decoded(stream: io.BufferedReader, name: str) -> io.TextIOWrapper:
    start = stream.peek(8)
    if not start:
        raise GuardError(f"{name} is empty")
    for marks, problem in _NOT_TEXT.items():
        if start.startswith(marks):
            raise GuardError(f"{name} {problem}")
    is_wide = start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return io.TextIOWrapper(stream, "utf-16" if is_wide else "utf-8-sig", "replace", newline="")


def _cut(text: str) -> tuple[str, str]:
    """Split an unfinished line into what can be read now, and what must wait for more."""
    tail = len(text) - LONGEST // 4
    seams = [_at(seam) for seam in _SEAM.finditer(text, tail)]
    seams = seams or [error.start() for error in _ERROR.finditer(text, tail)]
    return (text[: seams[-1]], text[seams[-1] :]) if seams else (text, text[-_OVERLAP:])


def _restored(text: str) -> list[str]:
    """Undo JSON's and HTML's escapes, and take out what a terminal would act on."""
    text = text.rstrip()
    if "\\n" in text and text.lstrip().startswith(("{", '"')):
        text = _unquoted(text)
    if "<" in text:
        text = _BREAKS.sub("\n", _TAGS.sub("", text))
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)
    if text.isascii() and "[0m" not in text and text.isprintable():
        return [text]
    parts = _BREAKS.split(_ESCAPES.sub("", text.replace("\0", "")).translate(_ASCII))
    return [part if part.isprintable() else "".join(map(_printable, part)) for part in parts]


def _unquoted(text: str) -> str:
    """A container's log, a notebook or MMCV's JSON log holds lines within strings."""
    try:
        strings = [json.loads(string) for string in _JSON_STRING.findall(text) if "\\n" in string]
    except ValueError:
        return text
    return "\n".join(strings) or text


def _printable(character: str) -> str:
    if character.isprintable():
        return character
    return " " if character.isspace() else ""


def _at(seam: re.Match[str]) -> int:
    return seam.end() if "failed" in seam[0] else seam.start()


def _restored_parts(text: str) -> Iterator[tuple[str, list[_Spans]]]:
    for part in _restored(text):
        layout = _layout if len(part) < CACHED_LENGTH else _layout.__wrapped__
        yield part, layout(shape_of(part))


@lru_cache(maxsize=512)
def _plain_layout(shape: bytes) -> list[_Spans] | None:
    """Return None unless a line of this shape can be read as it is, as nearly all can."""
    text = shape.decode().rstrip()
    return _layout(text.encode()) if _restored(text) == [text] else None


@lru_cache(maxsize=512)
def _layout(shape: bytes) -> list[_Spans]:
    start, found, line = 0, [], shape.decode()
    while start < len(line):
        head = _HEAD.match(line, start)
        assert head is not None
        seam = _SEAM.search(line, head.end() + 1)
        start = _at(seam) if seam else len(line)
        body = line[head.end() : start].rstrip(" `*")
        if body:
            rank = slice(*max(head.span(1), head.span(2))) if head[1] or head[2] else None
            span = slice(head.end(), head.end() + len(body))
            found.append(_Spans(rank, span, head[3] or "", head[0].endswith("  ")))
    return found
