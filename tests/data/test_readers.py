"""The readers against MMDetection's own loaders, and against anything at all."""

import copy
import json
import math

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mmguard.data.source import Form, Loading, Metric, Source
from mmguard.findings import Severity
from mmguard.integrations.mmdet.datasets import read_record
from tests.support.annotations import survey
from tests.support.common import V2
from tests.support.projects import SETUP, coco_set, voc_set

NAMES = ["disc", "square", "triangle", "苹果"]
FEW = settings(max_examples=25 if V2 else 60, suppress_health_check=list(HealthCheck))

coordinates = st.sampled_from([-70, -1, 0, 0.5, 1, 7.25, 20, 40, 63.5, 64, 90])
sides = st.sampled_from([16, 32, 64])
classes = st.lists(st.sampled_from(NAMES), min_size=1, unique=True).map(tuple)
filters = st.fixed_dictionaries(dict(filter_empty_gt=st.booleans(), min_size=sides))


@st.composite
def coco_files(draw):
    images = [
        dict(id=n, file_name=f"{n}.jpg", width=draw(sides), height=draw(sides)) for n in range(4)
    ]
    names = draw(st.permutations(NAMES))
    box = st.fixed_dictionaries(
        dict(
            image_id=st.integers(0, 4),
            category_id=st.integers(0, 4),
            bbox=st.lists(
                coordinates | st.sampled_from([math.nan, math.inf, 9, 9]), min_size=4, max_size=4
            ),
            area=st.sampled_from([0, 9, 9, 9]),
        ),
        optional=dict(iscrowd=st.integers(0, 1), ignore=st.booleans()),
    )
    boxes = [dict(item, id=n) for n, item in enumerate(draw(st.lists(box, max_size=12)))]
    images.append(dict(id=9, file_name="sound.jpg", width=64, height=64))
    boxes += [
        dict(id=90 + n, image_id=9, category_id=n, bbox=[1, 1, 9, 9], area=9) for n in range(4)
    ]
    categories = [dict(id=n, name=name) for n, name in enumerate(names)]
    return dict(images=images, annotations=boxes, categories=categories)


def assert_as_loaded(dataset, chosen):
    """The table's used boxes and its account are exactly what the real loader gives."""
    dataset.update(pipeline=[])
    dataset.update(
        dict(filter_empty_gt=chosen["filter_empty_gt"]) if V2 else dict(filter_cfg=chosen)
    )
    V2 or SETUP.activate(dict(default_scope="mmdet"))
    table, review = survey(SETUP.describe("train", "", SETUP.dataset_class(dataset), dataset))
    real = SETUP.build_dataset(dataset, "train")
    _, boxes, labels = zip(*(read_record(real, place) for place in range(len(real))))
    rows = [
        np.flatnonzero(table.used & (table.image == n)) for n in np.flatnonzero(table.used_images)
    ]
    assert [table.boxes[part].tolist() for part in rows] == list(boxes)
    assert [table.labels[table.category[part]].tolist() for part in rows] == list(labels)
    (summary,) = review.summaries
    assert (summary.images_left, summary.boxes_left) == (len(real), sum(map(len, labels)))


@FEW
@given(coco_files(), classes, filters)
def test_coco_is_read_as_the_loader_reads_it(tmp_path, content, names, chosen):
    (tmp_path / "a.json").write_text(json.dumps(content))
    assert_as_loaded(coco_set(tmp_path / "a.json", "", names), chosen)


def xml(width, height, objects):
    size = f"<size><width>{width}</width><height>{height}</height></size>"
    parts = []
    for name, box, flag in objects:
        corners = zip(("xmin", "ymin", "xmax", "ymax"), box)
        numbers = "".join(f"<{key}>{value}</{key}>" for key, value in corners)
        flag = "" if flag is None else f"<difficult>{flag}</difficult>"
        parts.append(f"<object><name>{name}</name>{flag}<bndbox>{numbers}</bndbox></object>")
    return f"<annotation>{size}{''.join(parts)}</annotation>"


def write_voc(root, files):
    for folder in ("Annotations", "ImageSets/Main"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for number, data in enumerate(files):
        (root / f"Annotations/图 {number}.xml").write_bytes(data)
    listed = "".join(f"图 {number}\r\n" for number in range(len(files)))
    (root / "ImageSets/Main/train.txt").write_bytes(listed.encode())


objects = st.tuples(
    st.sampled_from(NAMES), st.tuples(*[coordinates] * 4), st.sampled_from([None, 0, 1])
)
VALID_XML = xml(64, 64, [(name, (2, 2, 20, 20), 0) for name in NAMES])


@FEW
@given(
    st.lists(st.builds(xml, sides, sides, st.lists(objects, max_size=4)), max_size=4),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    classes,
    filters,
)
def test_voc_is_read_as_the_loader_reads_it(tmp_path, files, encoding, names, chosen):
    write_voc(tmp_path, [text.encode(encoding) for text in (*files, VALID_XML)])
    assert_as_loaded(voc_set(tmp_path, "train", names), chosen)


def survive(source):
    """Whatever a file holds, it gives an account that adds up, or an error that names it."""
    table, review = survey(source)
    if table is None:
        assert review.findings[0].severity is Severity.ERROR
        assert source.ann_file in review.findings[0].subject
    else:
        (summary,) = review.summaries
        assert (summary.images_left, summary.boxes_left) == (
            table.used_images.sum(),
            table.used.sum(),
        )
    assert str(review) and json.dumps(review.dump(), allow_nan=False)


def strictest(path):
    more = dict(loading=Loading(masks=True), metric=Metric(True, True, True))
    return Source("val", "", "", Form.COCO, str(path), tuple(NAMES), **more)


leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.text(max_size=3)
leaves |= st.sampled_from([10**400, "1", "1,5", [], {}, [[1, 2]], {"counts": "a", "size": 1}])
anything = (
    leaves | st.lists(leaves, max_size=7) | st.lists(st.lists(leaves, max_size=7), max_size=2)
)
VALID = dict(
    images=[dict(id=n, file_name=f"{n}.jpg", width=64, height=64) for n in (1, 2)],
    categories=[dict(id=n, name=name, supercategory="all") for n, name in enumerate(NAMES[:2], 1)],
    annotations=[
        dict(
            id=n,
            image_id=n,
            category_id=n,
            bbox=[1, 1, 9, 9],
            area=81,
            iscrowd=0,
            segmentation=[[1, 1, 9, 1, 9, 9]],
        )
        for n in (1, 2)
    ],
)


def slots(node):
    """Return every container and key in a JSON value."""
    if isinstance(node, (dict, list)):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


@pytest.mark.slow
@settings(FEW, max_examples=40 if V2 else 250)
@given(st.lists(st.tuples(st.integers(0, 999), st.booleans(), anything), min_size=1, max_size=3))
def test_any_value_anywhere_in_coco(tmp_path, edits):
    content = copy.deepcopy(VALID)
    for number, removes, value in copy.deepcopy(edits):
        places = list(slots(content)) or [(content, "images")]
        node, key = places[number % len(places)]
        node[key] = value
        if removes:
            del node[key]
    (tmp_path / "a.json").write_text(json.dumps(content))
    survive(strictest(tmp_path / "a.json"))


splices = st.tuples(
    st.integers(0, 999),
    st.integers(0, 40),
    st.binary(max_size=4) | st.sampled_from([b"nan", b"1e999", b"9" * 400]),
)


def splice(text, place, length, data):
    valid = text.encode()
    place %= len(valid)
    return valid[:place] + data + valid[place + length :]


@pytest.mark.slow
@pytest.mark.parametrize("form", [Form.COCO, Form.VOC])
@settings(FEW, max_examples=30 if V2 else 120)
@given(splices)
def test_any_damage_to_the_bytes(tmp_path, form, damage):
    (tmp_path / "a.json").write_bytes(splice(json.dumps(VALID), *damage))
    write_voc(tmp_path, [splice(VALID_XML, *damage)])
    listed, folder = str(tmp_path / "ImageSets/Main/train.txt"), str(tmp_path / "Annotations")
    voc = Source("train", "", "", Form.VOC, listed, tuple(NAMES), xml_root=folder)
    survive(voc if form is Form.VOC else strictest(tmp_path / "a.json"))


@pytest.mark.once
@FEW
@given(st.integers(0, 2**32), st.integers(1, 300), st.sampled_from([0.05, 0.3, 1]))
def test_correct_boxes_are_never_taken_for_another_convention(tmp_path, seed, count, largest):
    chance = np.random.default_rng(seed)
    sizes = chance.uniform(0.03, largest, (count, 2)) * 64
    corners = chance.random((count, 2)) * (64 - sizes)
    boxes = [
        dict(VALID["annotations"][0], id=n, bbox=box, segmentation=[])
        for n, box in enumerate(np.unique(np.hstack([corners, sizes]).round(), axis=0).tolist())
    ]
    (tmp_path / "a.json").write_text(json.dumps(dict(VALID, annotations=boxes)))
    source = Source("val", "", "", Form.COCO, str(tmp_path / "a.json"), tuple(NAMES[:2]))
    assert survey(source)[1].findings == []
