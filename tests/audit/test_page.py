"""The audit's page: its pictures, and its review in a real browser."""

import base64
import io
import json
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
from PIL import Image

from mmguard.audit.crops import Wanted, cut_out
from mmguard.audit.decisions import read_decisions
from mmguard.audit.evaluation import evaluate
from mmguard.audit.files import read_files
from mmguard.audit.page import write_page
from mmguard.audit.result import Audit, Kind, Step, Suspect
from mmguard.cli import main
from mmguard.data.probes import no_progress
from mmguard.data.source import Loading
from tests.audit.made_up import dataset, detect, write
from tests.conftest import ROOT
from tests.support.browser import Tab, start_firefox

pytestmark = pytest.mark.audit
ODD_NAMES = '</script><img src=x onerror="window.ran=1">', 'it\'s "a" &amp; <!--', "狗 {{ 7*7 }}"


@pytest.fixture(scope="module")
def firefox(tmp_path_factory):
    pytest.importorskip("selenium", reason="needs the browser of `make test-audit`")
    downloads = tmp_path_factory.mktemp("downloads")
    with start_firefox(downloads) as browser:
        yield Tab(browser, downloads)


def audit_of(folder, content, images=None, count=9):
    """Return an audit with a suspect for each of the first labels, of the three kinds in turn."""
    paths = write(folder, content, detect(content))
    (split,) = read_files(*paths.values(), images).splits
    split.predictions.category[::3] = (split.predictions.category[::3] + 1) % 3
    suspects = [
        Suspect.at(split, kind, 1 - row / count, row, None if kind is Kind.MISSING_BOX else row)
        for row, kind in zip(range(count), list(Kind) * count)
    ]
    name = split.categories[0]
    steps = [Step("weak-class", f"{name} is weak.", "Label more.", [name], 0.1)]
    return Audit(paths, [evaluate(split)], steps, {name: name}, [name], suspects, [name])


def page_of(folder, audit):
    write_page(audit, folder / "audit.html")
    return folder / "audit.html"


def data_of(page):
    return json.loads(re.search(r'id="data">(.*?)</script>', page.read_text("utf-8"))[1])


def pixels_of(jpeg):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(jpeg))).convert("RGB"), float)


def quarters():
    levels = np.kron([[20, 90], [160, 230]], np.ones((40, 60))).astype(np.uint8)
    return np.dstack([levels, 255 - levels, levels // 2])


def exif(orientation):
    tags = Image.Exif()
    tags[0x0112] = orientation
    return tags


SAVED = {
    "turned.jpg": lambda path: Image.fromarray(quarters()).save(path, exif=exif(6), quality=95),
    "mirrored.jpg": lambda path: Image.fromarray(quarters()).save(path, exif=exif(2), quality=95),
    "grey.png": lambda path: cv2.imwrite(path, quarters()[..., 0]),
    "grey16.png": lambda path: cv2.imwrite(path, quarters()[..., 0].astype(np.uint16) * 256),
    "colour16.png": lambda path: cv2.imwrite(path, quarters().astype(np.uint16) * 256),
    "grey16.tif": lambda path: cv2.imwrite(path, quarters()[..., 0].astype(np.uint16) * 256),
    "palette.png": lambda path: Image.fromarray(quarters()).quantize().save(path),
}


@pytest.mark.parametrize("mode", ["color", "color_ignore_orientation"])
@pytest.mark.parametrize("name", SAVED)
def test_a_crop_shows_what_the_pipeline_loads(tmp_path, name, mode):
    path = str(tmp_path / name)
    SAVED[name](path)
    flags = cv2.IMREAD_COLOR | (0 if mode == "color" else cv2.IMREAD_IGNORE_ORIENTATION)
    loaded = cv2.imread(path, flags)[..., ::-1]
    for side in (60, 15):  # A JPEG is decoded at a lower size for the second.
        (crop,) = cut_out([Wanted(path, Loading(mode=mode), (-10, 20, 80, 60), side)], no_progress)
        assert (crop.box, crop.size) == ((0, 20, 70, 60), loaded.shape[1::-1])
        shown = pixels_of(crop.jpeg)
        expected = cv2.resize(loaded[20:80, :70], shown.shape[1::-1], interpolation=cv2.INTER_AREA)
        assert np.abs(shown - expected).mean() < 14


def test_missing_and_resized_images_are_named(tmp_path):
    content = dataset(images=3)
    first, second, third = content["images"]
    Image.new("RGB", (first["width"], first["height"])).save(tmp_path / first["file_name"])
    Image.new("RGB", (100, 80)).save(tmp_path / second["file_name"])
    audit = audit_of(tmp_path, content, str(tmp_path), len(content["annotations"]))
    page = page_of(tmp_path, audit)
    scenes = {s.image_id: d["scene"] for s, d in zip(audit.suspects, data_of(page)["suspects"])}
    assert scenes[1]["image"] and not scenes[1]["note"]
    assert "has 100 x 80 pixels, but its annotations say" in scenes[2]["note"]
    assert not scenes[3]["image"] and third["file_name"] in scenes[3]["note"]
    assert "1 image could not be opened" in page.read_text("utf-8")


def test_keys_decide_and_undo_and_a_reload_keeps_that(firefox, tmp_path):
    audit = audit_of(tmp_path, dataset())
    firefox.open(page_of(tmp_path, audit))
    assert "add --images DIR" in firefox.text("body")
    firefox.press("arrua")
    assert firefox.text("#counts") == "2 accepted, 1 rejected, 6 left"
    firefox.browser.refresh()
    assert firefox.text("#counts") == "2 accepted, 1 rejected, 6 left"
    assert firefox.text("#position") == "4 of 9"
    file = firefox.save()
    decisions = read_decisions(str(file))
    assert [decision.is_accepted for decision in decisions] == [True, False, True]
    assert [tuple(item.bbox) for item in decisions] == [item.bbox for item in audit.suspects[:3]]

    # Another audit under the same name has decisions of its own, and takes those that fit it.
    firefox.open(page_of(tmp_path, replace(audit, suspects=audit.suspects[1:])))
    assert firefox.text("#counts") == "0 accepted, 0 rejected, 8 left"
    firefox.find("#file").send_keys(str(file))
    firefox.wait(lambda: "Loaded 2 of 3" in firefox.text("#message"))
    assert firefox.text("#counts") == "1 accepted, 1 rejected, 6 left"


def test_only_a_rejection_holds_for_another_models_nearly_equal_box(firefox, tmp_path):
    audit = audit_of(tmp_path, dataset())
    firefox.open(page_of(tmp_path, audit))
    assert "needs MMDetection" in firefox.text("body").partition("Save decisions")[0]
    audit.inputs = dict(config="c.py")
    firefox.open(page_of(tmp_path, audit))
    firefox.press("rar")
    file = firefox.save()
    moved = [each._replace(bbox=(each.bbox[0] + 1, *each.bbox[1:])) for each in audit.suspects]
    moved = [each._replace(annotation_file="") for each in moved]  # as of a user's dataset class
    audit.evaluations[0].split.images.annotation_files = [""] * 40
    firefox.open(page_of(tmp_path, replace(audit, suspects=moved)))
    firefox.find("#file").send_keys(str(file))
    firefox.wait(lambda: "Loaded 2 of 3" in firefox.text("#message"))
    assert firefox.text("#counts") == "0 accepted, 2 rejected, 7 left"
    assert "mmguard check" not in firefox.text("body")


def test_filters_with_5000_suspects(firefox, tmp_path):
    audit = audit_of(tmp_path, dataset(images=1400), count=5000)
    firefox.open(page_of(tmp_path, audit))
    assert firefox.text("#position") == "1 of 5,000"
    assert firefox.browser.execute_script("return document.querySelectorAll('*').length") < 2000
    firefox.choose("#kind", "Missing box")
    firefox.choose("#category", "dog")
    firefox.choose("#state", "Undecided")
    left = [s for s in audit.suspects if s.kind is Kind.MISSING_BOX and s.category == "dog"]
    assert firefox.text("#position") == f"1 of {len(left)}"
    firefox.press("ar")  # while a filter has the focus
    assert firefox.text("#position") == f"1 of {len(left) - 2}"
    firefox.find("#next-page").click()
    firefox.press("a")
    decided = [(item.image_id, tuple(item.bbox)) for item in read_decisions(str(firefox.save()))]
    assert decided == [(left[row].image_id, left[row].bbox) for row in (0, 1, 18)]


def test_names_stay_text_and_ids_stay_exact(firefox, tmp_path):
    content = dataset()
    for category, name in zip(content["categories"], ODD_NAMES):
        category["name"] = name
    for image in content["images"]:
        image["file_name"] = ODD_NAMES[0] + image["file_name"]
    for label in content["annotations"]:
        label["id"] += 2**60  # which JavaScript would round
    audit = audit_of(tmp_path, content)
    audit.inputs = dict(config="/my $(configs)/<b>.py")
    firefox.open(page_of(tmp_path, audit))
    assert all(name in firefox.text(".by-class") for name in ODD_NAMES)
    first = audit.suspects[0]
    assert firefox.text("#ask") == f"Change “{first.label_category}” to “{first.category}”?"
    assert f"{first.file}, annotation {2**60 + 1}" in firefox.text("#place")
    firefox.press("a")
    file = firefox.save()
    (decision,) = read_decisions(str(file))
    assert (decision.annotation_id, decision.file) == (2**60 + 1, first.file)
    words = shlex.split(firefox.text("#command"))
    assert (words[2], words[-1]) == (audit.inputs["config"], file.name)
    assert firefox.browser.execute_script("return [window.ran, document.images.length]") == [
        None,
        0,
    ]


_CONFIG = """
_base_ = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
model = dict(bbox_head=dict(num_classes=3))
data = dict(data_root=None, data_prefix=dict(img="JPEGImages"), metainfo=dict(classes={classes}))
train_dataloader = dict(dataset=dict(data, ann_file="train.json"))
val_dataloader = test_dataloader = dict(dataset=dict(data, ann_file="coco.json"))
val_evaluator = test_evaluator = dict(ann_file="coco.json")
"""


def test_from_the_page_to_the_fixed_copy(firefox, coco, tmp_path, monkeypatch):
    """The audit runs here, without torch. The page's command runs in MMDetection's stack."""
    project = shutil.copytree(Path(coco["ann_file"]).parent, tmp_path / "my data")
    monkeypatch.chdir(project)
    truth, noisy = (json.loads(Path("coco.json").read_text()) for _ in range(2))
    labels = noisy["annotations"]
    labels[0]["category_id"] = (labels[0]["category_id"] + 1) % 3
    labels[3]["bbox"][1] += labels[3]["bbox"][3] // 3
    del labels[5]
    paths = write(project, noisy, detect(truth, jitter=0), "train")
    options = [word for key, path in paths.items() for word in (f"--{key}", path)]
    assert main(["audit", *options, "--images", "JPEGImages", "--html", "audit.html"]) == 0

    firefox.open(project / "audit.html")
    assert firefox.find("#before image") and firefox.find("#after .proposal")
    firefox.press("aaa")
    shutil.copy(firefox.save(), project)
    Path("CONFIG.py").write_text(_CONFIG.format(classes=coco["metainfo"]["classes"]))
    words = shlex.split(firefox.text("#command").replace("CONFIG", "CONFIG.py"))
    stack = subprocess.check_output(
        [sys.executable, ROOT / "scripts/stack.py", "mmdet3"], text=True
    )
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [f"{stack.strip()}/bin/python", "-m", *words, "--quick"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "Applied 3 of 3 accepted decisions" in result.stdout, result.stdout + result.stderr

    def objects(content):
        keys = "image_id", "bbox", "category_id", "area"
        return sorted([label[key] for key in keys] for label in content["annotations"])

    assert objects(json.loads(Path("reviewed/train.json").read_text())) == objects(truth)
    assert json.loads(Path("train.json").read_text()) == noisy
