"""Every case of a finding, the findings on single annotations, and both on real datasets."""

import copy
import json
import random
import re
import shutil
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from mmguard.data import same_pictures
from mmguard.demo.drawn import add_box
from tests.check.helpers import NOTE, WARNING
from tests.support.fixed import Fixed
from tests.support.pictures import scenery
from tests.support.projects import coco_set, voc_set

CELLS = ("RBC", "WBC", "Platelets")


def cases(result, code=None):
    found = (item for item in result.findings if item["severity"] != NOTE)
    return [case for item in found if code in (None, item["code"]) for case in item["cases"]]


def as_coco(bccd, split):
    images, boxes = [], []
    for number, stem in enumerate((bccd / f"ImageSets/Main/{split}.txt").read_text().split()):
        images.append(dict(id=number, file_name=f"{stem}.jpg", width=640, height=480))
        for item in ElementTree.parse(bccd / f"Annotations/{stem}.xml").findall("object"):
            x, y, r, b = (int(corner.text) - 1 for corner in item.find("bndbox"))
            if r > x:
                box = dict(bbox=[x, y, r - x, b - y], area=(r - x) * (b - y), iscrowd=0)
                kind = CELLS.index(item.findtext("name"))
                boxes.append(dict(box, id=len(boxes) + 1, image_id=number, category_id=kind))
    categories = [dict(id=number, name=name) for number, name in enumerate(CELLS)]
    return dict(images=images, annotations=boxes, categories=categories)


def test_forty_faults_in_bccd_are_all_listed_and_fixed(project, bccd):
    truth = as_coco(bccd, "train")
    project.content, chance = copy.deepcopy(truth), random.Random(0)
    project.use(coco_set(project.file, bccd / "JPEGImages", CELLS))
    assert cases(project.check("--quick")) == []
    boxes, planted, kept = project.content["annotations"], {}, []
    for number, box in enumerate(chance.sample(boxes, 40)):
        x, y, w, h = box["bbox"]
        if number % 5 == 4:
            boxes.append(dict(box, id=9000 + number))
            box = boxes[-1]
        else:
            box["bbox"] = [[x + w, y, -w, h], [x, y, 0, h], [x + 700, y, w, h], []][number % 5]
        planted[box["id"]] = box["image_id"]
        kept += [box["id"]] * (number % 5 == 0)
    found = cases(project.check("--quick"))
    assert {case["annotation_id"]: case["image_id"] for case in found} == planted
    assert {case["annotation_file"] for case in found} == {str(project.file)}

    fixed = Fixed(project)
    assert cases(fixed.result) == []
    lost = set(planted) - set(kept)
    expected = [box for box in truth["annotations"] if box["id"] not in lost]
    assert fixed.copy("train") == dict(truth, annotations=expected)


def test_bccd_loses_its_two_flat_boxes_and_nothing_else(project, bccd):
    project.use(voc_set(bccd, "train", CELLS), voc_set(bccd, "val", CELLS))
    project.ignore = []
    before = project.check("--quick")
    assert {code for severity, code in before.found if severity != NOTE} == {"box-degenerate"}
    fixed = Fixed(project, "--quick")
    assert fixed.result.status == 0
    assert [(item["action"], item["image_id"]) for item in fixed.changes] == [
        ("drop", "BloodImage_00343"),
        ("drop", "BloodImage_00338"),
    ]


def test_a_roboflow_export(project, exports):
    train, val = (exports / f"roboflow-chess/{name}.json" for name in ("train", "valid"))
    project.use(coco_set(train, project.images, None), coco_set(val, project.images, None))
    project.set_classes(None)
    fixed = Fixed(project, "--quick")
    assert fixed.result.status == 0 and fixed.status("--quick") == 0
    dropped = [(c["reason"], c["annotation_id"]) for c in fixed.changes if c["action"] == "drop"]
    assert dropped == [("exact duplicate", 1325)]
    assert len(fixed.copy("val")["annotations"]) == len(json.loads(val.read_text())["annotations"])


def test_a_duplicate_is_one_in_all_that_counts(project):
    project.boxes += [
        dict(project.boxes[0], id=90),
        dict(project.boxes[1], id=91, category_id=(project.boxes[1]["category_id"] + 1) % 3),
        dict(project.boxes[2], id=92, image_id=5),
        dict(project.boxes[3], id=93, segmentation=[project.boxes[3]["segmentation"][0][:6]]),
    ]
    result = project.check("--quick")
    assert result.found == [(WARNING, "box-duplicate")]
    assert {case["annotation_id"] for case in cases(result)} == {90}
    assert "repeats annotation 1" in result.text("box-duplicate")


def test_a_case_in_voc_has_its_xml_file_and_its_number(project):
    project.use_voc()
    for _ in range(6):
        add_box(project.root, "train_004", "disc", (9, 9, 40, 40))
    result = project.check("--quick")
    assert "And 2 more" in result.text("box-duplicate")
    assert [(c["annotation_file"], c["annotation_id"], c["file"]) for c in cases(result)] == [
        (str(project.root / "Annotations/train_004.xml"), number, str(project.image(4)))
        for number in range(4, 9)
    ]


@pytest.mark.parametrize(
    "box, area, says",
    [
        ([80, 50, 115, 85], 9775, "probably in x1, y1, x2, y2"),  # far too large as it is read
        ([9, 9, 44, 44], 35 * 35, "probably in x1, y1, x2, y2"),  # its area tells
        ([0.5, 0.5, 0.2, 0.3], 0.06, "probably in fractions"),
        ([80, 50, 35, 35], 35 * 35, ""),
        ([110, 70, 35, 35], 35 * 35, ""),  # an object that goes on beyond the border
        ([9, 9, 100, 80], 100 * 80, ""),  # a large one
    ],
)
def test_one_box_in_another_format(project, box, area, says):
    project.boxes.append(dict(project.boxes[0], id=90, bbox=box, area=area, segmentation=[]))
    result = project.check("--quick")
    assert {case["annotation_id"] for case in cases(result)} == ({90} if says else set())
    assert says in result.text("box-format")


@pytest.mark.parametrize("how", ["itself", "copy", "namesake"])
def test_an_image_in_train_and_in_val(recipe, how):
    recipe.use_voc()
    recipe.ignore = []
    with (recipe.root / "ImageSets/Main/val.txt").open("a") as names:
        names.write("train_003\n" * (how == "itself"))
    if how == "copy":
        shutil.copy(recipe.image(3), recipe.images / "val_001.jpg")
    if how == "namesake":  # another picture under the same name, in another folder
        other = shutil.copytree(recipe.root, recipe.root.with_name("val"))
        for folder, ending in ("JPEGImages", "jpg"), ("Annotations", "xml"):
            shutil.copy(
                other / folder / f"val_000.{ending}", other / folder / f"train_003.{ending}"
            )
        (other / "ImageSets/Main/val.txt").write_text("train_003\nval_001\n")
        recipe.val.update(voc_set(other, "val"), type=recipe.val["type"])
    result = recipe.check()
    assert result.found == [(WARNING, "val-is-train")] * (how != "namesake")
    expected = dict(itself=["train_003"], copy=["val_001"], namesake=[])[how]
    assert [Path(case["file"]).stem for case in cases(result)] == expected
    assert ("is a copy of" in result.text("val-is-train")) == (how == "copy")


def test_a_resized_copy_is_shown_beside_its_original(recipe, tmp_path):
    recipe.use_voc()
    recipe.ignore = []
    copy, page = recipe.images / "val_001.jpg", tmp_path / "page.html"
    with Image.open(recipe.image(3)) as image:
        image.resize((64, 48)).resize(image.size).save(copy, quality=60)
    assert not recipe.check("--quick").found
    result = recipe.check("--html", str(page))
    assert result.found == [(WARNING, "val-is-train")]
    assert "images both in train and in " in result.text("val-is-train")
    assert f"shows the same picture as {recipe.image(3)}" in result.text("val-is-train")
    assert result.report["findings"][0]["pairs"] == [
        dict(val=str(copy), train=str(recipe.image(3)))
    ]
    captions = re.findall(r"<b>(\w+)</b> <code title=[^>]*>(\S+)</code>", page.read_text())
    assert captions == [("val", "val_001.jpg"), ("train", "train_003.jpg")]


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_fixed_camera_with_other_objects_is_no_overlap(recipe, orientation):
    recipe.use_voc()
    recipe.ignore, exif = [], Image.Exif()
    exif[0x0112] = orientation
    for name, left in ("train_003", 10), ("val_001", 30):
        pixels = scenery(0, (128, 96)).clip(0, 255).astype("uint8")
        pixels[10:18, left : left + 8] = 255
        image = Image.fromarray(pixels).rotate(90 if orientation == 6 else 0, expand=True)
        image.save(recipe.images / f"{name}.jpg", exif=exif.tobytes())
        size = "<size><width>128</width><height>96</height></size>"
        (recipe.root / f"Annotations/{name}.xml").write_text(f"<annotation>{size}</annotation>")
        add_box(recipe.root, name, "square", (left + 1, 11, left + 9, 19))
    assert not recipe.check().text("val-is-train")


def test_the_hook_compares_no_pictures(recipe, monkeypatch):
    compared = []
    monkeypatch.setattr(same_pictures, "find_same", lambda *given: compared.append(given) or {})
    recipe.hooks = [dict(type="NanGuardHook")]
    assert "is also in" in recipe.launch().train().said("val-is-train") and not compared
    recipe.check()
    assert len(compared) == 1
