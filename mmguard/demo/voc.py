"""Find the splits and classes of a VOC-format folder. MMDetection's own loader reads the rest."""

from __future__ import annotations

import codecs
import math
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from mmguard.findings import GuardError, counted

_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class VocFolder(NamedTuple):
    root: Path
    classes: list[str]
    train: list[str]
    val: list[str]
    val_source: str


def read_voc_folder(root: Path) -> VocFolder:
    """Read the folder, and refuse what MMDetection's loader would fail on without naming it."""
    root = root.absolute()
    for folder in ("Annotations", "JPEGImages"):
        if not (root / folder).is_dir():
            raise GuardError(
                f"{root / folder} is not a folder. A VOC-format folder holds Annotations/NAME.xml, "
                "JPEGImages/NAME.jpg and, if you like, ImageSets/Main/train.txt and val.txt."
            )
    train, val, val_source = _splits(root)
    if not any((root / "JPEGImages" / f"{name}.jpg").exists() for name in train):
        raise GuardError(
            f"{root / 'JPEGImages' / train[0]}.jpg is missing, and so are all other images. "
            "MMDetection's VOC loader reads only files that end in .jpg."
        )
    names = {label for name in train + val for label in _labels(root / f"Annotations/{name}.xml")}
    if not names:
        raise GuardError(f"the annotations in {root / 'Annotations'} hold no <object>.")
    return VocFolder(root, sorted(names), train, val, val_source)


def _splits(root: Path) -> tuple[list[str], list[str], str]:
    lists = {
        split: _names(path)
        for split in ("train", "trainval", "val", "test")
        if (path := root / f"ImageSets/Main/{split}.txt").is_file()
    }
    for train, val in (("train", "val"), ("trainval", "test"), ("train", "test")):
        if lists.get(train) and lists.get(val):
            return lists[train], lists[val], f"the {counted(len(lists[val]), 'image')} of {val}.txt"
    files = (path for path in (root / "Annotations").glob("*.xml") if path.name[0] != ".")
    names = lists.get("train") or lists.get("trainval") or sorted(path.stem for path in files)
    if len(names) < 2:
        raise GuardError(f"{root} has {counted(len(names), 'annotation')}; the demo needs 2.")
    held_out = names[::5]
    rest = [name for place, name in enumerate(names) if place % 5]
    return rest, held_out, f"every fifth image ({len(held_out):,}), held out"


def _names(path: Path) -> list[str]:
    data = path.read_bytes()
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise GuardError(f"{path} is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
    return [line.strip() for line in text.splitlines() if line.strip()]


def _labels(path: Path) -> list[str]:
    try:
        root = ElementTree.parse(path).getroot()
    except FileNotFoundError:
        raise GuardError(f"{path} is missing, though ImageSets/Main lists it.") from None
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise GuardError(f"{path} cannot be read as XML: {error}. Is it saved as UTF-8?") from None
    if root.find("size") is None:
        raise GuardError(f"{path} has no <size>, which MMDetection's VOC loader needs.")
    for key in ("size/width", "size/height"):
        _require_number(root, key, int, f"{path}")
    labels = []
    for number, item in enumerate(root.findall("object"), 1):
        where = f"{path}, object {number}"
        for corner in _CORNERS:
            _require_number(item, f"bndbox/{corner}", float, where)
        if item.find("difficult") is not None:
            _require_number(item, "difficult", int, where)
        label = item.findtext("name") or ""
        if not label or label != label.strip():
            raise GuardError(f"{where}: <name> is {label!r}; expected a name with no space around.")
        labels.append(label)
    return labels


def _require_number(element: ElementTree.Element, key: str, kind: type, where: str) -> None:
    text = element.findtext(key)
    try:
        if math.isfinite(kind(text)):
            return
    except (TypeError, ValueError, OverflowError):
        pass
    expected = "a whole number" if kind is int else "a number such as 12 or 12.5"
    found = "missing" if text is None else repr(text)
    raise GuardError(f"{where}: <{key}> is {found}; MMDetection's VOC loader needs {expected}.")
