"""The same picture in train and val, and different pictures that only look alike."""

import numpy as np
import pytest
from PIL import Image

from mmguard.data.same_pictures import find_same
from mmguard.demo.drawn import draw_dataset
from tests.support.pictures import EDITS, LOOK_ALIKES, edited, photo, saved, scenery, voc_photos


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    folder = tmp_path_factory.mktemp("train")
    return [saved(folder / f"{n}.jpg", scenery(n), [200, 100, 300, 220]) for n in range(8)]


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_copy_is_found_in_either_split(train, edit, tmp_path):
    copy = edited(train[5], edit, tmp_path / "copy.jpg")
    assert find_same([train[0], copy], train[1:]) == {1: 4}
    assert find_same(train[4:7], [copy]) == {1: 0}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
def test_different_pictures_that_look_alike_are_no_pair(kind, tmp_path):
    photos = [LOOK_ALIKES[kind](tmp_path / f"{n}.jpg", n) for n in range(8)]
    copy = edited(photos[3], "half size", tmp_path / "copy.jpg")
    assert find_same([*photos[:3], copy], photos[3:]) == ({} if kind == "blank" else {3: 0})


def test_drawn_shapes_are_no_pairs(tmp_path):
    draw_dataset(tmp_path, 100, 10)
    train, val = voc_photos(tmp_path, "train"), voc_photos(tmp_path, "val")
    assert find_same([*val, edited(train[7], "stretched", tmp_path / "a.jpg")], train) == {10: 7}


def test_one_shape_is_not_moved_to_fit_another(tmp_path):
    photos = []
    for number, (left, right) in enumerate([(30, 80), (34, 88)]):
        pixels = np.full((96, 128), 40)
        pixels[20:70, left:right] = 200
        photos.append(saved(tmp_path / f"{number}.png", pixels, [left, 20, right, 70]))
    assert find_same(photos[:1], photos[1:]) == {}


@pytest.mark.parametrize("mode", ["P", "RGBA", "CMYK", "I;16"])
def test_other_kinds_of_pixels(train, mode, tmp_path):
    with Image.open(train[2].path) as image:
        deep = Image.fromarray(np.array(image.convert("L"), np.uint16) * 200)
        (deep if mode == "I;16" else image.convert(mode)).save(tmp_path / "copy.tif")
    assert find_same([photo(tmp_path / "copy.tif")], train) == {0: 2}


def test_thousands_of_equal_images_give_one_pair(train):
    assert list(find_same([train[1], train[0]], [train[0]] * 5000)) == [1]


def test_bccd_has_one_field_of_cells_in_both_splits(bccd):
    val, train = (voc_photos(bccd, split) for split in ("val", "train"))
    pairs = [(val[index].path, train[n].path) for index, n in find_same(val, train).items()]
    assert [[path[-7:-4] for path in pair] for pair in pairs] == [["230", "257"]]
