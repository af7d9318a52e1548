"""Twenty-seven ordinary mistakes and eight variants. Stock MMDetection names four of them."""

import codecs
import math

import cv2
import numpy as np
import pytest
from PIL import Image

from mmguard.demo.drawn import CLASSES
from tests.check import loaders
from tests.support.common import V2

pytestmark = pytest.mark.onedl
ERROR, WARNING = "error", "warning"
MISTAKES = []


def mistake(name, *expected, says, quick=True):
    """``expected`` is all that may be found. ``says`` must be in the text of the first."""

    def register(make):
        MISTAKES.append(pytest.param(make, list(expected), says, quick, id=name))

    return register


def rewrite(project, convert):
    for box in project.boxes:
        box["bbox"] = convert(*box["bbox"])


@mistake("1 too few classes", (ERROR, "num-classes"), says="model.bbox_head.num_classes is 2")
def _(p):
    p.set_all("num_classes", 2)


@mistake("2 labels from 1", (ERROR, "label-range"), says="probably count from 1")
def _(p):
    p.use_voc()
    p.train["type"] = loaders.FromOneDataset.__name__


@mistake(
    "3 misspelled", (ERROR, "class-names"), says="'sqare' is not there. Did you mean 'square'?"
)
def _(p):
    p.set_classes(("disc", "sqare", "triangle"))


@mistake(
    "4 other case",
    *[(ERROR, "class-names"), (ERROR, "data-empty"), (ERROR, "data-empty")],
    says="classes=('disc', 'square', 'triangle')",
)
def _(p):
    p.set_classes(tuple(name.title() for name in CLASSES))


@mistake(
    "5 no class list",
    *[(ERROR, "class-names"), (ERROR, "data-empty"), (ERROR, "data-empty")],
    says="uses the default list of CocoDataset",
)
def _(p):
    p.set_classes(None)


@mistake("6 no comma", (ERROR, "class-list"), says="classes=('disc',)")
def _(p):
    p.set_classes("disc")
    p.set_all("num_classes", 1)


@mistake("7 category ids from 0, which is harmless", says="")
def _(p):
    assert p.content["categories"][0]["id"] == 0


@mistake("8 no area", (WARNING, "box-degenerate"), says="annotation 4 (")
def _(p):
    p.boxes[3]["bbox"][2:] = 0, 0


@mistake("9 negative width", (WARNING, "box-inverted"), says="its width is negative")
def _(p):
    p.boxes[3]["bbox"][2] = -20


@mistake("10 NaN in a box", (WARNING, "box-nonfinite"), says="2 boxes not finite")
def _(p):
    p.boxes[3]["bbox"][0] = p.boxes[5]["bbox"][2] = math.nan


@mistake("11 corners as sizes", (ERROR, "box-format"), says="[x1, y1, x2 - x1, y2 - y1]")
def _(p):
    rewrite(p, lambda x, y, w, h: [x, y, x + w, y + h])


@mistake(
    "12 fractions",
    *[(ERROR, "box-format"), (ERROR, "data-empty")],
    says="Multiply by the image's width and height",
)
def _(p):
    rewrite(p, lambda x, y, w, h: [x / 128, y / 96, w / 128, h / 96])


@mistake("13 outside", *[(WARNING, "box-outside")] * 2, says="2% of it is in the image")
def _(p):
    p.boxes[3]["bbox"], p.boxes[5]["bbox"] = [200, 10, 20, 20], [127.5, 10, 25, 20]


@mistake("14 EXIF", (ERROR, "image-rotated"), says="loads as 96 x 128, but is annot", quick=False)
def _(p):
    exif = Image.Exif()
    exif[0x0112] = 6
    for number in range(12):
        Image.open(p.image(number)).save(p.image(number), exif=exif)


@mistake(
    "15 missing image", (ERROR, "pipeline-error"), says="train_005.jpg is missing", quick=False
)
def _(p):
    p.image(5).unlink()


def loads_half_a_jpeg():
    """OpenCV 4.10 does. Later releases may refuse, so that it is as bad as a missing file."""
    data = cv2.imencode(".jpg", np.random.default_rng(0).integers(0, 255, (64, 64), np.uint8))[1]
    return cv2.imdecode(data[: len(data) // 2], cv2.IMREAD_COLOR) is not None


CUT_OFF = (WARNING, "image-truncated") if loads_half_a_jpeg() else (ERROR, "pipeline-error")


@mistake("16 half a JPEG", CUT_OFF, says="train_005.jpg is cut", quick=False)
def _(p):
    data = p.image(5).read_bytes()
    p.image(5).write_bytes(data[: len(data) // 2])


@mistake("17 duplicate ids", (ERROR, "id-duplicate"), says="id 2 is at indices [1] and [9]")
def _(p):
    p.boxes[9]["id"] = 2


@mistake("18 words as ids", (ERROR, "id-type"), says="annotation 'a1'")
def _(p):
    for box in p.boxes:
        box["id"] = f"a{box['id']}"


@mistake(
    "18 quoted references",
    *[(ERROR, "id-type"), (ERROR, "data-empty"), (ERROR, "data-empty")],
    says="has image_id '0', for 0",
)
def _(p):
    for box in p.boxes:
        box["image_id"] = str(box["image_id"])


@mistake("18 strings as image ids throughout, which is harmless", says="")
def _(p):
    for entry in p.content["images"]:
        entry["id"] = f"image {entry['id']}"
    for box in p.boxes:
        box["image_id"] = f"image {box['image_id']}"


@mistake("19 BOM", (ERROR, "file-encoding"), says="coco.json begins with a byte order mark")
def _(p):
    p.encode = lambda text: codecs.BOM_UTF8 + text.encode()


@mistake("20 two points", (ERROR, "mask-invalid"), says="has a polygon of 4 numbers")
def _(p):
    p.use_masks()
    p.boxes[3]["segmentation"] = [[1, 1, 20, 20]]


@mistake("21 std of 0", (ERROR, "std-zero"), says="std is [58, 0, 57]")
def _(p):
    p.set_all("std", [58, 0, 57])


@mistake("22 a NaN pixel", (WARNING, "input-nonfinite"), says="in 1 of its 36,864", quick=False)
def _(p):
    pixels = cv2.imread(str(p.image(5))).astype(np.float32)
    pixels[3, 4, 0] = math.nan
    cv2.imwrite(str(p.images / "depth.tiff"), pixels, [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    p.content["images"][5]["file_name"] = "depth.tiff"
    for dataset in (p.train, p.val):
        dataset["pipeline"][0]["color_type"] = "unchanged"


@mistake("23 rate times 100", (WARNING, "learning-rate"), says="of 0.5 is very high for SGD")
def _(p):
    p.optimizer["lr"] *= 100


# 24, a NaN in one gradient, exists only in a run. It is in test_hook.py.


@mistake("25 other head", (ERROR, "checkpoint-mismatch"), says="in the checkpoint, but [16,")
def _(p):
    p.set_all("num_classes", 5)
    checkpoint = p.checkpoint()
    p.set_all("num_classes", 3)
    return "--checkpoint", checkpoint


@mistake("26 NaN weights", (ERROR, "state-nonfinite"), says="first backbone.conv1.weight")
def _(p):
    return "--checkpoint", p.checkpoint(lambda w: w["backbone.conv1.weight"][0].fill_(math.nan))


@mistake("27 too many classes", (ERROR, "num-classes"), says="metric fails when an extra label")
def _(p):
    p.set_all("num_classes", 5)


@mistake("other order", (WARNING, "class-order"), says="label 0 is called 'triangle', but learns")
def _(p):
    p.set_classes(CLASSES[::-1])


@mistake("boxes from 0, categories from 1", (ERROR, "id-dangling"), says="have the wrong category")
def _(p):
    for category in p.content["categories"]:
        category["id"] += 1


@mistake("two classes too few", (ERROR, "num-classes"), says="Set num_classes=3")
def _(p):
    p.set_all("num_classes", 1)


@mistake("one too few, in one head", (ERROR, "num-classes"), says="mask_head.num_classes is 2")
def _(p):
    p.use_masks()
    p.config["model"]["roi_head"]["mask_head"]["num_classes"] = 2


@mistake("COCO's list and count", (ERROR, "class-names"), says="Set num_classes=3 in the model")
def _(p):
    p.set_classes(None)
    p.set_all("num_classes", 80)
    for category, name in zip(p.content["categories"], ("cat", "dog", "bird")):
        category["name"] = name


@mistake(
    "sides swapped",
    *[(ERROR, "image-size"), (WARNING, "box-outside"), ("note", "box-outside")],
    says="Width and height are swapped",
    quick=False,
)
def _(p):
    p.boxes[1]["bbox"] = [100, 10, 20, 20]
    for entry in p.content["images"]:
        entry.update(width=96, height=128)


@mistake("no bytes", (ERROR, "pipeline-error"), says="train_005.jpg has 0 bytes", quick=False)
def _(p):
    p.image(5).write_bytes(b"")


@mistake("no polygon", (ERROR, "mask-invalid"), says="train_001.jpg has no segmentation")
def _(p):
    p.use_masks()
    p.boxes[3]["segmentation"] = []


@pytest.mark.parametrize("make, expected, says, quick", MISTAKES)
def test_mistake(project, make, expected, says, quick):
    result = project.check(*make(project) or (), *["--quick"] * quick)
    assert result.found == expected
    assert result.status == any(severity == ERROR for severity, _ in expected)
    assert not expected or says in result.text(expected[0][1])


@pytest.mark.parametrize("masks", [False] if V2 else [False, True])
def test_a_correct_set_up_passes_every_stage(project, masks):
    if masks:
        project.use_masks()
    result = project.check("--strict", "--checkpoint", project.checkpoint())
    assert (result.status, result.findings) == (0, [])
    beginnings = [
        "Looked at 12 data files.",
        f"Loaded {project.root}/weights.pth into the model.",
        "Ran 2 train samples through the model.",
        f"Ran {'1 val sample' if V2 else '2 val samples'} through the model.",
        "In train, the network gets values from -2.1",
        "A perfect model scores",
        "Took 2 optimizer steps.",
        "The typical box is 35 px after augmentation",
        "Ignored 1 finding: val-is-train.",
    ]
    steps = result.report["steps"]
    assert len(steps) == len(beginnings) and all(map(str.startswith, steps, beginnings)), steps
