"""Repairs of annotation files, against MMDetection's own loaders."""

import copy
import json
import math
import random
import shutil
import uuid
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from PIL import Image
from pycocotools.mask import encode

from mmguard.check.repair.folder import FixFolder
from mmguard.check.repair.log import Reason
from mmguard.check.runner import Needs
from mmguard.data.probes import ImageFiles
from mmguard.data.source import Form, Loading, Metric, Source
from mmguard.findings import Severity
from mmguard.integrations.mmdet.datasets import read_record
from tests.support.annotations import survey
from tests.support.projects import SETUP, coco_set, voc_set

NAMES, WIDTH, HEIGHT, IMAGES = ("disc", "square", "苹果"), 200, 120, 16
SEEDS = 120
LOADING = Loading("cv2")
FEW = settings(max_examples=30, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("repair")
    (root / "JPEGImages/day").mkdir(parents=True)
    for number in range(IMAGES):
        Image.new("RGB", (WIDTH, HEIGHT), (number * 9, 0, 0)).save(
            root / f"JPEGImages/{number}.jpg"
        )
    shutil.copy(root / "JPEGImages/0.jpg", root / "JPEGImages/day/a.jpg")
    (root / "JPEGImages/broken.jpg").write_text("<html>404</html>")
    SETUP.activate(SETUP.Config(dict(default_scope="mmdet")))
    return root


def sound(seed=0, polygons=False):
    """Each image has a box in its bottom right corner, which shows that it is wide."""
    chance, boxes = random.Random(seed), []
    for number in range(3 * IMAGES):
        w, h = chance.randint(20, 40) + 0.5, chance.randint(20, 40)
        x, y = (chance.randint(2, 150), chance.randint(2, 70)) if number % 3 else (155, 78)
        box = dict(id=number + 1, image_id=number // 3, category_id=number % 3 + 1, iscrowd=0)
        box.update(bbox=[x, y, w, h], area=w * h, attributes=dict(track=number))
        outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
        boxes.append(dict(box, segmentation=outline if polygons else []))
    return dict(
        info=dict(made_by="工具"),
        images=[
            dict(id=n, file_name=f"{n}.jpg", width=WIDTH, height=HEIGHT, camera="b")
            for n in range(IMAGES)
        ],
        annotations=boxes,
        categories=[dict(id=n, name=name, colour=n) for n, name in enumerate(NAMES, 1)],
    )


def repaired(source, quick=False, named=""):
    images = ImageFiles()

    def opener(table):
        return {} if quick else images.open(table, np.ones(len(table.files), bool))

    path = Path(source.image_root).parent / uuid.uuid4().hex
    with FixFolder(str(path), opener, [("", named)]) as folder:
        folder.repair([source], NAMES)
        for line in Path(folder.write_changes([])).read_text().splitlines():
            json.loads(line, parse_constant=pytest.fail)
    return folder.repairs[0] if folder.repairs else None


def coco_source(root, content, encoding="utf-8", masks=False):
    path = root / f"{uuid.uuid4().hex}.json"
    path.write_bytes(json.dumps(content, ensure_ascii=False).encode(encoding))
    more = dict(loading=LOADING, metric=Metric(True, True, masks))
    return Source("val", "", "", Form.COCO, str(path), NAMES, str(root / "JPEGImages"), **more)


def fix_coco(root, content, quick=False, named="", **more):
    done = repaired(coco_source(root, content, **more), quick, named)
    return json.loads(Path((done.copy or done.original).ann_file).read_text("utf-8")), done


def faults(source):
    review = survey(source, Needs.IMAGES)[1]
    return [item.code.value for item in review.findings if item.severity is not Severity.NOTE]


def loaded(dataset):
    dataset = SETUP.build_dataset(dict(dataset, pipeline=[]), "train")
    return [read_record(dataset, index)[1] for index in range(len(dataset))]


def each(entries, key, convert):
    for entry in entries:
        entry[key] = convert(entry[key])


def corners(x, y, w, h):
    return [x, y, x + w, y + h]


def centred(x, y, w, h):
    return [x + w / 2, y + h / 2, w, h]


def fractions(*numbers):
    return [value / side for value, side in zip(numbers, [WIDTH, HEIGHT] * len(numbers))]


def invert(box):
    x, y, w, h = box["bbox"]
    box.update(bbox=[x + w, y, -w, h], area=-w * h)


# Each of these can be undone exactly. They take an annotation and its image.
REPAIRABLE = [
    lambda box, image: invert(box),
    lambda box, image: box.update(bbox=list(map(str, box["bbox"]))),
    lambda box, image: box.update(bbox=str(box["bbox"])),
    lambda box, image: box.update(bbox=[box["bbox"]]),
    lambda box, image: box.update(image_id=str(box["image_id"])),
    lambda box, image: box.update(category_id=str(box["category_id"])),
    lambda box, image: box.update(iscrowd="0"),
    lambda box, image: box.update(area=0),
    lambda box, image: box.pop("area"),
    lambda box, image: box.pop("iscrowd"),
    lambda box, image: image.update(id=str(image["id"])),
    lambda box, image: image.update(width=HEIGHT, height=WIDTH),
    lambda box, image: image.update(width=0),
    lambda box, image: image.update(height=str(HEIGHT)),
    lambda box, image: image.pop("height"),
    lambda box, image: image.update(file_name=f"D:\\data\\{image['file_name']}"),
    lambda box, image: image.update(file_name=image["file_name"].upper()),
]
# What a copy of an annotation is made into, to be dropped.
UNUSABLE = [
    dict(),
    dict(bbox=[9, 9, 0, 30]),
    dict(bbox=[9, math.nan, 30, 30]),
    dict(bbox=[9, 9, math.inf, 30]),
    dict(bbox=[]),
    dict(bbox=[9, 9, -1, -1]),
    dict(bbox=[300, 9, 30, 30]),
    dict(bbox=[-50, 9, 30, 30]),
    dict(image_id=99),
    dict(category_id=9),
]
FORMATS = {
    "xyxy": corners,
    "cxcywh": centred,
    "yxyx": lambda x, y, w, h: corners(y, x, h, w),
    "yxhw": lambda x, y, w, h: [y, x, h, w],
    "xyxy-normalized": lambda *box: fractions(*corners(*box)),
    "cxcywh-normalized": lambda *box: fractions(*centred(*box)),
    "yxyx-normalized": lambda *box: [fractions(*corners(*box))[n] for n in (1, 0, 3, 2)],
}


def assert_same(one, other):
    def rounded(content):
        return json.loads(json.dumps(content), parse_float=lambda text: round(float(text), 4))

    assert rounded(one) == rounded(other)


@FEW
@given(
    st.integers(0, 99),
    st.dictionaries(st.integers(0, IMAGES - 1), st.sampled_from(REPAIRABLE)),
    st.lists(st.sampled_from(UNUSABLE), max_size=8),
    st.permutations(range(3)),
    st.sampled_from([None, "broken.jpg", "absent.jpg"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_coco_comes_back_as_it_was(root, seed, repairable, unusable, order, bad_image, encoding):
    truth, content = sound(seed), sound(seed)
    images, boxes = content["images"], content["annotations"]
    for number, fault in repairable.items():
        fault(boxes[3 * number + 1], images[number])
    extras = [
        dict(truth["annotations"][2 * n], id=100 + n, **more) for n, more in enumerate(unusable)
    ]
    if bad_image:
        images.insert(2, dict(id=50, file_name=bad_image, width=WIDTH, height=HEIGHT))
        extras.append(dict(truth["annotations"][0], id=200, image_id=50))
    boxes += extras
    content["categories"] = [content["categories"][index] for index in order]

    result, done = fix_coco(root, content, encoding=encoding)
    assert result == truth
    dropped = [change.place.annotation_id for change in done.changes if not change.field]
    assert sorted(filter(None, dropped)) == [box["id"] for box in extras]
    source = done.copy or done.original
    assert faults(source) == [] and repaired(source).changes == []
    records = loaded(coco_set(source.ann_file, source.image_root, NAMES))
    assert sum(map(len, records)) == len(truth["annotations"])


JUNK = st.sampled_from([None, 0, 1, 2, -1, 0.5, "1", "07", "x", "", [], {}, True, math.nan, 1e308])
BOXES = st.lists(
    st.sampled_from([-30, 0, 0.3, 1, 25, "25", 150, 400, None]), min_size=4, max_size=4
)
KEYS = dict(
    images=["id", "file_name", "width", "height"],
    annotations=["id", "image_id", "category_id", "bbox", "area", "iscrowd", "segmentation"],
    categories=["id", "name"],
)


@st.composite
def damage(draw):
    section = draw(st.sampled_from(["images", "categories", *["annotations"] * 3]))
    key = draw(st.sampled_from(KEYS[section]))
    return section, draw(st.integers(0, 2)), key, draw(BOXES | JUNK if key == "bbox" else JUNK)


@FEW
@given(st.lists(damage(), max_size=8), st.booleans())
def test_any_damage_spares_the_rest_and_a_second_fix_changes_nothing(root, damages, masks):
    content = sound(polygons=masks)
    for section, row, key, value in damages:
        content[section][row][key] = value
    result, done = fix_coco(root, content, masks=masks)
    hurt = {section for section, *_ in damages}
    if "categories" not in hurt:
        assert result["annotations"][-39:] == content["annotations"][-39:]
    assert result["images"][-13:] == content["images"][-13:]
    assert repaired(done.copy or done.original).changes == []


def rewritten(content, name, rows=slice(None)):
    content = copy.deepcopy(content)
    each(content["annotations"][rows], "bbox", lambda box: FORMATS[name](*box))
    return content


def with_run_lengths(content):
    for number, box in enumerate(content["annotations"]):
        x, y, w, h = box["bbox"] = list(map(int, box["bbox"]))
        pixels = np.zeros((HEIGHT, WIDTH), np.uint8, "F")
        pixels[y : y + h, x : x + w] = 1
        edges = np.flatnonzero(np.diff(pixels.ravel("F"), prepend=0, append=2))
        plain, packed = np.diff(edges, prepend=0).tolist(), encode(pixels)["counts"].decode()
        box["segmentation"] = dict(size=[HEIGHT, WIDTH], counts=plain if number % 2 else packed)
        box["area"] = w * h - 5
    return content


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("rows", [slice(None), slice(5, None), slice(0, 1)])
def test_a_mask_proves_the_format_of_its_own_box(root, name, rows):
    for truth in sound(polygons=True), with_run_lengths(sound()):
        assert_same(fix_coco(root, rewritten(truth, name, rows))[0], truth)


@pytest.mark.parametrize("name", FORMATS)
def test_without_proof_a_file_waits_for_the_users_word(root, name):
    content = rewritten(sound(), name)
    for box in content["annotations"]:
        box["area"] = box["bbox"][2] * box["bbox"][3]
    content["annotations"][4]["bbox"] = FORMATS[name](150, 80, 30, 30)  # outside, if y is first
    content["annotations"][4]["area"] = np.prod(content["annotations"][4]["bbox"][2:]).item()
    truth = sound()
    truth["annotations"][4].update(bbox=[150, 80, 30, 30], area=900)
    done = fix_coco(root, content)[1]
    assert done.changes == [] and faults(done.original)
    assert_same(fix_coco(root, content, named=name)[0], truth)


@pytest.mark.parametrize("name", ["xyxy", "yxyx"])
@pytest.mark.parametrize("named", [False, True])
def test_areas_prove_corners_and_the_boxes_that_are_right(root, name, named):
    truth = sound()
    truth["annotations"][1].update(bbox=[20, 10, 90, 80], area=7200)  # which fits either way
    content = rewritten(truth, name, slice(2, None))
    assert fix_coco(root, content, named=name * named)[0] == truth


@pytest.mark.parametrize("name", ["xyxy", "yxyx", "cxcywh"])
def test_areas_tell_neither_x_from_y_nor_a_centre_from_a_corner(root, name):
    truth = sound()
    place_all(truth, lambda n: [20 + n, 85 - n, 20, 30])  # as in a square image
    done = fix_coco(root, rewritten(truth, name))[1]
    assert done.changes == []
    assert fix_coco(root, rewritten(truth, name), named=name)[0] == truth


@pytest.mark.parametrize("end", [48, 18])
def test_a_file_is_not_converted_in_part(root, end):
    """No check would find the boxes that are left."""
    truth = sound(polygons=True)
    for box in truth["annotations"]:
        box["area"] /= 2
    each(truth["annotations"][:6], "segmentation", lambda _: [])
    content = rewritten(truth, "xyxy", slice(end))
    done = fix_coco(root, content)[1]
    assert done.changes == [] and faults(done.original) == ["box-format"]
    assert fix_coco(root, content, named="xyxy")[0] == truth


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("polygons", [False, True])
def test_the_users_word_spares_a_file_that_speaks_against_it(root, name, polygons):
    done = fix_coco(root, sound(polygons=polygons), named=name)[1]
    assert done.changes == [] and sum(item.count for item in done.unconverted) == (
        0 if polygons else 3 * IMAGES
    )


def test_the_users_word_drops_a_flat_box_and_lists_an_impossible_one(root):
    content = rewritten(sound(), "xyxy")
    each(content["annotations"], "area", lambda area: 7)
    content["annotations"][1]["bbox"] = [50, 50, 50, 60]
    content["annotations"][4]["bbox"] = [90, 50, 30, 30]
    done = fix_coco(root, content, named="xyxy")[1]
    assert done.counts == {Reason.NAMED_FORMAT: 47, Reason.FLAT: 1}
    assert [case.annotation_id for case in done.unconverted[0].cases] == [5]


def correct_boxes(chance):
    """Return the objects of a dataset with its own habits of size and place, by image."""
    least, most = sorted(chance.choice([4, 8, 30, 60, 110]) for _ in range(2))
    reach = [sorted(chance.choice([0, 0, 0.3, 0.6, 1, 1]) for _ in range(2)) for _ in "xy"]
    beyond, share = chance.choice([3, 0.4 * least]), chance.choice([0, 0.03, 0.3, 1])
    digits, boxes = chance.choice([None, 2]), {}
    for _ in range(chance.choice([1, 4, 30, 150])):
        sides = [chance.uniform(least, most) for _ in "xy"]
        rooms = WIDTH - sides[0], HEIGHT - sides[1]
        start = [room * chance.uniform(*span) for room, span in zip(rooms, reach)]
        if chance.random() < share:
            axis, over = chance.randrange(2), min(beyond, least / 2)
            start[axis] = chance.choice([rooms[axis] + over] * 5 + [-over])
        boxes[tuple(round(n, digits) for n in start + sides)] = chance.randrange(IMAGES)
    return boxes


def correct_coco(chance):
    """Also with its own habits of ids, categories, masks and areas."""
    content, step, first = sound(), chance.choice([1, 1, 7]), chance.choice([0, 1, 500])
    as_id, area = chance.choice([int, int, str]), chance.choice([1, 1, 0.785, None])
    outlined, hidden = chance.choice([0, 0.5, 1]), chance.choice([0, 0, 0.2, 1])
    content["categories"].append(dict(id=9, name=chance.choice(["Disc", "disc ", "discs"])))
    for entry, key in zip(content["categories"], chance.sample(range(9), 4)):
        entry["id"] = key
    each(content["images"], "id", as_id)
    content["annotations"] = []
    for number, ((x, y, w, h), image) in enumerate(correct_boxes(chance).items()):
        seen = chance.uniform(0.5, 1) if chance.random() < hidden else 1
        polygon = [x, y, x + w * seen, y, x + w * seen, y + h * seen, x, y + h]
        entry = dict(id=as_id(first + step * number), image_id=as_id(image), iscrowd=0)
        entry.update(bbox=[x, y, w, h], area=w * h * (area or chance.uniform(0.3, 1)))
        entry.update(category_id=chance.choice(content["categories"])["id"])
        entry.update(segmentation=[polygon] if chance.random() < outlined else [])
        content["annotations"].append(entry)
    return content


def test_a_correct_coco_file_of_any_shape_is_left_as_it_is(root):
    for seed in range(SEEDS):
        source = replace(coco_source(root, correct_coco(random.Random(seed))), metric=Metric())
        assert repaired(source, quick=seed % 4 == 0).changes == [], seed


def test_a_partly_hidden_object_that_meets_its_mask_as_corners_is_right(root):
    content = sound(polygons=True)
    polygon = [6, 0, 58, 0, 58, 11, 6, 11]
    content["annotations"][1].update(bbox=[6, 0, 58, 11], segmentation=[polygon])
    assert fix_coco(root, content)[1].changes == []


def test_a_correct_voc_set_of_any_shape_is_left_as_it_is(root):
    for seed in range(SEEDS // 4):
        chance, texts = random.Random(seed), [""] * IMAGES
        for box, image in correct_boxes(chance).items():
            texts[image] += voc_object(chance.choice([*NAMES, *NAMES, "Disc"]), corners(*box))
        assert repaired(voc_source(root, dict(enumerate(map(voc_file, texts))))).changes == [], seed


@pytest.mark.parametrize("holder", ["parent_id", "nested", "another list"])
@pytest.mark.parametrize("fault", ["id 0", "repeated", "flat", "duplicate", "dangling", "image"])
def test_an_id_that_the_users_own_field_may_name_stays(root, fault, holder):
    content = sound()
    boxes = content["annotations"]
    changes = {
        "id 0": dict(id=0),
        "repeated": dict(id=3),
        "flat": dict(bbox=[9, 9, 0, 9]),
        "duplicate": dict(boxes[0], id=48),
        "dangling": dict(image_id=99),
        "image": {},
    }
    boxes[47].update(changes[fault])
    if fault == "image":
        content["images"][15]["file_name"] = "absent.jpg"
    assert fix_coco(root, content)[1].changes
    key = boxes[47]["id"]
    if holder == "another list":
        content["relations"] = [[key, 900]]
    else:
        boxes[9].update({"parent_id": key} if holder == "parent_id" else {"links": {"on": [key]}})
    assert fix_coco(root, content)[1].changes == []


def test_polygons_vouch_for_any_number_of_inverted_boxes(root):
    content = sound(polygons=True)
    for box in content["annotations"][:30]:
        invert(box)
    content["annotations"][30]["bbox"][2] = -70
    assert fix_coco(root, content)[0] == sound(polygons=True)


@pytest.mark.parametrize("name", ["Disc", "disc"])
def test_two_categories_are_never_merged(root, name):
    content = sound()
    content["categories"].insert(1, dict(id=4, name=name))
    content["annotations"][0]["category_id"] = 4
    done = fix_coco(root, content)[1]
    assert faults(done.original) == ["class-names"] and done.changes == []


def test_polygons_and_areas_in_fractions(root):
    content, truth = sound(polygons=True), sound(polygons=True)
    for version in content, truth:
        each(version["annotations"], "area", lambda area: area / 2)
    each(content["annotations"], "bbox", lambda box: fractions(*corners(*box)))
    each(content["annotations"], "segmentation", lambda parts: [fractions(*parts[0])])
    each(content["annotations"], "area", lambda area: area / WIDTH / HEIGHT)
    assert_same(fix_coco(root, content, named="xyxy-normalized")[0], truth)


def test_utf_8_under_a_locale_that_cannot_read_it(root, monkeypatch):
    monkeypatch.setattr("locale.getpreferredencoding", lambda do_setlocale=True: "ascii")
    result, done = fix_coco(root, sound())
    assert faults(done.original) == ["file-encoding"] and faults(done.copy) == []
    assert result == sound()


def test_only_the_wrong_ids_change(root):
    content = sound()
    boxes = content["annotations"]
    boxes[0]["id"], boxes[5]["id"], boxes[6]["id"], boxes[7]["id"] = 0, 3, "box", "48"
    del boxes[8]["id"]
    result, done = fix_coco(root, content)
    ids = [box["id"] for box in result["annotations"][:10]]
    assert ids == [49, 2, 3, 4, 5, 50, 51, "48", 52, 10]
    assert done.counts == {Reason.ID_TYPE: 2, Reason.ID_REPEATED: 1, Reason.ID_ZERO: 1}


def test_two_files_that_were_appended(root):
    content, truth = sound(), sound()
    each(content["images"][10:], "id", lambda key: key - 10)
    each(content["annotations"][30:], "image_id", lambda key: key - 10)
    each(content["annotations"][30:], "id", lambda key: key - 30)
    content["categories"] *= 2
    assert fix_coco(root, content)[0] == truth


def test_a_stray_repeat_in_both_lists_is_no_second_file(root):
    content = sound()
    content["images"][5]["id"], content["annotations"][15]["id"] = 4, 14
    result, done = fix_coco(root, content)
    assert result["images"] == content["images"] and done.counts == {Reason.ID_REPEATED: 1}


def test_a_repair_that_makes_a_duplicate(root):
    content = sound()
    content["annotations"].append(dict(content["annotations"][1], id=99, area=None))
    assert fix_coco(root, content)[0] == sound()


def test_roboflows_spare_category_and_a_box_from_its_polygon(root):
    content = sound(polygons=True)
    content["categories"].insert(0, dict(id=0, name="disc", supercategory="none"))
    content["annotations"][4]["bbox"] = []
    assert fix_coco(root, content)[0] == sound(polygons=True)


def test_polygons_are_repaired_only_where_masks_are_used(root):
    content, truth = sound(polygons=True), sound(polygons=True)
    each(content["annotations"][:1], "segmentation", lambda parts: parts[0])
    each(content["annotations"][1:2], "segmentation", lambda parts: [[1, 1, 2, 2], *parts])
    each(content["annotations"][2:3], "segmentation", lambda p: np.reshape(p, (4, 2)).tolist())
    content["annotations"].append(dict(truth["annotations"][0], id=99, segmentation=[[1, 1]]))
    assert fix_coco(root, content)[1].changes == []
    assert fix_coco(root, content, masks=True)[0] == truth


def shrunk(content):
    """The pictures were made smaller after they were annotated."""
    each(content["annotations"], "bbox", lambda box: [2 * value for value in box])
    each(content["annotations"], "area", lambda area: 4 * area)
    for image in content["images"]:
        image.update(width=2 * WIDTH, height=2 * HEIGHT)


def enlarged(content):
    each(content["annotations"], "bbox", lambda box: [value / 2 for value in box])
    for image in content["images"]:
        image.update(width=WIDTH // 2, height=HEIGHT // 2)


def one_id_for_two_images(content):
    content["images"][3]["id"] = 2
    each(content["annotations"][9:12], "image_id", lambda key: 2)


def lone_corners(content):
    content["annotations"][0].update(bbox=corners(*content["annotations"][0]["bbox"]), area=500)


def enlarged_with_an_overhang(content):
    enlarged(content)
    content["annotations"][0]["bbox"][0] += 6


def slightly_shrunk(content):
    """The objects keep off the borders, so they still fit."""
    for image in content["images"]:
        image.update(width=WIDTH * 1.1, height=HEIGHT * 1.1)


def converted_twice(content, count=None):
    for box in content["annotations"][:count]:
        x, y, w, h = box["bbox"]
        box["bbox"] = [x + 50, y, w - x - 50, h]


def place_all(content, box):
    for number, entry in enumerate(content["annotations"]):
        entry.update(bbox=box(number), area=box(number)[2] * box(number)[3])


def in_another_folder(content):
    content["images"][3]["file_name"] = "night/3.jpg"


def shrunk_with_their_sizes(content):
    content["annotations"][0].update(bbox=[230, 9, 30, 30], area=900)
    content["annotations"][1].update(bbox=[190, 9, 30, 30], area=900)


DOUBTS = [
    (slightly_shrunk, "image-size"),
    (converted_twice, "box-inverted"),
    (lambda c: converted_twice(c, 6), "box-inverted"),
    (lambda c: place_all(c, lambda n: [10 + n / 9, 9, 195, 115]), "box-format"),  # fill the image
    (lambda c: place_all(c, lambda n: [40 + n, 70, 30, 90]), "box-format"),  # cut off below
    (in_another_folder, "pipeline-error"),
    (shrunk_with_their_sizes, "box-outside"),
    (lambda c: each(c["annotations"][:12], "category_id", lambda key: key - 1), "id-dangling"),
    (lambda c: each(c["annotations"][:9], "category_id", lambda key: 8), "id-dangling"),
    (lambda c: c["annotations"][1]["bbox"].append(0.9), "annotation-form"),
    (
        lambda c: c["annotations"][1].update(bbox=[0] * 4, segmentation=dict(size=0, counts="0")),
        "box-degenerate",
    ),
    (shrunk, "image-size"),
    (enlarged, "image-size"),
    (enlarged_with_an_overhang, "image-size"),
    (lambda c: c["annotations"][1].update(bbox=[9, 9, -30, 30], area=900), "box-inverted"),
    (
        lambda c: c["annotations"][1].update(bbox=[0] * 4, keypoints=[9, 9, 2]),
        "box-degenerate",
    ),
    (lambda c: c["annotations"][1].update(bbox=[9, 9, 0, 0], point=[9, 9]), "box-degenerate"),
    (lambda c: c["annotations"][1].update(bbox=[0] * 4, weak=True), "box-degenerate"),
    (lambda c: c["annotations"][1].update(bbox=[900, 9, 9, 9], visibility=0), "box-outside"),
    (lone_corners, "box-format"),
    (lambda c: c["annotations"][1].update(bbox=[0.1, 0.2, 0.3, 0.3]), "box-format"),
    (
        lambda c: each(c["annotations"], "bbox", lambda box: [0.4, 0.4, 0.2, 0.1 + box[0] / 1e4]),
        "box-format",
    ),
    (lambda c: each(c["annotations"], "category_id", lambda key: key - 1), "id-dangling"),
    (one_id_for_two_images, "id-duplicate"),
    (lambda c: c["images"][3].update(file_name="3.png"), "pipeline-error"),
    (lambda c: each(c["images"][:5], "file_name", lambda name: f"x{name}"), "pipeline-error"),
    (lambda c: each(c["annotations"][:20], "bbox", lambda box: [*box[:3], 0]), "box-degenerate"),
    (lambda c: c["annotations"][1].update(bbox=["1,024", 9, 9, 9], area=81), "annotation-form"),
    (
        lambda c: c["annotations"].append(dict(c["annotations"][0], id=99, attributes={})),
        "box-duplicate",
    ),
    (lambda c: c["annotations"][1].update(bbox=[199.5, 9, 30, 30], area=900), "box-outside"),
]


@pytest.mark.parametrize("doubt, code", DOUBTS)
def test_what_is_doubtful_is_only_listed(root, doubt, code):
    content = sound()
    doubt(content)
    done = fix_coco(root, content)[1]
    assert (done.changes, done.copy) == ([], None)
    assert code in faults(done.original)


def test_what_is_unusual_but_right_stays(root):
    content = sound()
    each(content["images"], "id", lambda key: f"frame {key}")
    each(content["annotations"], "image_id", lambda key: f"frame {key}")
    content["images"][0]["file_name"] = "day/a.jpg"
    content["categories"].insert(1, dict(id=7, name="not listed"))
    content["annotations"][1].update(bbox=[-9, 100, 30, 40])
    content["annotations"][2].update(iscrowd=1, segmentation=dict(size=[120, 200], counts="0"))
    content["annotations"].append(dict(content["annotations"][4], id=99, category_id=1))
    assert fix_coco(root, content, masks=True)[1].changes == []


def test_without_opening_images_no_box_is_judged_by_their_sizes(root):
    content = sound()
    content["images"][1].update(width=100, file_name="JPEGImages\\1.jpg")
    assert fix_coco(root, content, quick=True)[1].counts == {Reason.PATH: 1}


def test_two_names_are_not_given_one_file(root):
    content = sound()
    content["images"][0]["file_name"], content["images"][2]["file_name"] = "day\\a.jpg", "old/1.jpg"
    result, done = fix_coco(root, content, quick=True)
    assert done.counts == {Reason.PATH: 1} and result["images"][0]["file_name"] == "day/a.jpg"


def voc_object(name, box, more="<pose>Left</pose>"):
    numbers = "".join(f"<{k}>{v}</{k}>" for k, v in zip(("xmin", "ymin", "xmax", "ymax"), box))
    return f"\n  <object><name>{name}</name>{more}<bndbox>{numbers}</bndbox></object>"


def voc_file(objects, width=WIDTH, height=HEIGHT):
    size = f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>"
    return f'<annotation verified="yes"><!-- 注 --><a:b xmlns:a="c"/>{size}{objects}\n</annotation>'


def voc_texts(convert=corners):
    boxes = sound()["annotations"]
    objects = [voc_object(NAMES[n % 3], convert(*box["bbox"])) for n, box in enumerate(boxes)]
    return ["".join(objects[3 * number : 3 * number + 3]) for number in range(IMAGES)]


def voc_source(root, files, lines=None):
    folder = root / uuid.uuid4().hex
    folder.mkdir()
    for stem, data in files.items():
        (folder / f"{stem}.xml").write_bytes(data if isinstance(data, bytes) else data.encode())
    (folder / "list.txt").write_bytes((lines or "\n".join(map(str, files))).encode())
    paths = dict(image_root=str(root / "JPEGImages"), xml_root=str(folder), loading=LOADING)
    return Source("train", "", "", Form.VOC, str(folder / "list.txt"), NAMES, **paths)


def assert_voc_is(source, texts):
    """The same elements and comments, and for the real loader the same boxes."""
    assert Path(source.ann_file).read_text().split() == list(map(str, range(IMAGES)))
    for number, text in enumerate(texts):
        data = Path(source.xml_root, f"{number}.xml").read_text("utf-8")
        trees = (ElementTree.tostring(ElementTree.fromstring(x)) for x in (data, voc_file(text)))
        assert next(trees) == next(trees) and "<!-- 注 --><a:b" in data
    dataset = voc_set(Path(source.image_root).parent, classes=NAMES, ann_subdir=source.xml_root)
    records = loaded(dict(dataset, ann_file=source.ann_file))
    assert sum(map(len, records)) == 3 * IMAGES
    assert faults(source) == [] and repaired(source).changes == []


def inverted(text):
    first = ElementTree.fromstring(f"<a>{text}</a>").find("object/bndbox")
    low, high = first.findtext("ymin"), first.findtext("ymax")
    text = text.replace(f"<ymin>{low}<", f"<ymin>{high}<", 1)
    return text.replace(f"<ymax>{high}<", f"<ymax>{low}<", 1)


VOC_FAULTS = [
    lambda text: voc_file(inverted(text)),
    lambda text: voc_file(text + voc_object("disc", [9, 9, 9, 40])),
    lambda text: voc_file(voc_object("disc", [300, 9, 330, 40]) + text),
    lambda text: voc_file(voc_object("disc", [9, "nan", "", 40]) + inverted(text)),
    lambda text: voc_file(text + text[: text.index("</object>") + 9]),
    lambda text: voc_file(text + "\n  <object/>"),
    lambda text: voc_file(text.replace(".5<", ",5<")),
    lambda text: voc_file(text.replace(">disc<", "> disc <")),
    lambda text: voc_file(text, "200.0"),
    lambda text: '\n<?xml version="1.0"?>' + voc_file(text),
    lambda text: voc_file(text, 0, 0),
    lambda text: voc_file(text, HEIGHT, WIDTH),
    lambda text: ('<?xml version="1.0" encoding="GB2312"?>' + voc_file(text)).encode("gbk"),
]


@FEW
@given(
    st.dictionaries(st.integers(0, IMAGES - 1), st.sampled_from(VOC_FAULTS), max_size=7),
    st.sampled_from(["{}\n", "{}.jpg\r\n", "{} 1\n\n"]),
    st.sampled_from(["", "broken", "absent", "no xml"]),
)
def test_voc_comes_back_as_it_was(root, damages, line, extra):
    texts = voc_texts()
    files = {n: damages.get(n, voc_file)(text) for n, text in enumerate(texts)}
    files.update({extra: voc_file(texts[0])} if extra in ("broken", "absent") else {})
    lines = "".join(map(line.format, files)) + "no xml\n" * (extra == "no xml")
    done = repaired(voc_source(root, files, lines))
    result = done.copy or done.original
    assert_voc_is(result, texts)
    for number in set(range(IMAGES)) - set(damages):
        assert Path(result.xml_root, f"{number}.xml").read_text("utf-8") == files[number]


@pytest.mark.parametrize("name", ["xywh", "cxcywh", "yxyx", "xyxy-normalized"])
def test_voc_in_another_format_waits_for_the_users_word(root, name):
    files = dict(enumerate(map(voc_file, voc_texts(FORMATS.get(name, lambda *box: box)))))
    source = voc_source(root, files)
    assert repaired(source).changes == [] and faults(source)
    assert_voc_is(repaired(source, named=name).copy, voc_texts())


def test_a_name_with_the_folder_of_another_split_is_not_given_this_ones_image(root):
    content = sound()
    each(content["images"], "file_name", lambda name: f"valid/{name}")
    assert fix_coco(root, content)[1].counts == {Reason.PATH: IMAGES}
    (root / "valid").mkdir()
    assert fix_coco(root, content)[1].changes == []


def test_objects_keep_their_first_numbers_in_the_list_of_changes(root):
    files = dict(enumerate(map(voc_file, voc_texts())))
    files[0] = voc_file("<object/>" + voc_texts()[0] + voc_object("disc", [9, 9, 9, 9]))
    done = repaired(voc_source(root, files, "0\n" + "\n".join(map(str, files))))
    assert [change.place.annotation_id for change in done.changes] == [1, 5]


def test_a_whole_xml_file_with_a_mistake_is_not_dropped(root):
    files = dict(enumerate(map(voc_file, voc_texts())))
    files[0] = files[0].replace("Left", "R&D")
    files[1] = files[1].replace("</pose>", "", 1)
    files[2] = files[2][:200]
    done = repaired(voc_source(root, files))
    assert [(c.reason, c.place.image_id) for c in done.changes] == [
        (Reason.SYNTAX, "0"),
        (Reason.XML, "2"),
    ]
    assert faults(done.copy) == ["file-unreadable"]


def test_a_list_that_leads_out_of_its_folder_is_refused(root):
    source = voc_source(root, {"../outside": voc_file(voc_object("disc", [9, 9, 9, 9]))})
    before = (root / "outside.xml").read_bytes()
    assert repaired(source) is None and (root / "outside.xml").read_bytes() == before
