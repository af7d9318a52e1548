"""Find the splits and classes of a VOC-format folder. MMDetection's own loader reads the rest."""

from __future__ import annotations

import json
from pathlib import Path
from typing import NamedTuple

from mmguard.data.voc import read_class_names
from mmguard.findings import GuardError, counted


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
    names, faults = read_class_names(f"{root}/Annotations/{name}.xml" for name in train + val)
    if faults:
        raise GuardError(faults[0])
    if not names:
        raise GuardError(f"the annotations in {root / 'Annotations'} hold no <object>.")
    return VocFolder(root, sorted(names), train, val, val_source)


def _splits(root: Path) -> tuple[list[str], list[str], str]:
    paths = (root / f"ImageSets/Main/{split}.txt" for split in ("train", "trainval", "val", "test"))
    lists = {path.stem: _names(path) for path in paths if path.is_file()}
    for train, val in (("train", "val"), ("trainval", "test"), ("train", "test")):
        if lists.get(train) and lists.get(val):
            return lists[train], lists[val], f"the {counted(len(lists[val]), 'image')} of {val}.txt"
    files = (path for path in (root / "Annotations").glob("*.xml") if path.name[0] != ".")
    names = lists.get("train") or lists.get("trainval") or sorted(path.stem for path in files)
    if len(names) < 2:
        raise GuardError(f"{root} has {counted(len(names), 'annotation')}; the demo needs 2.")
    held_out = names[::5]
    rest = [name for index, name in enumerate(names) if index % 5]
    return rest, held_out, f"every fifth image ({len(held_out):,}), held out"


def _names(path: Path) -> list[str]:
    """The demo writes its own lists for the loader, so it can take what Windows saves."""
    data = path.read_bytes()
    lines = data.decode(json.detect_encoding(data), "replace").splitlines()
    return [line.strip() for line in lines if line.strip()]
