"""The guard records how a run ends, for its incidents' pages and for ``mmguard explain``."""

import html
import json
import logging
import re
import shlex
from pathlib import Path

import pytest
import torch

from mmguard import GuardError
from mmguard.cli import main
from tests.support.loops import NAN, Loop, batches


class Unspeakable(Exception):
    def __str__(self):
        raise RuntimeError("no words")


def with_bad_batch(count=4):
    data = batches(count)
    data[1][0][0].fill_(NAN)
    return data


def raising(error):
    def fault(loop):
        raise error

    return {4: fault}


def ending_on_page(folder):
    page = sorted(folder.glob("mmguard/incident_*/report.html"))[0].read_text()
    return html.unescape(re.search(r'<p id="ending">([^<]*)</p>', page)[1])


def explained(folder, capsys):
    capsys.readouterr()
    status = main(["explain", str(folder), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "error, how, says",
    [
        (ValueError("</p><b>\\1"), "crashed", r"ValueError: </p><b>\1"),
        (KeyboardInterrupt(), "interrupted", "KeyboardInterrupt"),
    ],
)
def test_an_error_passes_and_is_recorded(tmp_path, capsys, error, how, says):
    with pytest.raises(type(error)) as raised:
        Loop(tmp_path).guarded(with_bad_batch(), raising(error))
    assert raised.value is error
    assert ending_on_page(tmp_path).endswith(f"{how} in or after iteration 3: {says}")
    status, report = explained(tmp_path, capsys)
    assert (status, report["ending"]["how"], report["counters"]["skipped"]) == (1, how, 1)
    assert report["next"]["advice"].endswith("tart your script again.")


def test_a_guard_that_is_entered_for_each_epoch(tmp_path, capsys):
    loop = Loop(tmp_path)
    guard = loop.new_guard()
    for epoch, data in enumerate([with_bad_batch(2), batches(2)], 1):
        with guard:
            for batch in data:
                guard.step(loop.loss_fn, batch)
            assert "its process was killed" in ending_on_page(tmp_path)
        assert ending_on_page(tmp_path).endswith(f"without an error after iteration {2 * epoch}.")
    status, report = explained(tmp_path, capsys)
    assert (status, report["ending"]["how"], report["next"]) == (0, "finished", None)


def test_a_stop_gives_the_command_which_finds_the_scripts_checkpoint(tmp_path, capsys):
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    loop = Loop(folder, on_fault="raise")

    def save(loop):
        state = dict(model=loop.model.state_dict(), optimizer=loop.optimizer.state_dict())
        torch.save(dict(state, guard=loop.guard.state_dict()), folder / "last.pt")

    with pytest.raises(GuardError) as stop:
        loop.guarded(with_bad_batch(), {2: save})
    command = shlex.split(str(stop.value).split("The whole run: ")[1])
    assert command == ["mmguard", "explain", str(folder)]
    assert "[input-nonfinite]" in ending_on_page(folder)
    status, report = explained(folder, capsys)
    assert (status, report["ending"]["code"]) == (1, "input-nonfinite")
    assert report["checkpoint"] == dict(path=str(folder / "last.pt"), step=1)


def test_a_stop_that_was_caught_does_not_hide_a_later_crash(tmp_path, caplog):
    loop, (_, bad, good, _) = Loop(tmp_path, on_fault="raise"), with_bad_batch()
    with caplog.at_level(logging.INFO), pytest.raises(ValueError), loop.new_guard() as guard:
        with pytest.raises(GuardError):
            guard.step(loop.loss_fn, bad)
        guard.step(loop.loss_fn, good)
        raise ValueError("later")
    assert caplog.messages[-1] == "mmguard: the run ends here (crashed)\n  ValueError: later"
    assert ending_on_page(tmp_path).endswith("ValueError: later")


def test_a_run_without_faults_writes_nothing_when_it_crashes(tmp_path):
    with pytest.raises(ValueError):
        Loop(tmp_path).guarded(batches(4), raising(ValueError()))
    assert not list(tmp_path.iterdir())


def test_an_error_that_cannot_be_quoted_still_passes(tmp_path):
    loop = Loop(tmp_path)
    with pytest.raises(Unspeakable):
        loop.guarded(batches(4), raising(Unspeakable()))
    assert "cannot record how the run ended" in loop.logged()[-1]


def test_a_full_disk_at_the_end_costs_one_warning_and_leaves_the_page_whole(tmp_path, monkeypatch):
    def write_bytes(path, content):
        path.write_text("part")
        raise OSError("No space left on device")

    fill = {4: lambda loop: monkeypatch.setattr(Path, "write_bytes", write_bytes)}
    loop = Loop(tmp_path).guarded(with_bad_batch(), fill)
    assert sum("cannot update an incident's page" in line for line in loop.logged()) == 1
    assert "its process was killed" in ending_on_page(tmp_path)
    assert not list(tmp_path.glob("mmguard/*/.*"))
