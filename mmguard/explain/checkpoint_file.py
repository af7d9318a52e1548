"""Look into a file of ``torch.save`` without torch, and without unpickling it.

``pickletools`` lists a pickle's instructions and runs none. The tensors are read as bytes.
"""

from __future__ import annotations

import io
import pickletools
import re
import zipfile
import zlib
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import IO, Iterator, NamedTuple

_CHUNK = 1 << 22
_LONGEST_PICKLE = 1 << 28
_OLD_FORMAT = b"\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19."  # before torch 1.6
_HEAD = 32  # bytes that tell the format
# For each type of float: its bytes, and the exponent's bits in the last and the last but one.
_FLOATS = {"Float": (4, 0x7F, 0x80), "Half": (2, 0x7C, 0), "BFloat16": (2, 0x7F, 0x80)}
_FLOATS["Double"] = 8, 0x7F, 0xF0
_SIZES = {"Long": 8, "Int": 4, "Short": 2, **{name: size for name, (size, _, _) in _FLOATS.items()}}
# Other buffers, such as masks and running minima, may rightly hold an infinity.
_LEARNED = re.compile(r"(?:weight|bias|running_(?:mean|var)|momentum_buffer|exp_avg(?:_sq)?)$")
_TENSOR_FUNCTIONS = "torch._utils _rebuild", "torch._tensor _rebuild", "torch Tensor"
NOT_FINITE = "has NaN or infinity in"
_KEYS = {"epoch", "iter", "iterations", "time", "experiment_name"}


class Contents(NamedTuple):
    """What a checkpoint says of itself.

    Attributes:
        flaw: Why it cannot be used, if so. It continues "it".
        step: The iterations that it had done.
        experiment: MMEngine's name for the start that wrote it.
    """

    flaw: str = ""
    step: int | None = None
    time: datetime | None = None
    experiment: str = ""
    has_optimizer: bool = False


class _Storage(NamedTuple):
    name: str
    kind: str


def read_checkpoint(path: Path, check_tensors: bool = True) -> Contents:
    try:
        with open(path, "rb") as file:
            head = _read_exactly(file, _HEAD)
            if head.startswith(b"PK"):
                return _read_zip(file, check_tensors)
            if _OLD_FORMAT in head:
                return _read_old(file, check_tensors)
            return Contents("is not in the format of torch.save")
    except OSError as error:
        return Contents(f"cannot be read ({error.strerror or error})")
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, ValueError, RuntimeError):
        return Contents("is cut off or damaged")


def _read_zip(file: IO[bytes], check_tensors: bool) -> Contents:
    """Reading each entry to its end checks its CRC too."""
    with zipfile.ZipFile(file) as archive:
        for item in archive.infolist():
            if not item.CRC:  # torch can be told to write none
                del item.CRC
        (index,) = (item for item in archive.infolist() if item.filename.endswith("/data.pkl"))
        if index.file_size > _LONGEST_PICKLE:
            return Contents("has over 256 MiB beside its tensors, and was not checked")
        contents, storages = _scan(io.BytesIO(archive.read(index)))
        if not check_tensors:
            return contents
        for key, storage in storages.items():
            with archive.open(f"{index.filename[: -len('.pkl')]}/{key}") as data:
                if not _is_finite(iter(lambda: data.read(_CHUNK), b""), storage):
                    return contents._replace(flaw=f"{NOT_FINITE} {storage.name}")
    return contents


def _read_old(file: IO[bytes], check_tensors: bool) -> Contents:
    """Three pickles on the format, the content, the storages' order, and each with its length."""
    file.seek(0)
    for _ in range(3):
        list(_values(file))
    contents, storages = _scan(file)
    if not check_tensors:
        return contents
    for key in [value for value in _values(file) if isinstance(value, str)]:
        storage = storages[key]
        size = int.from_bytes(_read_exactly(file, 8), "little") * _SIZES.get(storage.kind, 1)
        chunks = (_read_exactly(file, min(_CHUNK, size - at)) for at in range(0, size, _CHUNK))
        if not _is_finite(chunks, storage):
            return contents._replace(flaw=f"{NOT_FINITE} {storage.name}")
    return contents


def _read_exactly(file: IO[bytes], size: int) -> bytes:
    data = file.read(size)
    if len(data) < size:
        raise EOFError
    return data


def _values(pickle: IO[bytes]) -> Iterator[str | int]:
    """Return the strings, whole numbers and names of classes, in the order of their use."""
    memo: dict[object, object] = {}
    held: list[str | int] = []  # from protocol 4, the last two may turn out to be a class's name
    value: object = None
    for instruction, argument, _ in pickletools.genops(pickle):
        name = instruction.name
        if name.endswith("PUT") or name == "MEMOIZE":
            memo[len(memo) if argument is None else argument] = value
            continue
        value = memo.get(argument) if name.endswith("GET") else argument
        if name == "STACK_GLOBAL":
            value, held = " ".join(map(str, held)), []
        if isinstance(value, (str, int)) and name not in ("PROTO", "FRAME"):
            held.append(value)
        if len(held) > 2:
            yield held.pop(0)
    yield from held


def _scan(pickle: IO[bytes]) -> tuple[Contents, dict[str, _Storage]]:
    """A tensor is stored as its name, functions, "storage", a class, and a key."""
    facts: dict[object, str | int] = {}
    storages: dict[str, _Storage] = {}
    recent: list[str | int | None] = [None] * 4
    has_optimizer = False
    for value in _values(pickle):
        if isinstance(value, str) and value.startswith(_TENSOR_FUNCTIONS):
            continue
        name, mark, kind, before = recent
        recent = [*recent[1:], value]
        if before in _KEYS:
            facts.setdefault(before, value)
        has_optimizer = has_optimizer or value == "param_groups"
        if mark == "storage" and str(kind).endswith("Storage"):
            kind = str(kind).rpartition(" ")[2][: -len("Storage")]
            storages.setdefault(str(before), _Storage(str(name), kind))
    step = next((n for n in map(facts.get, ("iter", "iterations")) if isinstance(n, int)), None)
    experiment = str(facts.get("experiment_name", ""))
    return Contents("", step, _time(str(facts.get("time"))), experiment, has_optimizer), storages


def _time(text: str) -> datetime | None:
    for form in ("%Y%m%d_%H%M%S", "%a %b %d %H:%M:%S %Y"):  # MMEngine's and MMCV's
        with suppress(ValueError):
            return datetime.strptime(text, form)
    return None


def _is_finite(chunks: Iterator[bytes], storage: _Storage) -> bool:
    """A float is NaN or infinite if all its exponent's bits are set."""
    is_judged = storage.kind in _FLOATS and _LEARNED.search(storage.name)
    size, high, low = _FLOATS.get(storage.kind, (1, 0, 0))
    has_high = bytes(byte & high == high for byte in range(256))
    for chunk in chunks:
        flags = chunk[size - 1 :: size].translate(has_high) if is_judged else b""
        at = flags.find(1)
        while at >= 0:
            if chunk[at * size + size - 2] & low == low:
                return False
            at = flags.find(1, at + 1)
    return True
