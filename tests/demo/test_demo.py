"""``mmguard demo --data``. The tests of the installed package run it on its own data."""

import re

import pytest

from mmguard.cli import main
from mmguard.demo.voc import read_voc_folder


def row(output, label):
    """Return the stock and the guarded cell of a row of the table."""
    block = re.search(rf"^{label}(.*?)(?=^---|^$|\Z)", output, re.MULTILINE | re.DOTALL)[1]
    columns = zip(*(line.split("|") for line in block.splitlines()))
    return [" ".join(" ".join(column).split()) for column in columns]


@pytest.mark.slow
def test_bccd_poisons_stock_ssd_and_not_the_guarded_one(bccd, tmp_path, capsys):
    assert main(["demo", "--data", str(bccd), "--epochs", "3", "--work-dir", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    stock, guarded = row(output, "What happened")
    assert re.search(r"NaN or inf in \d+ of \d+ weight tensors", stock)
    assert guarded == "ran all 156 iterations dropped 3 boxes all weights finite"
    assert row(output, "What was named") == ["nothing", "BloodImage_00343.jpg: box-degenerate"]
    stock, guarded = map(float, row(output, "Final mAP"))
    assert stock == 0 and guarded > 0.3


@pytest.mark.slow
def test_a_healthy_folder_without_split_lists_and_with_an_odd_name(data, tmp_path, capsys):
    for path in data.glob("ImageSets/Main/*"):
        path.unlink()
    folder = data.rename(tmp_path / "my {données} 100%")
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert main(["demo", "--data", str(folder), "--epochs", "1", "--work-dir", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    assert "on 12 images" in output and "every fifth image (4)" in output
    assert row(output, "What happened") == ["ran all 3 iterations all weights finite"] * 2
    assert len(set(row(output, "Final mAP"))) == 1
    assert files == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_split_lists_as_windows_saves_them(encoding, data):
    text = "train_000\r\n\r\n train_001 \r\n\r\n"
    (data / "ImageSets/Main/train.txt").write_bytes(text.encode(encoding))
    assert read_voc_folder(data).train == ["train_000", "train_001"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("</annotation>", "", "is not XML: no element found: line 1"),
        ("<width>128", "<width>128.0", "<width> is '128.0'"),
        ("</xmin>", ",5</xmin>", "object 1: <xmin> is '"),
        ("ymax>", "bottom>", "object 1: <ymax> is missing"),
    ],
)
def test_an_annotation_that_the_stock_loader_would_trip_on_is_named(
    old, new, message, data, capsys
):
    path = data / "Annotations/train_003.xml"
    path.write_text(path.read_text().replace(old, new))
    assert main(["demo", "--data", str(data)]) == 2
    error = capsys.readouterr().err
    assert str(path) in error and message in error


def test_wrong_folders_are_named(data, tmp_path, capsys):
    assert main(["demo", "--data", str(tmp_path)]) == 2
    assert "Annotations is not a folder" in capsys.readouterr().err
    assert main(["demo", "--work-dir", str(tmp_path)]) == 2
    assert "data exists already" in capsys.readouterr().err
    for path in data.glob("JPEGImages/*"):
        path.rename(path.with_suffix(".png"))
    assert main(["demo", "--data", str(data)]) == 2
    assert "only files that end in .jpg" in capsys.readouterr().err
