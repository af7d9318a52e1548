"""Edited copies of a picture, and different pictures that look alike."""

from xml.etree import ElementTree

import cv2
import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from mmguard.data.probes import probe
from mmguard.data.same_pictures import Photo
from mmguard.data.source import Loading
from mmguard.targets.boxes import BoxFormat, corners


def _cropped(image, *shares):
    return image.crop(tuple(np.multiply(shares, image.size * 2).astype(int)))


def _watermarked(image):
    pixels, scale = np.array(image), image.width / 640
    place = int(0.55 * image.width), int(0.93 * image.height)
    cv2.putText(pixels, "(c) example", place, 0, 1.3 * scale, (255, 255, 255), round(3 * scale))
    return Image.fromarray(pixels)


EDITS = {
    "re-encoded": lambda image: image,
    "half size": lambda image: image.resize((image.width // 2, image.height // 2)),
    "stretched": lambda image: image.resize((416, 416)),
    "brighter": lambda image: ImageEnhance.Brightness(image).enhance(1.2),
    "darker": lambda image: ImageEnhance.Brightness(image).enhance(0.6),
    "grey": lambda image: image.convert("L"),
    "cropped by 5%": lambda image: _cropped(image, 0.05, 0.05, 0.95, 0.95),
    "cropped by 10% on two sides": lambda image: _cropped(image, 0.1, 0, 1, 0.9),
    "shifted by 3%": lambda image: _cropped(image, -0.03, -0.03, 0.97, 0.97),
    "watermarked": _watermarked,
    "mirrored": ImageOps.mirror,
    "turned": lambda image: image.rotate(90, expand=True),
}


def photo(path, boxes=()):
    outlines = corners(np.reshape(boxes, (-1, 4)).astype(float), BoxFormat.XYXY)
    return Photo(str(path), probe(str(path), Loading("cv2")).thumbnail, lambda: outlines)


def voc_photos(root, split):
    photos = []
    for name in (root / "ImageSets/Main" / f"{split}.txt").read_text().split():
        boxes = ElementTree.parse(root / "Annotations" / f"{name}.xml").iter("bndbox")
        rows = [[float(b.findtext(k)) for k in ("xmin", "ymin", "xmax", "ymax")] for b in boxes]
        photos.append(photo(root / "JPEGImages" / f"{name}.jpg", rows))
    return photos


def edited(original, edit, path):
    """The copy has no boxes, so only those of the original help."""
    with Image.open(original.path) as image:
        EDITS[edit](image).save(path, quality=30 if edit == "re-encoded" else 75)
    return photo(path)


def scenery(seed, size=(640, 480)):
    """Return pixels with detail at every scale, as a photograph has."""
    chance = np.random.default_rng(seed)
    layers = (chance.normal(0, 22, (side, side, 3)).astype(np.float32) for side in (4, 12, 40, 120))
    return 120 + sum(cv2.resize(layer, size, interpolation=cv2.INTER_CUBIC) for layer in layers)


def saved(path, pixels, boxes=()):
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return photo(path, boxes)


def _fixed_camera(path, seed, gain=1.0):
    """One object of 10 to 60 pixels, in front of the same scene."""
    chance = np.random.default_rng(seed)
    pixels, (x, y), side = scenery(0), chance.integers(0, 400, 2), chance.integers(10, 60)
    pixels[y : y + side, x : x + side] = chance.integers(0, 256, 3)
    noise = chance.normal(0, 2, (480, 640, 1))
    return saved(path, gain * pixels + noise, [x, y, x + side, y + side])


def _thin_object(path, seed):
    """Most of its box is the scene."""
    pixels, (x, y) = scenery(0), np.random.default_rng(seed).integers(0, 350, 2).tolist()
    cv2.line(pixels, (x, y), (x + 90, y + 90), (250, 250, 250), 3)
    return saved(path, pixels, [x, y, x + 90, y + 90])


def _document(path, seed):
    """The same head and the same lines, with other words."""
    chance, pixels = np.random.default_rng(seed), np.full((800, 600, 3), 250, np.uint8)
    cv2.putText(pixels, "INVOICE", (40, 80), 0, 2, (0, 0, 0), 5)
    cv2.rectangle(pixels, (30, 120), (570, 760), (0, 0, 0), 2)
    for y in range(150, 750, 24):
        words = "".join(chance.choice(list("abcdeghknopqsu  "), 52))
        cv2.putText(pixels, words, (40, y), 0, 0.5, (0, 0, 0))
    return saved(path, pixels, [[30, 20, 300, 100], [30, 120, 570, 760]])


def _blank(path, seed):
    """A lens cap or an empty sky: the same shading, and the sensor's noise."""
    chance = np.random.default_rng(seed)
    shading = np.linspace(0, 12, 320)[:, None] + chance.integers(0, 240)
    return saved(path, shading + chance.normal(0, seed % 3, (240, 320, 3)))


LOOK_ALIKES = {
    "fixed camera": _fixed_camera,
    "fixed camera at night": lambda path, seed: _fixed_camera(path, seed, 0.15),
    "fixed camera, thin objects": _thin_object,
    "documents": _document,
    "blank": _blank,
}
