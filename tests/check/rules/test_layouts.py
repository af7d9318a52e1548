"""Data as labelling tools leave it, and as a dataset class of the user's hands it on."""

import json

import numpy as np
import pytest

from tests.check import loaders
from tests.check.helpers import ERROR, WARNING, fixed, only_3x

EXPERIMENTS = ()
QUICK = ["--quick"]
YOLO = "0 0.5 0.5 0.25 0.125\n2 0.1 0.2 0.1 0.1\n"
LABELME = json.dumps(dict(version="5.2.1", flags={}, shapes=[], imagePath="a.jpg"))


def test_a_dataset_class_that_gives_sizes_for_corners(recipe):
    recipe.train["type"] = loaders.SizesDataset.__name__
    result = recipe.check(*QUICK)
    assert result.found == [(ERROR, "box-format")]
    subject = result.findings[0]["subject"]
    assert subject.startswith("SizesDataset gives") and subject.endswith("x, y, width, height")
    assert "where SizesDataset reads" in result.text("box-format")


@pytest.mark.parametrize("images", ["images", "JPEGImages"])
def test_voc_files_in_other_folders(recipe, images):
    recipe.use_voc()
    recipe.val["type"] = "XMLDataset"
    (recipe.root / "Annotations").rename(recipe.root / "annotations")
    (recipe.root / images).mkdir(exist_ok=True)
    for file in list(recipe.images.iterdir()):
        file.rename(recipe.root / images / file.name)
    result = fixed(recipe, (ERROR, "file-unreadable"), says="ann_subdir")
    assert ("img_subdir" in result.text("file-unreadable")) == (images != "JPEGImages")


@pytest.mark.parametrize(
    "name, text, says",
    [
        ("labels/a.txt", YOLO, "yolo2coco.py"),
        ("labels/a.json", LABELME, "labelme2coco.py"),
        ("labels/a.xml", "<annotation><folder/></annotation>", "XMLDataset"),
    ],
    ids=["yolo", "labelme", "voc"],
)
def test_another_format_as_a_coco_file(recipe, name, text, says):
    file = recipe.root / name
    file.parent.mkdir()
    file.write_text(text)
    for given in (file, file.parent):
        recipe.train["ann_file"] = str(given)
        result = recipe.check(*QUICK)
        assert result.found == [(ERROR, "file-unreadable")]
        assert says in result.text("file-unreadable")


def test_another_format_as_a_voc_list(recipe):
    recipe.use_voc()
    recipe.train["ann_file"] = str(recipe.file)
    result = recipe.check(*QUICK)
    assert result.found == [(ERROR, "file-unreadable")]
    assert "Use CocoDataset" in result.text("file-unreadable")


@only_3x
@pytest.mark.parametrize("file", ["absent.json", "coco.json"])
def test_a_voc_dataset_with_the_coco_metric_of_its_base(all_experiments, recipe, file):
    recipe.use_voc()
    metric = dict(type="CocoMetric", ann_file=str(recipe.root / file), metric="bbox")
    recipe.config.update(val_evaluator=metric, test_evaluator=metric)
    fixed(recipe, (ERROR, "metric-file"), says="Use VOCMetric")


@only_3x
def test_a_voc_dataset_with_its_own_copy_in_coco(recipe):
    recipe.use_voc()
    names = (recipe.root / "ImageSets/Main/val.txt").read_text().split()
    file = recipe.root / "voc.json"
    file.write_text(json.dumps(dict(images=[dict(id=name) for name in names])))
    metric = dict(type="CocoMetric", ann_file=str(file))
    recipe.config.update(val_evaluator=metric, test_evaluator=metric)
    assert recipe.check(*QUICK).found == []


@pytest.mark.parametrize(
    "size, reach, found",
    [(1280, 99.5, [ERROR]), (1280, 75.5, [WARNING]), (1280, 140.5, []), (128, 95.5, [])],
    ids=["percent", "central objects", "a corner of the image", "small images"],
)
def test_boxes_in_percent(recipe, size, reach, found):
    places = np.linspace(1, reach - 20, 12).tolist()
    recipe.set_boxes(lambda image: [[places[image], places[-1 - image], 20, 20]])
    for entry in recipe.content["images"]:
        entry.update(width=size, height=size)
    result = recipe.check(*QUICK)
    said = [severity for severity, code in result.found if code == "box-format"]
    assert set(said) == set(found) and ("in percent" in result.text("box-format")) == bool(found)
