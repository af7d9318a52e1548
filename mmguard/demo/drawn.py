"""A small VOC-format dataset of drawn shapes, and the faults to plant in it."""

from __future__ import annotations

import random
from pathlib import Path
from typing import Sequence
from xml.etree import ElementTree

from PIL import Image, ImageDraw

SIZE = (128, 96)
CLASSES = ("disc", "square", "triangle")
_COLOURS = ((220, 70, 60), (70, 200, 90), (80, 110, 230))


def draw_dataset(root: Path, train: int, val: int) -> None:
    """Write images named ``train_000`` and so on, with two shapes each."""
    chance = random.Random(0)
    for folder in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for split, count in (("train", train), ("val", val)):
        names = [f"{split}_{number:03}" for number in range(count)]
        (root / "ImageSets/Main" / f"{split}.txt").write_text("\n".join(names) + "\n")
        for name in names:
            _draw_image(root, name, chance)


def add_box(root: Path, name: str, label: str, box: Sequence[float]) -> None:
    """Add an object to an annotation. As in VOC, pixels count from 1."""
    path = root / "Annotations" / f"{name}.xml"
    tree = ElementTree.parse(path)
    item = ElementTree.SubElement(tree.getroot(), "object")
    ElementTree.SubElement(item, "name").text = label
    corners = ElementTree.SubElement(item, "bndbox")
    for key, value in zip(("xmin", "ymin", "xmax", "ymax"), box):
        ElementTree.SubElement(corners, key).text = str(value)
    tree.write(path)


def plant_faults(root: Path) -> list[str]:
    add_box(root, "train_007", "disc", (40, 30, 40, 30))
    add_box(root, "train_021", "square", (90, 20, 60, 50))
    (root / "JPEGImages/train_058.jpg").write_bytes(b"")
    return [
        "train_007: a box of zero area, as from an accidental click",
        "train_021: a box with left and right swapped",
        "train_058: an image file of 0 bytes, as from a failed copy",
    ]


def _draw_image(root: Path, name: str, chance: random.Random) -> None:
    width, height = SIZE
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    (root / "Annotations" / f"{name}.xml").write_text(f"<annotation>{size}</annotation>")
    image = Image.new("RGB", SIZE, tuple(chance.randrange(20, 70) for _ in "rgb"))
    pen = ImageDraw.Draw(image)
    for left in (0, width // 2):
        kind, w, h = chance.randrange(len(CLASSES)), chance.randint(24, 48), chance.randint(24, 48)
        x, y = left + chance.randrange(width // 2 - w), chance.randrange(height - h)
        if CLASSES[kind] == "triangle":
            pen.polygon([(x, y + h), (x + w, y + h), (x + w // 2, y)], _COLOURS[kind])
        else:
            draw = pen.ellipse if CLASSES[kind] == "disc" else pen.rectangle
            draw((x, y, x + w, y + h), _COLOURS[kind])
        add_box(root, name, CLASSES[kind], (x + 1, y + 1, x + w + 1, y + h + 1))
    image.save(root / "JPEGImages" / f"{name}.jpg", quality=90)
