"""Files as people save them, broken ones, and the limits."""

import codecs
import json
import os

import numpy as np
import pytest
from PIL import Image

from mmguard.data import coco as reader
from mmguard.data import text, voc
from mmguard.demo.drawn import add_box
from tests.data.test_readers import xml
from tests.support.common import V2
from tests.support.projects import SETUP, coco_set, voc_set


def loader_fails(project):
    config = SETUP.activate(SETUP.read_config(str(project.save())))
    try:
        SETUP.build_dataset(SETUP.dialect.datasets(config)["train"], "train")[0]
    except Exception:
        return True
    return False


def edit(path, old, new, encoding="utf-8"):
    content = path.read_text()
    assert old in content
    path.write_bytes(content.replace(old, new, 1).encode(encoding))


@pytest.mark.parametrize(
    "encoding, says",
    [("utf-16", "is saved as UTF-16"), ("gbk", "is not UTF-8 at line 1, byte 11"), ("utf-8", "")],
)
def test_coco_in_another_encoding_is_named_and_checked_once_that_is_fixed(project, encoding, says):
    project.boxes[0]["bbox"][2] = 0
    project.encode = lambda text: ('{"info": " 数据",' + text[1:]).encode(encoding)
    result = project.check("--quick")
    assert result.found == [("error", "file-encoding") if says else ("warning", "box-degenerate")]
    assert says in result.text("file-encoding") and loader_fails(project) == bool(says)
    assert ("Save it as UTF-8" in result.text("file-encoding")) == bool(says)
    encoding = "utf-8"
    assert project.check("--quick").found == [("warning", "box-degenerate")]


@pytest.mark.parametrize("encoding", ["ascii", "UTF-8"])
def test_the_fix_names_a_locale_that_is_not_utf_8(project, encoding, monkeypatch):
    monkeypatch.setattr("locale.getpreferredencoding", lambda do_setlocale=True: encoding)
    project.encode = lambda text: ('{"info": "数据",' + text[1:]).encode("gbk")
    fix = project.check("--quick").text("file-encoding")
    assert ("PYTHONUTF8=1" in fix) == (encoding == "ascii")


@pytest.mark.parametrize(
    "data, says",
    [
        (b"", "is empty"),
        (b'{"images": [\n{"id": 1', "is cut off at line 2, column 9"),
        (b'{"images": [],\r\n}', "is not JSON at line 2, column 1"),
        (
            b'{"file_name": "C:\\images"}',
            'column 18, near `{"file_name": "C:\\images"}`: invalid \\escape',
        ),
        (b'[{"bbox": []}]', "holds a list, but COCO needs an object"),
        (b'{"frames": []}', "has no 'images', so it is not COCO. It has 'frames'"),
        (b'{"images": [{}, 3], "categories": []}', "has a number as images[1]"),
        (b"[" * 200_000, "is nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_coco_file_gives_its_name_and_the_place(project, data, says):
    project.encode = lambda text: data
    result = project.check()
    assert result.found == [("error", "file-unreadable")]
    assert result.findings[0]["files"] == [str(project.file)]
    assert says in result.text("file-unreadable")


@pytest.mark.parametrize(
    "section, key, value, says",
    [
        ("annotations", "area", None, "annotations[1] has no area"),
        ("annotations", "bbox", [], "annotations[1] has bbox []"),
        ("annotations", "bbox", ["1", "2", "30", "40"], "has bbox ['1', '2', '30', '40']"),
        ("images", "width", "128", "images[1] has width '128'"),
        ("images", "file_name", None, "images[1] has no file_name"),
    ],
)
def test_a_field_that_the_loader_fails_on(project, section, key, value, says):
    entry = project.content[section][1]
    entry.pop(key) if value is None else entry.update({key: value})
    result = project.check()
    assert result.found == [("error", "annotation-form")]
    assert says in result.text("annotation-form") and loader_fails(project)


def test_fields_that_only_the_metric_needs(project, monkeypatch):
    del project.boxes[2]["iscrowd"]
    monkeypatch.setattr(reader.metadata, "version", lambda name: "2.0.10")
    result = project.check()
    assert [finding["splits"] for finding in result.findings] == [["val", "test"]] * 2
    assert "annotations[2] has no iscrowd" in result.text("annotation-form")
    assert "has no 'info'" in result.text("annotation-form")


def test_a_quoted_zero_makes_a_crowd(project):
    project.boxes[2]["iscrowd"] = "0"
    assert "The loader reads it as 1" in project.check().text("annotation-form")


def test_an_accent_in_two_forms(project):
    project.content["categories"][0]["name"] = "cafe\u0301"
    project.set_classes(("caf\xe9", "square", "triangle"))
    assert r"'caf\xe9' is not there. Did you mean 'cafe\u0301'?" in project.check().text(
        "class-names"
    )


def test_ids(project):
    project.content["images"][3]["id"] = 2
    project.content["images"][11]["id"] = "last"
    result = project.check()
    assert result.found == [
        ("error", "id-type"),
        ("error", "id-duplicate"),
        ("warning", "id-dangling"),
    ]
    assert "It has both 10 and 'last'" in result.text("id-type")
    assert result.losses() == {
        "of an image that is not in the file": (0, 4),
        "with the id of a later image": (1, 0),
        "without a box of a listed class (filter_empty_gt)": (1, 0),
    }


def test_the_account_gives_each_loss_one_reason(project):
    project.boxes[0].update(iscrowd=1)
    project.boxes[1].update(ignore=1, area=0)
    project.boxes[2].update(area=0)
    project.boxes[3]["bbox"][3] = 0.5
    project.content["images"][11].update(height=30)
    for box in project.boxes[22:]:
        box["bbox"] = [1, 1, 9, 9]
    result = project.check("--quick")
    assert result.found == [("warning", "annotation-form")]
    assert result.losses() == {
        "marked 'ignore'": (0, 1),
        "less than a pixel wide or high": (0, 1),
        "with an 'area' of 0": (0, 1),
        "in an image under 32 pixels (min_size)": (1, 2),
        "crowds, which are only ignored": (0, 1),
    }
    left = [(entry["images_left"], entry["boxes_left"]) for entry in result.report["data"]]
    assert left == [(11, 18), (12, 20)]


@pytest.mark.parametrize("polygons", [True, False])
@pytest.mark.parametrize(
    "convert, says",
    [
        (lambda x, y, w, h: [x + w / 2, y + h / 2, w, h], "look like centre x, y, width, height"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "look like x1, y1, x2, y2"),
    ],
)
def test_other_conventions(project, polygons, convert, says):
    for box in project.boxes:
        box.update(bbox=convert(*box["bbox"]), segmentation=box["segmentation"] * polygons)
    assert says in project.check().text("box-format")


def test_sizes_given_as_vocs_corners(project):
    project.use_voc()
    for number in range(12):
        path = project.root / f"Annotations/train_{number:03}.xml"
        path.write_text(xml(128, 96, [("disc", (10 + 8 * number, 40, 20, 30), None)]))
    assert "look like x, y, width, height" in project.check().text("box-format")


def test_crowded_images(project):
    places = ([n % 40, n // 40, 20, 20] for n in range(1200))
    plain = dict(project.boxes[4], segmentation=[])
    project.boxes += [dict(plain, id=100 + n, bbox=box) for n, box in enumerate(places)]
    assert "train_002.jpg has 1,202" in project.check("--quick").text("image-crowded")
    project.config["model"]["train_cfg"]["assigner"]["gpu_assign_thr"] = 100
    assert project.check("--quick").found == []


@pytest.mark.parametrize(
    "mask, says",
    [
        ([1, 1, 9, 1, 9, 9], "has a flat list"),
        ([[1, 1, 9, 1, 9, 9, 4]], "has a polygon of 7 numbers"),
        ([[1, 1, 9, 1, 9, "9"]], "something other than numbers"),
        (dict(counts=[0, 9], size=[128, 96]), "a mask of size [128, 96], in an image of [96, 128]"),
    ],
)
def test_masks_count_only_where_they_are_used(project, mask, says):
    project.boxes[0]["segmentation"] = mask
    project.boxes[1]["segmentation"] = dict(counts=[0, 9], size=[96, 128])
    assert project.check("--quick").found == []
    project.use_masks()
    result = project.check("--quick")
    assert says in result.text("mask-invalid") and result.findings[0]["count"] == 1


GBK = '<?xml version="1.0" encoding="GBK"?><annotation><folder>数据</folder>'
LAUGHS = '<!DOCTYPE a [<!ENTITY a "ha"><!ENTITY b "&a;&a;&a;">]><annotation><folder>&b;</folder>'


@pytest.mark.parametrize(
    "old, new, encoding, code, says",
    [
        ("<annotation>", GBK, "gbk", "file-encoding", "train_000.xml is in GBK"),
        ("<annotation>", "<annotation><a>é</a>", "cp1252", "file-encoding", "line 1, byte 15"),
        ("</size>", "</sizes>", "utf-8", "file-unreadable", "mismatched tag: line 1, column"),
        ("128<", "128.0<", "utf-8", "annotation-form", "<width> is '128.0'"),
        ("</xmin>", ",5</xmin>", "utf-8", "annotation-form", "object 1: <xmin> is '"),
        ("</name>", "</name><difficult/>", "utf-8", "annotation-form", "<difficult> is ''"),
        ("</xmin>", ".5</xmin>", "utf-16", None, ""),
    ],
)
def test_voc_forms(project, old, new, encoding, code, says):
    project.use_voc()
    edit(project.root / "Annotations/train_000.xml", old, new, encoding)
    result = project.check("--quick")
    assert result.found == [("error", code)] * bool(code)
    assert says in result.text(code) and loader_fails(project) == bool(code)
    assert result.report["data"][0]["boxes_left"] == (22 if str(code).startswith("file-") else 24)


@pytest.mark.parametrize(
    "change, code, says",
    [
        (lambda data: codecs.BOM_UTF8 + data, "file-encoding", "begins with a byte order mark"),
        (lambda data: data + b"\n", "annotation-form", "line 13 is ''"),
        (lambda data: data.replace(b"\n", b".jpg\n"), "annotation-form", "for 'train_000'"),
        (lambda data: data.replace(b"\n", b" -1\n"), "annotation-form", "is 'train_000 -1'"),
        (lambda data: data.replace(b"tr", b"D:\\x\\tr"), "annotation-form", "for 'train_000'"),
        (lambda data: data.replace(b"\n", b"\r\n"), None, ""),
    ],
)
def test_lists_of_names(project, change, code, says):
    project.use_voc()
    listed = project.root / "ImageSets/Main/train.txt"
    listed.write_bytes(change(listed.read_bytes()))
    result = project.check("--quick")
    assert result.found == [("error", code)] * bool(code)
    assert says in result.text(code) and loader_fails(project) == bool(code)
    assert result.report["data"][0]["boxes_left"] == 24


def test_voc_names_and_boxes(project):
    project.use_voc()
    add_box(project.root, "train_001", "Disc ", (5, 5, 30, 30))
    add_box(project.root, "train_002", "left out on purpose", (5, 5, 30, 30))
    add_box(project.root, "train_003", "disc", (40, 30, 40, 30))
    result = project.check("--quick")
    assert result.found == [("warning", "class-names"), ("warning", "box-degenerate")]
    assert "is named 'Disc ', not 'disc'" in result.text("class-names")
    assert "The loader keeps such boxes" in result.text("box-degenerate")
    assert result.losses() == {"of a class that is not in the class list": (0, 2)}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_entities_are_refused(project, encoding):
    project.use_voc()
    edit(project.root / "Annotations/train_000.xml", "<annotation>", LAUGHS, encoding)
    assert "train_000.xml declares an entity" in project.check().text("file-unreadable")


def test_deep_xml_is_harmless(project):
    project.use_voc()
    deep = "<a>" * 50_000 + "</a>" * 50_000
    edit(project.root / "Annotations/train_000.xml", "<size>", f"{deep}<size>")
    assert project.check("--quick").found == []


def test_a_file_past_its_limit_is_not_read(project):
    huge = project.root / "huge.json"
    huge.touch()
    os.truncate(huge, text.MAX_JSON_BYTES + 1)  # sparse
    os.truncate(project.root / "Annotations/val_000.xml", voc.MAX_XML_BYTES + 1)
    project.use(coco_set(huge, project.images), voc_set(project.root, "val"))
    said = project.check().text("file-unreadable")
    huge.unlink()
    assert "huge.json has 17,179,869,185 bytes, and the limit is" in said
    assert "val_000.xml has 67,108,865 bytes, and the limit is" in said


@pytest.mark.parametrize(
    "name, fix",
    [
        ("..\\JPEGImages\\train_005.jpg", "Write / instead"),
        ("C:\\Users\\me\\train_005.jpg", "Remove the folders"),
        ("train_005.JPG", "There is 'train_005.jpg', but 'train_005.JPG' is needed"),
    ],
)
def test_an_image_that_is_elsewhere(project, name, fix):
    project.content["images"][5]["file_name"] = name
    assert fix in project.check().text("pipeline-error")


def test_a_wrong_image_folder(project):
    project.use(coco_set(project.file, project.root / "images"))
    result = project.check()
    assert (result.found, result.findings[0]["count"]) == ([("error", "pipeline-error")], 12)
    assert ("img_prefix" if V2 else "data_prefix") in result.findings[0]["fix"]


def test_images_in_other_forms(project):
    def turned(number, orientation):
        exif = Image.Exif()
        exif[0x0112] = orientation
        image = Image.open(project.image(number))
        (image.rotate(90, expand=True) if orientation == 6 else image).save(
            project.image(number), exif=exif
        )

    turned(0, 6)  # and annotated as it is shown, which is right
    turned(1, 3)
    Image.open(project.image(2)).save(project.image(2), "PNG")
    Image.open(project.image(3)).resize((64, 48)).save(project.image(3))
    project.image(4).write_text("<html>404</html>")
    project.image(5).rename(project.images / "苹果 é.jpg")
    project.content["images"][5]["file_name"] = "苹果 é.jpg"
    Image.open(project.image(6)).save(project.image(6), "PNG")
    os.truncate(project.image(6), 500)
    result = project.check()
    named = [
        (f["code"], [os.path.basename(file)[6:9] for file in f["files"]]) for f in result.findings
    ]
    assert named == [
        ("pipeline-error", ["004", "006"]),
        ("image-size", ["003"]),
        ("image-rotated", ["001"]),
    ]

    for dataset in (project.train, project.val):
        dataset["pipeline"][0]["color_type"] = "color_ignore_orientation"
    assert "train_000.jpg loads as 96 x 128" in project.check().text("image-size")


def test_the_roboflow_export(project, exports):
    folder = exports / "roboflow-chess"
    names = tuple(c["name"] for c in json.loads((folder / "train.json").read_text())["categories"])
    project.use(*(coco_set(folder / f"{split}.json", "", None) for split in ("train", "valid")))
    project.set_classes(None)
    assert f"classes={names[1:]}" in project.check("--quick").text("class-names")

    project.train.update(coco_set(folder / "train.json", "", names[2:]))
    project.val.update(coco_set(folder / "valid.json", "", names[2:]))
    project.set_all("num_classes", 12)
    result = project.check("--quick", "--strict")
    assert result.status == 0
    assert result.losses()["of a class that is not in the class list"] == (0, 1)  # the stray bishop


def test_the_cvat_export(project, exports):
    file = exports / "cvat/instances_default.json"
    names = tuple(category["name"] for category in json.loads(file.read_text())["categories"])
    project.use(coco_set(file, "", names))
    project.set_all("num_classes", len(names))
    assert "far from their own polygons" in project.check("--quick").text("box-format")

    project.content = json.loads(file.read_text())
    for box in project.content["annotations"]:
        x, y = np.reshape(box["segmentation"][0], (-1, 2)).T
        box.update(bbox=[x.min(), y.min(), np.ptp(x), np.ptp(y)], area=1)
    project.use(coco_set(project.file, "", names))
    assert project.check("--quick").found == []


def test_bccd(project, bccd):
    names = "RBC", "WBC", "Platelets"
    project.use(voc_set(bccd, "train", names), voc_set(bccd, "val", names))
    project.set_all("img_scale" if V2 else "scale", (640, 480))  # the same in both splits
    result = project.check("--quick" if V2 else "--strict")
    assert result.found == [("warning", "box-degenerate")] * 2
    files = [os.path.basename(file) for finding in result.findings for file in finding["files"]]
    assert files == ["BloodImage_00343.jpg", "BloodImage_00338.jpg"]
