"""What real runners wrote, and the advice for it, followed to the letter."""

import io
import json
import os
import re
import runpy
import shutil
import signal
import subprocess
import sys
import time
import traceback
import types
from contextlib import redirect_stderr, redirect_stdout
from functools import partialmethod
from importlib.util import find_spec
from pathlib import Path

import pytest

mmdet = pytest.importorskip("mmdet")

from mmguard.cli import main  # noqa: E402
from mmguard.demo.drawn import add_box  # noqa: E402
from mmguard.errors import entry  # noqa: E402
from tests.explain import logs  # noqa: E402
from tests.support import faults  # noqa: E402
from tests.support.common import SGD, V2, At  # noqa: E402
from tests.support.detectors import tiny_ssd  # noqa: E402
from tests.support.generations import make_run  # noqa: E402
from tests.support.ranks import CONTEXT  # noqa: E402
from tests.support.recipes import Recipe  # noqa: E402
from tests.support.records import load, nonfinite, read_findings  # noqa: E402

pytestmark = [pytest.mark.mmdet2, pytest.mark.usefixtures("coco"), pytest.mark.slow]
TOOLS = Path(mmdet.__file__).parent / ".mim/tools"
GUARD = dict(type="NanGuardHook", checked_iterations=0, check_first=False, max_consecutive_skips=2)


def spoil_statistics(runner, batch):
    """The training loss does not use these, so no log shows it."""
    faults.detector(runner).backbone.bn1.running_var.fill_(faults.NAN)


FAULTS = {
    "kill": lambda runner, batch: os.kill(os.getpid(), signal.SIGKILL),
    "wait": lambda runner, batch: (print("waiting", flush=True), time.sleep(600))[1],
    "bug": lambda runner, batch: faults.raise_bug(),
    "pixel": faults.nan_pixel,
    "statistics": spoil_statistics,
}


def execute(arguments, output, planted, switches):
    """Run a script in a process of its own. A config's ``Planted`` hook makes the given faults."""
    from mmdet.models.dense_heads import SSDHead

    import mmguard.integrations

    class Planted(At):
        def __init__(self):
            super().__init__(list(planted), lambda r, batch: FAULTS[planted[r.iter + 1]](r, batch))

    if V2:
        import mmcv.runner
        from mmcv.runner import HOOKS

        mmcv.runner.epoch_based_runner.time = types.SimpleNamespace(sleep=lambda seconds: None)
        runner = mmcv.runner.IterBasedRunner  # which would load onto a GPU
        runner.resume = partialmethod(runner.resume, map_location="cpu")
        mmcv.runner.iter_based_runner.time = mmcv.runner.epoch_based_runner.time
    else:
        from mmengine.registry import HOOKS

        SSDHead.loss_cls = None  # mmdet 3.3.0 cannot predict without it
    assert mmguard.NanGuardHook
    if switches is not None:  # a printed command must bring what it needs
        del os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"]
        os.environ.update(switch.split("=") for switch in switches)
    HOOKS.register_module(module=Planted)
    os.dup2(os.open(output, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 1)
    os.dup2(1, 2)
    sys.argv = list(map(str, arguments))
    runpy.run_path(sys.argv[0], run_name="__main__")


class Job:
    """A tiny SSD that trains for epochs of six iterations, and saves after each."""

    def __init__(self, root, clean, hooks=(), lr_jump=None, name="work", epochs=4):
        self.root, self.folder, self.console = root, root / name, root / "console.txt"
        self.recipe = recipe = Recipe(root / "data", clean)
        recipe.use_voc()
        recipe.set_epochs(epochs)
        recipe.config["model"], recipe.hooks = tiny_ssd(), [dict(type="Planted"), *hooks]
        if V2:
            recipe.config.update(
                checkpoint_config=dict(interval=1),
                log_config=dict(interval=2, hooks=[dict(type="TextLoggerHook")]),
                evaluation=dict(interval=2, metric="mAP"),
                workflow=[("train", 1)],
                log_level="INFO",
                load_from=None,
                resume_from=None,
            )
            recipe.own = "data = dict(workers_per_gpu=0, val_dataloader=dict(workers_per_gpu=0))"
            if lr_jump:
                recipe.config["lr_config"] = dict(policy="step", step=[2], gamma=lr_jump)
        else:
            recipe.config["train_cfg"]["val_interval"] = 2
            recipe.config.update(
                default_hooks=dict(logger=dict(type="LoggerHook", interval=2)),
                visualizer=dict(type="Visualizer", vis_backends=[dict(type="LocalVisBackend")]),
                log_processor=dict(window_size=2),
                randomness=dict(seed=0),
            )
            if lr_jump:
                jump = dict(type="MultiStepLR", milestones=[2], gamma=lr_jump)
                recipe.config["param_scheduler"] = [jump]
        self.config = recipe.save()

    def start(self, script, *arguments, planted=(), switches=None):
        while any(self.folder.glob(f"{time.strftime('%Y%m%d_%H%M%S')}*")):
            time.sleep(0.1)  # a runner names its log by the second
        words = [script, *arguments, *["--seed", "0"] * (V2 and script.name == "train.py")]
        process = CONTEXT.Process(
            target=execute, args=(words, self.console, dict(planted), switches)
        )
        process.start()
        return process

    def run(self, *arguments, **settings):
        process = self.start(*arguments, **settings)
        process.join()
        return process.exitcode

    def train(self, planted=()):
        return self.run(TOOLS / "train.py", self.config, "--work-dir", self.folder, planted=planted)

    def follow(self, text):
        """Do what the screen says: save its lines, and have a shell read its command."""
        lines = text.split("\nTo go on\n")[1].split("\n\n")[0].splitlines()
        config, command = (line for line in lines if not line.startswith(" ")), lines[-1]
        for line in (line for line in lines if line.startswith("  Save as ")):
            (file,) = as_bash_reads(line[len("  Save as ") : -1])
            Path(file).write_text("\n".join(config))
        switches, _, rest = command.partition("python ")
        script, *arguments = as_bash_reads(rest)
        assert self.run(Path(script), *arguments, switches=switches.split()) == 0, (
            self.console.read_text()
        )
        return Path(dict(zip(arguments, arguments[1:])).get("--work-dir", self.folder))


def as_bash_reads(words):
    printed = subprocess.check_output(["bash", "-c", f"printf '%s\\0' {words}"])
    return list(map(os.fsdecode, printed.split(b"\0")[:-1]))


def explain(folder, *arguments):
    with redirect_stdout(io.StringIO()) as output:
        status = main(["explain", str(folder), *map(str, arguments)])
    return status, output.getvalue()


def told(folder):
    return " ".join(explain(folder, "-v")[1].split())


def report(folder):
    return json.loads(explain(folder, "--json")[1])


def checkpoint(folder):
    found = report(folder)["checkpoint"]
    return found and Path(found["path"]).name


def test_a_stock_run_while_it_runs_when_killed_when_resumed_and_beside_others(tmp_path, clean):
    job = Job(tmp_path, clean)
    arguments = TOOLS / "train.py", job.config, "--work-dir", job.folder
    process = job.start(*arguments, planted={17: "wait"})
    try:
        while not (job.console.exists() and "waiting\n" in job.console.read_text()):
            assert process.is_alive(), job.console.read_text()
            time.sleep(0.1)
        status, text = explain(job.folder)
        assert status == 0 and "To go on" not in text
        assert text.startswith("The run is still running, at epoch 3, iteration 4 (of 4 epochs).")
    finally:
        process.kill()
        process.join()

    status, text = explain(job.folder)
    ending = report(job.folder)["ending"]
    assert (status, ending["how"], ending["position"]["step"]) == (1, "unfinished", 16)
    assert "crashed or was killed" in told(job.folder) and len(text.splitlines()) <= 24
    assert checkpoint(job.folder) == "epoch_2.pth"
    assert job.follow(text) == job.folder

    status, text = explain(job.folder)
    assert status == 0 and text.startswith("The run finished its 4 epochs.")
    resumed = report(job.folder)
    assert resumed["loss_lines"] == 12 and checkpoint(job.folder) == "epoch_4.pth"
    assert [start["resumed_at"] for start in resumed["starts"]] == [None, 12]

    if not V2:  # where a test leaves a log, and each start has a folder
        first = job.folder / resumed["starts"][0]["name"]
        assert report(first)["ending"]["how"] == "unfinished" and checkpoint(first) == "epoch_2.pth"
        weights = job.folder / "epoch_4.pth"
        assert job.run(TOOLS / "test.py", job.config, weights, "--work-dir", job.folder) == 0
        assert report(job.folder)["summary"] == resumed["summary"]
        assert "A later test" in told(job.folder) and explain(job.folder)[0] == 0

    assert job.train({9: "bug"}) == 1
    fresh = report(job.folder)
    assert [start["in_run"] for start in fresh["starts"]][-2:] == [False, True]
    assert fresh["loss_lines"] == 4 and checkpoint(job.folder) == "epoch_1.pth"
    assert {one["reason"] for one in fresh["rejected_checkpoints"]} == {"is from another run"}
    assert "ValueError" not in told(job.folder)
    shutil.copy(job.console, job.folder / "slurm-7.out")
    assert report(job.folder)["ending"]["how"] == "crashed"
    assert "ValueError: a bug of the user's" in told(job.folder)


def test_a_stock_run_that_diverged_goes_on_from_before_that(tmp_path, clean):
    name = "my run $HOME, 细胞" + "'s" * (not V2)  # MMCV 1.x cannot dump a config with a quote
    job = Job(tmp_path, clean, lr_jump=3e3, name=name, epochs=8)
    job.train()
    assert nonfinite(load(job.folder / "epoch_4.pth")["state_dict"])
    status, text = explain(job.folder)
    assert status == 1 and checkpoint(job.folder) == "epoch_2.pth"
    assert "A resume that names no file would take epoch_" in text
    assert "rollback=True" in text and "Planted" in text if V2 else "*_base_.custom_hooks" in text
    folder = job.follow(text)
    after = report(folder)
    assert (
        after["passed"] and after["counters"]["rollbacks"] and checkpoint(folder) == "epoch_8.pth"
    )
    assert float(re.search(r"The loss went from \S+ to (\S+)\. ", told(folder))[1]) < 10


def test_a_stop_names_the_command_whose_advice_finishes_the_run(tmp_path, clean):
    job = Job(tmp_path, clean, [GUARD], lr_jump=3e3, name="a b")
    add_box(job.recipe.root, "train_002", "disc", (9, 9, 9, 9))
    assert job.train({3: "pixel"}) == 1
    *_, summary, stop = read_findings(job.folder / "mmguard/findings.jsonl")
    last_line = job.console.read_text().strip().splitlines()[-1]
    assert as_bash_reads(last_line.split(": ", 1)[1]) == ["mmguard", "explain", str(job.folder)]

    (status, text), found = explain(job.folder), report(job.folder)
    assert status == 1 and text.startswith("The run was stopped by mmguard at epoch ")
    assert found["ending"]["code"] == stop["code"] == "skip-limit"
    for name in ("dropped", "skipped"):
        assert found["counters"][name] == summary["counters"][name] > 0
    assert "in train_002.jpg" in text and checkpoint(job.folder) == "epoch_2.pth"
    pages = [path.read_text() for path in job.folder.glob("mmguard/incident_*/report.html")]
    assert len(pages) > 2 and all("mmguard [skip-limit]" in p for p in pages)

    folder = job.follow(text)
    after = report(folder)
    assert after["passed"] and checkpoint(folder) == "epoch_4.pth"
    assert after["counters"]["skipped"] == 0 and checkpoint(job.folder) == "epoch_2.pth"


def test_with_the_hook_a_crash_and_a_kill_are_told_apart(tmp_path, clean):
    job = Job(tmp_path, clean, [GUARD])
    assert job.train({3: "pixel", 9: "bug"}) == 1
    crashed = report(job.folder)
    assert crashed["ending"]["how"] == "crashed" and crashed["counters"]["exact"]
    assert "ValueError: a bug of the user's" in told(job.folder)
    (page,) = job.folder.glob("mmguard/incident_*/report.html")
    (error,) = (one for one in report(job.console)["findings"] if one["severity"] == "error")
    assert error["details"][0] == "ValueError: a bug of the user's"
    assert "crashed in or after epoch 2, iteration 2: ValueError: a bug" in page.read_text()

    _, script, *arguments = as_bash_reads(crashed["next"]["command"])
    assert job.run(Path(script), *arguments, planted={10: "pixel", 15: "kill"}) == -signal.SIGKILL
    killed = report(job.folder)
    assert killed["ending"]["how"] == "unfinished" and "probably killed" in told(job.folder)
    assert (killed["counters"]["skipped"], killed["counters"]["exact"]) == (2, False)
    (other,) = set(job.folder.glob("mmguard/incident_*/report.html")) - {page}
    assert "its process was killed" in other.read_text() and "crashed" in page.read_text()


@pytest.mark.torch_new
@pytest.mark.parametrize("toolbox", ["mmdet", "mmseg"])
def test_the_printed_resume_goes_on_from_the_good_checkpoint(tmp_path, clean, monkeypatch, toolbox):
    """MMSegmentation's script, which can train any model, resumes in another way."""
    package = find_spec(toolbox) or pytest.skip(f"needs {toolbox}")
    shutil.copytree(Path(package.origin).parent / ".mim/tools", tmp_path / "tools")
    monkeypatch.chdir(tmp_path)
    job = Job(tmp_path, clean, epochs=3)
    job.train({9: "statistics", 15: "kill"})
    job.follow(explain(job.folder)[1])
    after = report(job.folder)
    assert after["passed"] and [start["resumed_at"] for start in after["starts"]] == [None, 6]


@pytest.mark.parametrize("faults, status", [({}, 0), ({15: "statistics"}, 1)])
def test_a_finished_run_fails_if_only_its_checkpoint_shows_nan(faults, status, tmp_path, clean):
    job = Job(tmp_path, clean, epochs=3)
    job.train(faults)
    assert explain(job.folder)[0] == status


def test_a_checkpoint_is_judged_by_its_weights_where_no_log_shows_the_fault(tmp_path, clean):
    job = Job(tmp_path, clean)
    job.train({15: "statistics", 21: "kill"})
    (bad,) = report(job.folder)["rejected_checkpoints"]
    assert bad["reason"] == "has NaN or infinity in backbone.bn1.running_var"
    assert checkpoint(job.folder) == "epoch_2.pth"
    good = job.folder / "epoch_2.pth"
    good.write_bytes(good.read_bytes()[:-100])
    assert checkpoint(job.folder) == "epoch_1.pth" and "is cut off" in told(job.folder)


def test_a_run_by_iterations_goes_on_and_is_evaluated_after_its_last_validation_failed(
    tmp_path, clean
):
    job = Job(tmp_path, clean, [GUARD])
    config, image = job.recipe.config, job.recipe.images / "val_001.jpg"
    if V2:
        config.update(runner=dict(type="IterBasedRunner", max_iters=12))
        config["checkpoint_config"]["interval"], config["evaluation"]["interval"] = 4, 12
    else:
        config.update(train_cfg=dict(by_epoch=False, max_iters=12, val_interval=12))
        config["default_hooks"]["checkpoint"] = dict(
            type="CheckpointHook", by_epoch=False, interval=4
        )
        config["log_processor"]["by_epoch"] = False
    job.config = job.recipe.save()
    assert job.train({7: "bug"}) == 1
    assert checkpoint(job.folder) == "iter_4.pth"

    _, script, *arguments = as_bash_reads(report(job.folder)["next"]["command"])
    content = image.read_bytes()
    image.write_bytes(b"no image")
    assert job.run(Path(script), *arguments) == 1
    status, text = explain(job.folder)
    assert status == 1 and "evaluate the last checkpoint" in text, text
    assert checkpoint(job.folder) == "iter_12.pth" and entry("image").meaning in text

    image.write_bytes(content)
    job.follow(text)
    assert "mAP" in job.console.read_text()
    assert V2 or re.search(r"A later test, \S+ finished", told(job.folder))


def test_a_run_without_boxes_is_sent_to_the_check_which_finds_why(tmp_path, clean, monkeypatch):
    job = Job(tmp_path, clean)
    job.recipe.set_classes(("Disc", "Square", "Triangle"))
    job.recipe.train.update(dict(filter_empty_gt=False) if V2 else dict(filter_cfg=None))
    job.config = job.recipe.save()
    job.train()
    found = report(job.folder)
    assert found["ending"]["how"] == "finished" and not found["passed"]

    program, *arguments = as_bash_reads(found["next"]["command"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with redirect_stdout(io.StringIO()) as output:
        assert (program, main(arguments)) == ("mmguard", 1)
    assert "[class-" in output.getvalue() and "'disc'" in output.getvalue()


@pytest.mark.parametrize(
    ("mistake", "codes", "place"),
    [
        ("none", [], "6 loss lines, up to epoch 1, iteration 6"),
        ("rate", ["bce-range"], "focal_loss.py"),
        ("image", ["image"], "in imfrombytes"),
    ],
)
def test_output_of_a_real_run(data, tmp_path, mistake, codes, place):
    settings = (
        dict(model="tood", optimizer=dict(SGD, lr=10.0), epochs=2) if mistake == "rate" else {}
    )
    if mistake == "image":
        (data / "JPEGImages/train_005.jpg").write_bytes(b"")
    output = io.StringIO()
    with redirect_stdout(output), redirect_stderr(output):
        try:
            make_run(tmp_path / "run", data, hooks=(), **settings).train()
        except Exception:
            traceback.print_exc()
    assert logs.codes(output.getvalue()) == codes
    assert place in logs.told(output.getvalue())
