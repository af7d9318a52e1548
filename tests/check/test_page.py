"""The page of ``mmguard check --html``."""

import base64
import html
import io
import json
import re
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

from mmguard.check.page import overview_charts
from mmguard.check.page.overview import SplitStatistics
from tests.support.common import V2

EXPERIMENTS = ()


def page_of(project, *arguments):
    path = project.root / "page.html"
    project.run("--html", path, *arguments)
    return path.read_text()


def section(page, name):
    return page.split(f'<h2 id="{name}">')[1].split("<h2")[0]


def rows(part):
    found = (re.findall(r"<td[^>]*>(.*?)</td>", row) for row in re.findall("<tr.*?</tr>", part))
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in found if row]


def chart_texts(source):
    svg = ElementTree.fromstring(base64.b64decode(source.partition("base64,")[2]))
    return [node.text for node in svg.iter("{http://www.w3.org/2000/svg}text")]


def test_it_opens_with_a_summary_and_shows_the_data_and_the_schedule(recipe):
    recipe.set_boxes(lambda image: [[4, 4, 20, 20], [40, 10, 80, 40]])
    recipe.boxes[5]["bbox"] = [4, 4, 0, 20]
    recipe.set_epochs(3)
    page = page_of(recipe)
    top = page.split("<h2")[0]
    assert "23 boxes" in top and "in 12 images; 1 left out" in top and "18 iterations" in top
    targets = re.findall(r'href="#([^"]+)"', top)
    assert {"finding-1", "classes", "sizes", "schedule", "samples"} <= set(targets)
    assert all(f'id="{target}"' in page for target in targets)

    counts = [row[:2] for row in rows(section(page, "classes"))]
    assert counts == [["disc", "12"], ["square", "11"], ["triangle", "0"]]
    sizes = rows(section(page, "sizes"))[0]
    assert sizes == ["train", "20", "20", "56.6", "12 (52.2%)", "11 (47.8%)", "0 (0%)"]
    (source,) = re.findall(r'<img src="([^"]+)"', section(page, "schedule"))
    assert {"epochs", "3", "0.005"} <= set(chart_texts(source))
    assert re.search(r'(?s)<g class="marked">.*?>square #6<', page)


def test_samples_are_augmented_and_their_boxes_keep_their_ids(recipe):
    for box in recipe.boxes:
        box["id"] += 500
    if V2:
        for step in recipe.train["pipeline"]:
            if step["type"] == "RandomFlip":
                step["flip_ratio"] = 1.0
    else:
        recipe.train["pipeline"].insert(3, dict(type="RandomFlip", prob=1.0))
    figures = section(page_of(recipe), "samples").split("<figure>")[1:]
    boxes = {str(box["id"]): box for box in recipe.boxes}
    assert len(figures) == 8
    for figure in figures:
        assert len(rows(figure)) == 2
        for number, _, file, shown in rows(figure):
            (x, y, width, height), image = boxes[number]["bbox"], boxes[number]["image_id"]
            assert json.loads(shown) == [128 - x - width, y, 128 - x, y + height]
            assert file == recipe.image(image).name and f"#{number}</text>" in figure
        drawn = Image.open(io.BytesIO(base64.b64decode(re.search('base64,([^"]+)', figure)[1])))
        mirrored = np.array(Image.open(recipe.image(image)), float)[:, ::-1]
        assert np.abs(np.array(drawn)[:96, :128] - mirrored).mean() < 6


def test_a_mosaics_boxes_are_traced_to_their_own_images(recipe):
    pipeline = recipe.train["pipeline"]
    mixing = [dict(type="Mosaic", img_scale=(96, 96)), *pipeline[2:]]
    inner = dict(recipe.train, pipeline=pipeline[:2])
    recipe.train = dict(type="MultiImageMixDataset", dataset=inner, pipeline=mixing)
    part = section(page_of(recipe), "samples")
    boxes, names = {str(box["id"]): box for box in recipe.boxes}, recipe.content["categories"]
    assert re.search(r"from [234] images", part) and len(rows(part)) > 16
    for number, name, file, _ in rows(part):
        assert file == recipe.image(boxes[number]["image_id"]).name
        assert name == names[boxes[number]["category_id"]]["name"]


def test_names_stay_text_and_a_missing_part_says_why(recipe):
    names = ["<script>a</script>", "$x_$", "细胞"]
    for category, name in zip(recipe.content["categories"], names):
        category["name"] = name
    recipe.set_classes(names)
    page = page_of(recipe, "--quick")
    assert {row[0] for row in rows(section(page, "classes"))} == set(names)
    assert "<script" not in page and "--quick opens no image" in section(page, "samples")
    assert all(
        link.startswith(("#", "data:")) for link in re.findall('(?:src|href)="([^"]*)', page)
    )


def test_annotations_that_cannot_be_read_still_give_a_page(recipe):
    recipe.encode = lambda text: text[:-9].encode()
    recipe.val["ann_file"] = str(recipe.file)
    page = page_of(recipe)
    assert ">fails<" in page and "no annotations could be read" in section(page, "classes")
    assert "Not shown, because the errors" in section(page, "samples")


@pytest.mark.once
def test_3000_bad_annotations_give_a_small_page_that_lists_cases(recipe):
    recipe.set_boxes(lambda image: [[4, 4, 20, 20], *([n / 4, 4, -9, 20] for n in range(250))])
    page = page_of(recipe, "--quick")
    assert len(page) < 2 << 20 and "The first 300 of 3,000 cases" in page
    assert [row[0] for row in rows(section(page, "findings"))[:3]] == ["2", "3", "4"]


def split(classes, sizes=(10.0,)):
    sizes = np.array(sizes)
    return SplitStatistics("train", classes, {}, sizes, np.ones_like(sizes), np.ones(1, int), False)


@pytest.mark.once
def test_of_thousands_of_classes_both_ends_are_shown():
    table = overview_charts.class_table([split({f"c{n}": n for n in range(3000)})])
    assert (table.top[0].name, table.bottom[-1].name) == ("c2999", "c0")
    assert len(table.folded) + table.cut == table.total == 3000


@pytest.mark.once
@pytest.mark.parametrize("sizes", [[32.0], [1e-30, 16, 16, 1e30], [0.01, 0.5]])
def test_every_box_is_in_one_bar(sizes):
    chart = overview_charts.size_charts([split({"a": len(sizes)}, sizes)])[0]
    texts = chart_texts(chart.source)
    labels = [text for text in texts if re.search("under |from | to ", text)]
    assert sum(map(float, texts[-len(labels) :])) == 100
