"""What an incident folder holds, and the bounds on it."""

import errno
import json
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest

from mmguard.demo.drawn import CLASSES, add_box
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.records import differences
from tests.support.runs import voc


class Page(HTMLParser):
    """The text of a report, and each element as its tag and attributes."""

    def __init__(self, folder):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed((folder / "report.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, tag, kind=None):
        return sum(t == tag and kind in (None, a.get("class")) for t, a in self.elements)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_report_has_the_finding_the_marked_image_and_the_curves(engine_run, clean):
    guarded = engine_run(voc(clean), [At(4, faults.huge_pixel), GUARD]).train()
    (folder,) = guarded.incidents
    assert names(folder) == ["batch.pt", "incident.json", "model.pt", "report.html", "weights.pt"]
    page = Page(folder)
    assert f"the cause {image(clean, 7)}" in page.text and "Fix that file" in page.text
    assert page.count("svg", "picture") == 2 and page.count("figure", "guilty") == 1
    assert page.count("polygon") == 4 and page.count("circle", "marked") == 1
    assert page.count("svg", "curve") == 3
    losses = guarded.runner.message_hub.get_scalar("train/loss").data[0][:3]
    assert all(f"step {step}: {loss:.4g}" in page.text for step, loss in enumerate(losses, 1))
    facts = json.loads((folder / "incident.json").read_text())
    assert facts["format"] == 1 and facts["finding"]["files"] == [image(clean, 7)]


def test_without_pillow_the_report_has_the_boxes_alone(engine_run, clean, monkeypatch):
    hide = At(4, lambda *_: monkeypatch.setitem(sys.modules, "PIL", None))
    guarded = engine_run(voc(clean), [hide, At(4, faults.huge_pixel), GUARD]).train()
    page = Page(*guarded.incidents)
    assert (page.count("polygon"), page.count("image")) == (4, 0) and "install Pillow" in page.text


def test_names_stay_text_and_nothing_is_loaded(engine_run, data, tmp_path):
    name = "<img src=x onerror=alert(1)> & 细胞"
    root = data.rename(tmp_path / "<script>'a\" &amp; b")
    add_box(root, "train_002", "disc", (9, 9, 9, 9))
    for path in root.glob("Annotations/*.xml"):
        escaped = name.replace("&", "&amp;").replace("<", "&lt;")
        path.write_text(path.read_text().replace(">disc<", f">{escaped}<"), encoding="utf-8")
    classes = tuple(name if known == "disc" else known for known in CLASSES)
    page = Page(*engine_run(voc(root, metainfo=dict(classes=classes))).train().incidents)
    assert name in page.text and image(root, 2) in page.text
    assert page.count("script") == page.count("img") == page.count("link") == 0
    targets = [a[key] for _, a in page.elements for key in ("href", "src") if key in a]
    assert len(targets) == 2 and all(target.startswith("data:image/jpeg") for target in targets)
    assert page.count("tr", "marked") == page.count("g", "marked") == 1


def test_a_run_keeps_three_of_a_kind(engine_run, data):
    for number in range(0, 12, 2):
        add_box(data, f"train_{number:03}", "disc", (9, 9, 9, 9))
    guarded = engine_run(
        voc(data), [At(6, faults.nan_gradient), dict(GUARD, max_skip_share=1)]
    ).train()
    kinds = [path.name.rsplit("_", 1)[1] for path in guarded.incidents]
    assert kinds == ["box-degenerate"] * 3 + ["grad-nonfinite"] and len(guarded.findings) == 7


def test_the_cap_costs_first_the_weights_then_the_incident_and_deletes_nothing(engine_run, clean):
    hooks = [At(2, faults.huge_pixel)]
    (whole,) = engine_run(voc(clean), [*hooks, GUARD]).train().incidents
    size = sum(path.stat().st_size for path in whole.iterdir() if path.name != "weights.pt")
    capped = dict(GUARD, max_incident_gb=1.2 * size / 1e9)
    first = engine_run(voc(clean), [*hooks, capped]).train()
    (light,) = first.incidents
    assert names(light) == [name for name in names(whole) if name != "weights.pt"]

    second = engine_run(voc(clean), [*hooks, capped], folder=first.folder).train()
    assert second.incidents == [light] and "have reached max_incident_gb" in second.logged()[0]
    assert second.counters["skipped"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("when", ["nearly full", "full while writing"])
def test_a_full_disk_costs_one_warning_and_leaves_no_part(when, engine_run, clean, monkeypatch):
    def write_bytes(path, content):
        path.write_text("part")
        raise OSError(errno.ENOSPC, "No space left on device")

    hooks = [At([2, 4], faults.huge_pixel), GUARD]
    reference = engine_run(voc(clean), hooks).train()
    if when == "nearly full":
        usage = shutil.disk_usage(clean)._replace(free=10_000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    else:
        monkeypatch.setattr(Path, "write_bytes", write_bytes)
    guarded = engine_run(voc(clean), hooks).train()
    assert names(guarded.folder / "mmguard") == ["findings.jsonl"]
    assert sum("cannot save an incident" in line for line in guarded.logged()) == 1
    assert guarded.counters["skipped"] == 2 and differences(guarded, reference) == []
