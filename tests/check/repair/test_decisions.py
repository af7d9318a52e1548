"""``check --fix --decisions``: what is accepted reaches the copy, and nothing else does."""

import copy
import json
import shutil
import uuid
from dataclasses import replace
from pathlib import Path

import pytest

from mmguard.audit.split import split_of
from mmguard.check.repair.folder import FixFolder
from mmguard.check.repair.log import Reason
from mmguard.data.source import Form
from mmguard.data.voc import read_voc
from mmguard.findings import GuardError
from tests.check.repair.test_command import files
from tests.check.repair.test_files import (
    NAMES,
    coco_source,
    corners,
    loaded,
    root,  # noqa: F401
    sound,
    voc_file,
    voc_object,
    voc_source,
)
from tests.support.fixed import Fixed
from tests.support.projects import voc_set

NEW = [3.5, 4, 12, 10]  # where no image of ``sound`` has a box


@pytest.fixture
def folder(root):  # noqa: F811
    return root


def about(path, content, row, kind, **fields):
    """Return an accepted decision on an annotation of a COCO file, or on its image."""
    label = content["annotations"][row]
    image = next(item for item in content["images"] if item["id"] == label["image_id"])
    name = next(c["name"] for c in content["categories"] if c["id"] == label["category_id"])
    decision = dict(decision="accept", kind=kind, annotation_file=str(path), category=name)
    decision.update(file=image["file_name"], image_id=image["id"], bbox=NEW)
    if kind == "missing-box":
        return {**decision, "image_boxes": [label["bbox"]], **fields}
    decision.update(annotation_id=label["id"], label_bbox=label["bbox"], label_category=name)
    if kind == "wrong-class":
        decision.update(bbox=label["bbox"], category="square" if name == "disc" else "disc")
    return {**decision, **fields}


def save(folder, decisions):
    path = folder / f"{uuid.uuid4().hex}.json"
    path.write_text(json.dumps(dict(format=1, decisions=decisions)))
    return path


def apply(folder, sources, decisions, named=""):
    """Return the repairs, and the messages on what was not applied."""
    path, file = str(folder / uuid.uuid4().hex), str(save(folder, decisions))
    with FixFolder(path, lambda table: {}, [("", named)], file) as fix:
        fix.repair(sources, NAMES)
    return fix.repairs, "\n".join(case.text for case in fix.review.unapplied)


def annotations(done):
    return json.loads(Path((done.copy or done.original).ann_file).read_text("utf-8"))["annotations"]


def test_the_command_changes_what_was_accepted_and_logs_it(recipe, capsys):
    before = copy.deepcopy(recipe.boxes)
    rows = [(0, "wrong-class"), (2, "wrong-box"), (4, "missing-box"), (6, "wrong-class")]
    decisions = [about(recipe.file, recipe.content, *row, split="train") for row in rows]
    decisions[3].update(decision="reject")
    decisions.append(about(recipe.file, recipe.content, 8, "wrong-class", annotation_id=99))
    file = save(recipe.root, decisions)
    recipe.save()
    own = files(recipe.root)

    fixed = Fixed(recipe, "--quick", "--decisions", file)
    assert own.items() <= files(recipe.root).items()
    *after, added = fixed.copy("train")["annotations"]
    names = [category["name"] for category in recipe.content["categories"]]
    before[0].update(category_id=names.index(decisions[0]["category"]))
    before[2].update(bbox=NEW, area=120, segmentation=[[3.5, 4, 15.5, 4, 15.5, 14, 3.5, 14]])
    assert after == before
    assert added == {**before[4], "id": 25, "bbox": NEW, "area": 120, "segmentation": []}
    assert not (fixed.folder / "val.json").exists()  # which has the same images and ids
    logged = [(c["action"], c["annotation_id"], c.get("field")) for c in fixed.changes]
    assert logged == [
        ("repair", 1, "category_id"),
        *(("repair", 3, field) for field in ("bbox", "segmentation", "area")),
        ("repair", 25, "annotation"),
        ("left", 99, None),
    ]
    assert {change["code"] for change in fixed.changes} == {"label-decision"}
    assert fixed.done["decisions"] == dict(accepted=4, applied=3)
    assert "no longer has this annotation" in fixed.result.text("label-decision")

    text = recipe.run("--quick", "--fix", str(recipe.root / "text"), "--decisions", str(file))[1]
    assert "1  added     missing box" in text and "follows its new box" not in text

    assert fixed.status("--quick", "--fix", recipe.root / "again", "--decisions", file) == 2
    assert "already as proposed" in capsys.readouterr().err
    assert not (recipe.root / "again").exists()
    assert fixed.status("--decisions", file) == 2
    assert "with --fix DIR" in capsys.readouterr().err


MISFITS = [
    ("wrong-class", dict(annotation_id=99), "no longer has this annotation"),
    ("wrong-class", dict(label_bbox=[1, 1, 30, 30]), "has changed since the audit"),
    ("wrong-box", dict(label_category="square"), "has changed since the audit"),
    ("wrong-class", dict(category="disc", label_category="square"), "already as proposed"),
    ("wrong-class", dict(category="pear"), "has no class 'pear'"),
    ("missing-box", dict(category="pear"), "has no class 'pear'"),
    ("wrong-box", dict(file="other.jpg"), "does not have that image"),
    ("missing-box", dict(image_id=99), "does not have that image"),
    ("missing-box", dict(image_boxes=[[1, 1, 30, 30]]), "may be another image"),
    ("missing-box", dict(image_boxes=[]), "may be another image"),
    ("missing-box", dict(image_boxes=None, annotation_file="x.json"), "was made for x.json"),
    ("missing-box", dict(bbox=[*sound()["annotations"][0]["bbox"]]), "already has a label"),
    ("wrong-box", dict(bbox=[300, 1, 30, 30]), "outside the image"),
    ("missing-box", dict(bbox=[1, 1, 0, 30]), "under a pixel"),
    ("wrong-class", dict(annotation_file=""), "only your own dataset class"),
]


@pytest.mark.once
@pytest.mark.parametrize("kind, fields, cause", MISFITS)
def test_a_decision_that_does_not_fit_is_named_and_changes_nothing(folder, kind, fields, cause):
    content = sound()
    source = coco_source(folder, content)
    misfit = about(source.ann_file, content, 0, kind, **fields)
    (done,), said = apply(folder, [source], [misfit, about(source.ann_file, content, 9, kind)])
    assert said.startswith("Decision 1 ") and cause in said and "\n" not in said
    assert {change.place.image_id for change in done.changes} == {3}
    with pytest.raises(GuardError, match=cause):
        apply(folder, [source], [misfit])


def test_decisions_that_contradict_each_other_are_all_left(folder):
    content = sound()
    source = coco_source(folder, content)
    decisions = [
        about(source.ann_file, content, row, kind, **fields)
        for row, kind, fields in [
            (0, "wrong-class", {}),
            (0, "wrong-class", dict(category="苹果")),
            (3, "wrong-box", {}),
            (3, "wrong-box", dict(decision="reject")),
            (6, "wrong-box", {}),
            (6, "missing-box", {}),
            # These agree: a class and a box for one label, and one decision twice.
            (9, "wrong-class", {}),
            (9, "wrong-box", {}),
            (12, "missing-box", {}),
            (12, "missing-box", {}),
        ]
    ]
    (done,), said = apply(folder, [source], decisions)
    assert [line.partition(": ")[2] for line in said.splitlines()] == [
        "decision 2 changes this label in another way.",
        "decision 1 changes this label in another way.",
        "decision 4 rejects the same proposal.",
        "decision 6 puts another box on the same object.",
        "decision 5 puts another box on the same object.",
    ]
    *after, added = annotations(done)
    content["annotations"][9].update(category_id=2, bbox=NEW, area=120)
    assert after == content["annotations"] and added["image_id"] == 4


def test_decisions_beside_the_repairs_of_the_same_call(folder):
    content = sound()
    boxes = content["annotations"]
    boxes[0]["id"], boxes[4]["id"] = 0, boxes[3]["id"]  # both get new ids
    content["images"][2]["file_name"] = "D:\\data\\2.jpg"
    boxes.append(dict(boxes[9], id=70))  # is dropped, and its twin must not stand in for it
    source = coco_source(folder, content)
    rows = [(0, "wrong-class"), (4, "wrong-box"), (6, "missing-box"), (-1, "wrong-box")]
    (done,), said = apply(folder, [source], [about(source.ann_file, content, *r) for r in rows])
    after = annotations(done)
    assert (after[0]["category_id"], after[4]["bbox"], after[-1]["image_id"]) == (2, NEW, 2)
    assert (after[3], after[9]) == (boxes[3], boxes[9])
    ids = [box["id"] for box in after]
    assert len(set(ids) - {0, 70}) == len(ids)
    assert "Decision 4" in said and "changed or dropped this box (exact duplicate)" in said


def test_an_accepted_box_is_never_converted_or_mixed_with_another_format(folder):
    content = sound()
    for box in content["annotations"]:
        box.update(bbox=corners(*box["bbox"]), area=1)
    source = coco_source(folder, content)
    added = about(source.ann_file, content, 0, "missing-box", image_boxes=None)
    moved = about(source.ann_file, content, 3, "wrong-box")
    (done,), said = apply(folder, [source], [added, moved], "xyxy")
    assert annotations(done)[-1]["bbox"] == NEW
    assert annotations(done)[3]["bbox"] == sound()["annotations"][3]["bbox"]
    assert "--box-format names" in said
    with pytest.raises(GuardError, match="probably in another format"):
        apply(folder, [source], [added, moved])


@pytest.mark.parametrize("trains_on_masks", [False, True])
def test_a_real_mask_is_never_made_up(folder, trains_on_masks):
    content = sound(polygons=True)
    boxes = content["annotations"]
    del boxes[0]["segmentation"][0][:2]
    boxes[3].update(segmentation=[[3.5, 4, 15.5, 4, 15.5, 14]], area=60)  # only the box is wrong
    source = coco_source(folder, content, masks=trains_on_masks)
    rows = [(0, "wrong-box"), (3, "wrong-box"), (6, "missing-box")]
    (done,), said = apply(folder, [source], [about(source.ann_file, content, *r) for r in rows])
    after = annotations(done)
    assert after[3] == dict(boxes[3], bbox=NEW)
    if trains_on_masks:
        assert (after[0], len(after), said.count("uses masks")) == (boxes[0], len(boxes), 2)
    else:
        assert (after[0], len(after), said) == (dict(boxes[0], bbox=NEW), len(boxes) + 1, "")


def test_a_moved_project_whose_splits_share_ids_and_names(folder, tmp_path):
    contents, sources = dict(train=sound(1), val=sound(2)), []
    for split, content in contents.items():
        (tmp_path / split).mkdir()
        source = coco_source(folder, content)
        file = shutil.copy(source.ann_file, tmp_path / split / "labels.json")
        sources.append(replace(source, split=split, setting=split, ann_file=str(file)))
    decisions = [
        about("/elsewhere/val/labels.json", contents["val"], 0, "wrong-class"),
        # Audited under another name, where the split was not known.
        about("download.json", contents["train"], 4, "wrong-class"),
        about("download.json", contents["train"], 7, "missing-box"),
    ]
    repairs, said = apply(folder, sources, decisions)
    assert [[change.place.image_id for change in done.changes] for done in repairs] == [[1, 2], [0]]
    assert said == ""
    with pytest.raises(GuardError, match="read by Mine, whose format"):
        apply(folder, [replace(sources[1], form=Form.OTHER, kind="Mine")], decisions)


def test_voc_gets_the_boxes_that_the_loader_reads_as_proposed(folder):
    flat, disc = voc_object("disc", [9, 9, 9, 40]), voc_object("disc", [21, 31, 61.5, 71])
    texts = [flat + disc + voc_object("square", [101, 11, 141, 51]), disc, ""]
    source = voc_source(folder, dict(enumerate(map(voc_file, texts))))
    labels = split_of("train", read_voc(source)[0], NAMES).annotations

    def decision(image, kind, bbox, category, row=None):
        place = dict(annotation_file=f"{source.xml_root}/{image}.xml", file=f"{image}.jpg")
        found = dict(place, image_id=str(image), kind=kind, bbox=bbox, category=category)
        if row is not None:
            found.update(annotation_id=labels.ids[row], label_bbox=labels.boxes[row].tolist())
            found.update(label_category=NAMES[labels.category[row]])
        return dict(found, decision="accept")

    decisions = [
        decision(0, "wrong-class", [20, 30, 40, 40], "苹果", row=1),
        decision(0, "wrong-box", [110.2, 19.9, 40, 40], "square", row=2),
        decision(0, "missing-box", [0, 80, 20, 40], "square"),
        decision(2, "missing-box", [5, 6, 20, 30], "disc"),
    ]
    own = files(Path(source.xml_root))
    (done,), said = apply(folder, [source], decisions)
    assert (said, files(Path(source.xml_root))) == ("", own)
    table = read_voc(done.copy)[0]
    assert list(map(table.name, range(5))) == ["苹果", "square", "square", "disc", "disc"]
    assert table.given[2].tolist() == [1, 81, 21, 120]  # which stays within the image
    dataset = voc_set(folder, classes=NAMES, ann_subdir=done.copy.xml_root)
    records = loaded(dict(dataset, ann_file=done.copy.ann_file))
    assert records == [
        [[20, 30, 60, 70], [110, 20, 150, 60], [0, 80, 20, 119]],
        [[20, 30, 60, 70]],
        [[5, 6, 25, 36]],
    ]
    assert [(change.reason, change.place.annotation_id) for change in done.changes] == [
        (Reason.FLAT, 1),
        (Reason.RELABELLED, 2),
        (Reason.REDRAWN, 3),
        (Reason.ADDED, 4),
        (Reason.ADDED, 1),
    ]


GOOD = about("a.json", sound(), 0, "wrong-box")


@pytest.mark.once
@pytest.mark.parametrize(
    "content, cause",
    [
        ("<html>", "is not JSON"),
        (dict(format=1, suspects=[]), "has no list of 'decisions'"),
        (dict(format=2, decisions=[]), "has the format 2"),
        ([GOOD, 7], "decision 2 is 7"),
        ([dict(GOOD, decision="yes")], "'decision' is 'yes'; expected 'accept' or 'reject'"),
        ([dict(GOOD, bbox=[1, 2, float("nan"), 4])], "'bbox' is .* expected four numbers"),
        ([dict(GOOD, label_bbox=None)], "'label_bbox' is None"),
        ([dict(GOOD, kind=["wrong-box"])], "expected one of wrong-class"),
    ],
)
def test_a_file_that_is_not_one_of_decisions(tmp_path, content, cause):
    content = dict(format=1, decisions=content) if isinstance(content, list) else content
    file = tmp_path / "decisions.json"
    file.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8-sig")
    with pytest.raises(GuardError, match=cause):
        FixFolder(str(tmp_path / "fixed"), dict, decisions=str(file))
