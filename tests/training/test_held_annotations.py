"""A bad box is named from what the dataset holds. The dataset itself is never called for that."""

import sys

import pytest
from mmdet import datasets
from torch.utils.data import Subset

from mmguard.demo.drawn import CLASSES, add_box
from mmguard.integrations.mmdet.datasets import read_annotations, read_record
from mmguard.targets.annotation_index import Annotation, AnnotationIndex
from mmguard.targets.labels import LabelSpace
from tests.support.common import V2, image

pytestmark = pytest.mark.mmdet2
READ = "get_ann_info" if V2 else "get_data_info"
PREPARE = "prepare_train_img" if V2 else "prepare_data"
SPACE = LabelSpace(1)  # so that the other classes' labels are flaws


def build(kind, file, root, **settings):
    if V2:
        return kind(ann_file=str(file), img_prefix=str(root), classes=CLASSES, pipeline=[])
    prefix = dict(sub_data_root=str(root), img=str(root))
    return kind(ann_file=str(file), data_prefix=prefix, metainfo=dict(classes=CLASSES), **settings)


def index_and_calls(dataset):
    """Return also the names of the functions that were given the dataset."""
    calls = []

    def note(frame, event, _):
        if event == "call" and frame.f_locals.get("self") is dataset:
            calls.append(frame.f_code.co_name)

    subset = Subset(dataset, range(12))
    sys.setprofile(note)
    try:
        return read_annotations(subset, SPACE), calls
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("serialize_data", [True, False])
@pytest.mark.parametrize("form", ["voc", "coco"])
def test_it_reads_what_the_dataset_would_give(form, serialize_data, data, coco):
    add_box(data, "train_003", "disc", (9, 9, 9, 9))
    kind, file = datasets.XMLDataset, data / "ImageSets/Main/train.txt"
    if form == "coco":
        kind, file = datasets.CocoDataset, coco["ann_file"]
    dataset = build(kind, file, data, serialize_data=serialize_data)
    index, calls = index_and_calls(dataset)
    assert index.complete and not calls
    assert list(index.bad_boxes) == ([image(data, 3)] if form == "voc" else [])

    records = (read_record(dataset, number) for number in range(len(dataset)))
    given = [Annotation("", (r["width"], r["height"]), boxes, ids) for r, boxes, ids in records]
    expected = AnnotationIndex.read(given, SPACE)
    assert list(index.extents.values()) == list(expected.extents.values())
    assert list(index.bad_labels.values()) == list(expected.bad_labels.values()) != []


@pytest.mark.parametrize("method", [READ, PREPARE, "__getitem__"])
@pytest.mark.parametrize("on_instance", [False, True])
def test_a_dataset_with_its_own_reading_proves_nothing(method, on_instance, data):
    def own(*_):
        raise AssertionError

    add_box(data, "train_003", "disc", (9, 9, 9, 9))
    kind = type("Own", (datasets.XMLDataset,), {})
    dataset = build(kind, data / "ImageSets/Main/train.txt", data)
    assert index_and_calls(dataset)[0].complete
    setattr(dataset if on_instance else kind, method, own)
    index, calls = index_and_calls(dataset)
    assert not (calls or index.complete or index.bad_boxes) and index.share_with_boxes is None


def test_a_run_on_such_a_dataset_names_the_image_and_claims_no_more(run, data, monkeypatch):
    stock, calls = getattr(datasets.XMLDataset, READ), []
    monkeypatch.setattr(datasets.XMLDataset, READ, lambda *args: calls.append(1) or stock(*args))
    add_box(data, "train_003", "disc", (9, 9, 9, 9))
    guarded = run(root=data, workers=1)
    calls.clear()
    (finding,) = guarded.train().findings
    assert (finding["code"], finding["files"]) == ("box-degenerate", [image(data, 3)])
    assert "were not read" in finding["message"] and not calls
