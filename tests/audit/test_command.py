"""``mmguard audit`` on two files, and ``mmguard.audit``."""

import json
import os
import subprocess
import sys

import pytest

import mmguard
from mmguard.cli import main
from tests.audit.made_up import dataset, detect, guess, write
from tests.conftest import ROOT

pytestmark = [pytest.mark.audit, pytest.mark.core]


def arguments(paths):
    return ["audit", "--annotations", paths["annotations"], "--predictions", paths["predictions"]]


@pytest.fixture
def paths(tmp_path):
    """The first annotation has the wrong class."""
    content = dataset()
    results, first = detect(content), content["annotations"][0]
    first["category_id"] = first["category_id"] % 3 + 1
    return write(tmp_path, content, results)


def test_json_without_torch(paths):
    code = "import sys; sys.modules['torch'] = None; from mmguard.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", code, *arguments(paths), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    answer, label = json.loads(done.stdout), dataset()["annotations"][0]
    assert answer == json.loads(json.dumps(mmguard.audit(**paths).dump(), allow_nan=False))
    assert answer["format"] == 1 and list(answer["splits"]) == ["val"]
    expected = dict(kind="wrong-class", split="val", file="img_001.jpg", image_id=1)
    expected.update(annotation_id=1, bbox=label["bbox"])
    expected.update(category=dataset()["categories"][label["category_id"] - 1]["name"])
    assert {key: answer["suspects"][0][key] for key in expected} == expected


def test_a_closed_pipe_is_no_error(paths):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        command = [sys.executable, "-m", "mmguard", *arguments(paths)]
        assert not subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, cwd=ROOT).stderr


def test_the_reference_names_every_field(paths):
    def keys(value):
        if isinstance(value, dict):
            return set(value).union(*map(keys, value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    reference = (ROOT / "docs/reference/formats.md").read_text().partition("answer of audit")[2]
    assert [key for key in keys(mmguard.audit(**paths).dump()) if f"`{key}`" not in reference] == []


def test_text(paths, capsys):
    assert main(arguments(paths)) == 0
    text = capsys.readouterr().out
    assert text == f"{mmguard.audit(**paths)}\n" and text.startswith("Val: mAP 0.")
    assert "img_001.jpg: annotation 1 (" in text and len(text.splitlines()) < 45


def test_names_stay_text(tmp_path, capsys):
    content = dataset()
    content["categories"][0]["name"] = "[red]a\x1b[2J\nb"
    main(arguments(write(tmp_path, content, detect(content))))
    text = capsys.readouterr().out
    assert "[red]a\\x1b[2J\\nb" in text and "\x1b" not in text


def test_exit_status(paths, tmp_path, capsys):
    assert main(arguments(write(tmp_path, dataset(), guess(dataset()), "bad"))) == 1
    assert "finds almost nothing" in capsys.readouterr().out
    for wrong in (["audit"], arguments(paths)[:3], [*arguments(paths), "work_dir"]):
        assert main(wrong) == 2
        out, error = capsys.readouterr()
        assert not out and "mmguard audit WORK_DIR" in error
