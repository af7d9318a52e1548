"""What the command prints, writes and refuses."""

import base64
import io
import os
import re
import subprocess
import sys

import pytest
from PIL import Image

from mmguard.cli import main
from tests.conftest import ROOT
from tests.support.common import V2
from tests.support.projects import coco_set

EXPERIMENTS = ("dry_run",)


def test_the_text_has_the_worst_first_and_the_account_last(project, monkeypatch):
    monkeypatch.chdir(project.root)
    project.use(coco_set("coco.json", "JPEGImages"))
    for box in project.boxes[:5]:
        box["bbox"] = [1, 2, 0, 4]
    project.boxes[9]["id"] = 2
    status, output = project.run("--quick")
    *blocks, end = output.split("\n\n")
    names = [project.content["categories"][box["category_id"]]["name"] for box in project.boxes]
    assert status == 1 and end.endswith(".py: 1 error and 1 warning\n")
    assert blocks[0].startswith("error [id-duplicate] train, val, test: 1 annotation id used")
    assert blocks[1].splitlines() == [
        "warning [box-degenerate] train, val, test: 5 boxes without area in coco.json",
        *(
            f"  annotation {n + 1} ({names[n]}) in train_00{n // 2}.jpg "
            "is [1.0, 2.0, 0.0, 4.0]: its width is 0."
            for n in range(3)
        ),
        "  And 2 more.",
        "  The loader drops such boxes silently.",
        "  Fix or remove the annotation.",
    ]
    assert blocks[2].splitlines() == [
        "train: coco.json",
        "    images      boxes",
        "        12         24  are in the file",
        "                   -5  without width or height",
        "        12         19  reach training",
    ]


def test_strict_fails_on_a_warning(project):
    project.boxes[0]["bbox"][2] = 0
    lenient, strict = project.check("--quick"), project.check("--quick", "--strict")
    assert (lenient.status, lenient.report["passed"]) == (0, True)
    assert (strict.status, strict.report["passed"]) == (1, False)
    assert strict.report["format"] == 1
    assert strict.report["counts"] == dict(error=0, warning=1, note=0)


def test_cfg_options(project):
    changes = "model.bbox_head.num_classes=2", "--cfg-options", "load_from=absent.pth"
    found = project.check("--cfg-options", *changes).found
    assert found == [("error", "file-unreadable"), ("error", "num-classes")]


def test_the_page_shows_the_boxes_and_nothing_else_is_written(project, monkeypatch):
    monkeypatch.chdir(project.root)
    name = "<script>\x1b[2J.jpg"
    project.image(1).rename(project.images / name)
    project.content["images"][1]["file_name"] = name
    project.boxes[3]["bbox"][2] = 0
    config = project.save()

    def files():
        return {path: path.read_bytes() for path in project.root.rglob("*") if path.is_file()}

    before, terminal = files(), io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stdout", terminal)
    monkeypatch.setattr(sys, "stderr", terminal)
    assert main(["check", str(config), "--html", "report.html"]) == 0
    after = files()
    page = after.pop(project.root / "report.html").decode()
    assert after == before
    progress, _, report = terminal.getvalue().rpartition("\x1b[2K")  # which erases its line
    assert "\x1b" not in report and r"\x1b[2J.jpg" in report
    assert "\r" in progress and "\x1b[2J" not in progress
    assert "<script" not in page and "&lt;script&gt;" in page and 'class="marked"' in page
    (picture,) = re.findall(r'base64,([^"]+)', page.partition("</section>")[0])
    assert Image.open(io.BytesIO(base64.b64decode(picture))).size == (128, 96)


@pytest.mark.parametrize(
    "content, says",
    [
        (None, "config.py does not exist"),
        ("model = dict(", "cannot read"),
        ("_base_ = 'absent.py'", "absent.py"),
        ("data = train_dataloader = 3", "a setting has an unusual type"),
        ("model = dict()", "has no dataset to check"),
        ("val_evaluator = {}" if V2 else "data = dict(train={})", "It is for MMDetection"),
    ],
)
def test_a_config_that_cannot_be_checked(tmp_path, capsys, content, says):
    if content:
        (tmp_path / "config.py").write_text(content)
    assert main(["check", str(tmp_path / "config.py")]) == 2
    assert says in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [("--html", "train.json"), ("--cfg-options", "lr")])
def test_bad_arguments(arguments, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["check", "config.py", *arguments])
    assert "expected" in capsys.readouterr().err


@pytest.mark.parametrize(
    "key, value",
    [("type", None), ("ann_file", 3), ("pipeline", 3), ("metainfo", [1]), ("data_prefix", "a")],
)
def test_settings_of_the_wrong_kind_give_an_error(project, key, value):
    project.train[key] = value
    result = project.check()
    assert result.status == 1 and result.findings[0]["splits"] == ["train"]


def test_opencv_may_not_take_threads_from_torch():
    """With fewer than it was promised, the backward of a convolution hangs."""
    ask = "import ctypes, cv2; print(ctypes.CDLL('libgomp.so.1').omp_get_dynamic())"
    env = {key: value for key, value in os.environ.items() if not key.startswith("OPENCV_FOR")}

    def is_dynamic(first):
        command = [sys.executable, "-c", f"{first}\n{ask}"]
        return subprocess.run(command, env=env, cwd=ROOT, capture_output=True).stdout.strip()

    if is_dynamic("") != b"1":
        pytest.skip("this OpenCV leaves OpenMP alone")
    assert is_dynamic("from mmguard.cli import main; main(['check', 'requirements.txt'])") == b"0"
