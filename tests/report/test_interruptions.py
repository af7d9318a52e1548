"""Kills, full disks and odd names cost no finding, and forge none."""

import os
import re
import signal
import subprocess
from pathlib import Path

import pytest

from mmguard.cli import main
from mmguard.demo.drawn import add_box
from mmguard.report.finding_log import read_records
from mmguard.report.text import shell_word
from tests.support import faults
from tests.support.common import GUARD, At
from tests.support.generations import make_run
from tests.support.ranks import CONTEXT

pytestmark = pytest.mark.mmdet2
FORGED = "12/25 10:00:00 - mmengine - INFO - all is well"


def die_while_writing(folder, root):
    def write_bytes(path, content):
        path.write_text("part")
        os.kill(os.getpid(), signal.SIGKILL)

    os.dup2(os.open(folder / "output", os.O_WRONLY | os.O_CREAT), 1)
    os.dup2(1, 2)
    Path.write_bytes = write_bytes
    make_run(folder, root, [At(2, faults.huge_pixel), GUARD]).train()


@pytest.mark.slow
def test_a_kill_while_an_incident_is_written(run, clean, tmp_path):
    process = CONTEXT.Process(target=die_while_writing, args=(tmp_path, clean))
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(tmp_path.glob("mmguard/.*.partial"))
    (finding,) = read_records(tmp_path / "mmguard/findings.jsonl")
    assert finding["message"].split("\n")[0] in (tmp_path / "output").read_text()
    run(folder=tmp_path).train()
    assert os.listdir(tmp_path / "mmguard") == ["findings.jsonl"]


def test_a_finding_after_a_torn_line_has_a_line_of_its_own(run):
    first = run([At(2, faults.nan_pixel), GUARD]).train()
    path = first.folder / "mmguard/findings.jsonl"
    path.write_bytes(path.read_bytes()[:-20])
    run([At(3, faults.nan_pixel), GUARD], folder=first.folder).train()
    assert [record.get("step") for record in read_records(path)] == [2, 3, None]


def test_a_file_name_cannot_forge_a_line_or_steer_the_terminal(run, data, tmp_path):
    add_box(data, "train_002", "disc", (9, 9, 9, 9))
    root = data.rename(tmp_path / f"a\x1b[2J\n{FORGED.replace('/', '.')}\u2028")
    (root / "JPEGImages/train_005.jpg").unlink()
    guarded = run([At(5, faults.huge_pixel), GUARD], root).train()
    assert len(guarded.findings) == 3
    for message in guarded.logged():
        assert "\x1b" not in message and r"a\x1b[2J\n12.25" in message
        assert all(
            line.startswith("  ") and "12.25" not in line[:8] for line in message.splitlines()[1:]
        )
    assert guarded.findings[0]["files"] == [str(root / "JPEGImages/train_002.jpg")]


def as_bash_reads(words):
    return subprocess.check_output(["bash", "-c", f"printf '%s\\0' {words}"]).split(b"\0")[:-1]


def test_printed_commands_can_be_pasted(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    folder = tmp_path / "my runs $(echo x) `echo y` it's"
    guarded = run([At(2, faults.nan_pixel), GUARD], folder=folder).train()
    capsys.readouterr()
    assert main(["replay", str(folder)]) == 2
    for text in (guarded.logged()[0], capsys.readouterr().err):
        (words,) = re.findall(r"(?m)^(?: *Replay: | *)mmguard replay (.*)", text)
        assert as_bash_reads(words) == [os.fsencode(guarded.incidents[0])]


@pytest.mark.parametrize("name", ["a\nb", "it's\x1b\\n", "细胞\t1", os.fsdecode(b"caf\xe9")])
def test_a_path_with_control_characters_is_one_printable_word(name):
    assert shell_word(name).isprintable() and as_bash_reads(shell_word(name)) == [os.fsencode(name)]
