"""Draw the tutorial's dataset into ./data, in COCO format, with three common mistakes."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

CATEGORIES = [dict(id=1, name="disc"), dict(id=2, name="square")]
COLOURS = {1: (220, 70, 60), 2: (70, 200, 90)}
rng = random.Random(0)


def draw_split(split, count):
    images, annotations = [], []
    for image_id in range(1, count + 1):
        image = Image.new("RGB", (128, 96), tuple(rng.randrange(20, 70) for _ in range(3)))
        pen = ImageDraw.Draw(image)
        for left in (0, 64):
            category, w, h = rng.randint(1, 2), rng.randint(28, 48), rng.randint(28, 48)
            x, y = left + rng.randrange(64 - w), rng.randrange(96 - h)
            draw = pen.ellipse if category == 1 else pen.rectangle
            draw((x, y, x + w, y + h), COLOURS[category])
            box = dict(bbox=[x, y, w, h], area=w * h, category_id=category, iscrowd=0)
            annotations.append(dict(box, id=len(annotations) + 1, image_id=image_id))
        name = f"{split}_{image_id:03}.jpg"
        image.save(f"data/images/{name}", quality=90)
        images.append(dict(id=image_id, file_name=name, width=128, height=96))
    return dict(images=images, annotations=annotations, categories=CATEGORIES)


Path("data/images").mkdir(parents=True)
train, val = draw_split("train", 96), draw_split("val", 24)

# An accidental click, a box that was dragged from right to left, and a failed copy.
train["annotations"][12].update(bbox=[40, 30, 0, 0], area=0)
x, y, w, h = train["annotations"][41]["bbox"]
train["annotations"][41].update(bbox=[x + w, y, -w, h])
Path("data/images/train_058.jpg").write_bytes(b"")

Path("data/train.json").write_text(json.dumps(train))
Path("data/val.json").write_text(json.dumps(val))
