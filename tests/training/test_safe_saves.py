"""A checkpoint that loads always remains, and a healthy save leaves the files that stock leaves."""

import itertools
import os
import random
import resource
import shutil
import signal
import stat
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mmguard.training.safe_saves import SafeSaves
from tests.support.common import D2, GUARD, V2, At

pytestmark = [pytest.mark.mmdet2, pytest.mark.oldest]
FILE_CALLS = (open, os.remove, os.unlink, os.replace, os.symlink)
POINTER = "latest.pth" if V2 else "last_checkpoint"


def make_saver(runner, **settings):
    """Return a function that saves a periodic checkpoint, the best one, and own.pth by hand."""
    if D2:
        from fvcore.common.checkpoint import PeriodicCheckpointer

        periodic = PeriodicCheckpointer(runner.checkpointer, 1, max_to_keep=1)
        return lambda: [*map(runner.checkpointer.save, ["best", "own"]), periodic.step(runner.iter)]
    settings.update(interval=1, by_epoch=False, max_keep_ckpts=1)
    best = dict(save_best="score", rule="greater")
    if V2:
        from mmcv.runner import CheckpointHook, EvalHook

        hook = CheckpointHook(**settings)
        scorer = EvalHook(torch.utils.data.DataLoader([0]), by_epoch=False, **best)
        hook.before_run(runner), scorer.before_run(runner)
        return lambda: [
            scorer._save_ckpt(runner, runner.iter),
            runner.save_checkpoint(runner.work_dir, "own.pth", create_symlink=False),
            hook.after_train_iter(runner),
        ]
    from mmengine.hooks import CheckpointHook

    hook = CheckpointHook(**settings, **best)
    hook.before_train(runner)
    return lambda: [
        hook.after_val_epoch(runner, dict(score=runner.iter)),
        runner.save_checkpoint(out_dir=runner.work_dir, filename="own.pth"),
        hook.after_train_iter(runner, 0),
    ]


def train_and_save(run, guard, then, **settings):
    """Save before the second iteration, and call ``then(save, folder)`` before the third."""
    savers = []

    def first(runner, batch):
        savers.append(make_saver(runner, **settings))
        savers[0]()

    def second(runner, batch):
        then(savers[0], made.folder)

    made = run([At(2, first), At(3, second), *guard], iterations=3)
    return made.train()


def loads(path):
    try:
        with open(path, "rb") as file:
            return bool(
                torch.load(file, **({"weights_only": False} if torch.__version__ > "2" else {}))
            )
    except Exception:
        return False


def is_whole(folder):
    pointer = folder / POINTER
    latest = pointer if V2 else folder / pointer.read_text()
    return loads(latest) and loads(folder / "own.pth") and any(map(loads, folder.glob("best*")))


def kill_after_file_call(number):
    calls = itertools.count()

    def count(frame, event, function):
        if event == "c_return" and function in FILE_CALLS and next(calls) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.setprofile(count)


def limit_files(size, kills):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if kills else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def save_in_a_child(save, arm, *args):
    """Return whether the save went through."""
    child = os.fork()
    if not child:
        try:
            arm(*args)
            save()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(child, 0)[1] == 0


def checkpoint_files(folder):
    return [*folder.glob("*.pth"), *folder.glob("last_checkpoint"), *folder.glob(".*")]


@pytest.mark.slow
@pytest.mark.parametrize("guard", [[], [GUARD]], ids=["unguarded", "guarded"])
def test_kills_and_failed_writes_at_any_moment(guard, run, tmp_path):
    kills, cuts, backup = [], [], tmp_path / "backup"

    def copy(source, target):
        for path in checkpoint_files(target):
            path.unlink()
        for path in checkpoint_files(source):
            shutil.copy2(path, target, follow_symlinks=False)

    def disturb(save, folder):
        backup.mkdir()
        copy(folder, backup)
        draw, size = random.Random(0), (backup / "own.pth").stat().st_size
        for number in itertools.count():
            if save_in_a_child(save, kill_after_file_call, number):
                break
            kills.append(is_whole(folder))
            copy(backup, folder)
        for is_killed in [True, False] * 2:
            copy(backup, folder)
            assert not save_in_a_child(save, limit_files, draw.randrange(size - 999), is_killed)
            cuts.append(is_whole(folder))
            assert is_killed or not list(folder.glob(".*"))
        copy(backup, folder)

    train_and_save(run, guard, disturb)
    print(f"whole after {sum(kills)} of {len(kills)} kills and {sum(cuts)} of {len(cuts)} cuts")
    assert len(kills) > 5 and (all(kills), all(cuts)) == (bool(guard), bool(guard))


def describe(root):
    files = [path for path in root.rglob("*") if path.suffix in (".pth", ".partial")]
    return {
        str(path.relative_to(root)): (
            stat.filemode(path.lstat().st_mode),
            path.is_symlink() and Path(os.readlink(path)).name,
            loads(path),
        )
        for path in files
    }


@pytest.mark.parametrize(
    "settings", [{}] if V2 or D2 else [{}, dict(filename_tmpl="same{!s:.0}.pth")]
)
def test_a_healthy_save_leaves_what_stock_leaves(settings, run):
    def link_and_save(save, folder):
        (folder / "store").mkdir()
        (folder / "store/own.pth").write_text("old")
        (folder / "own.pth").unlink()
        (folder / "own.pth").symlink_to("store/own.pth")
        for path in folder.glob("*.pth"):
            path.chmod(0o640)
        save()

    stock, guarded = (train_and_save(run, g, link_and_save, **settings) for g in ([], [GUARD]))
    assert describe(guarded.folder) == describe(stock.folder)
    assert describe(guarded.folder)["store/own.pth"] == ("-rw-r-----", False, True)
    assert is_whole(guarded.folder) and guarded.logged() == []


@pytest.mark.skipif(V2 or D2, reason="Their periodic checkpoints are deleted after the write")
@pytest.mark.parametrize("method", ["_save_checkpoint", "_save_checkpoint_with_step"])
def test_a_subclass_sees_the_files_that_it_expects(method, run, tmp_path):
    from mmengine.hooks import CheckpointHook

    def save_and_link(hook, *args, **kwargs):
        getattr(CheckpointHook, method)(hook, *args, **kwargs)
        seen.append(sorted(path.name for path in Path(hook.out_dir).glob("iter*")))
        if copy.exists():
            os.remove(copy)
        os.link(hook.last_ckpt, copy)

    seen, copy = [], tmp_path / "newest.pth"
    kind = type("Linking", (CheckpointHook,), {method: save_and_link})
    hook = kind(1, by_epoch=False, max_keep_ckpts=1, out_dir=str(tmp_path / "elsewhere"))
    assert run([hook, GUARD], iterations=2).train().logged() == []
    assert seen == [["iter_1.pth"], ["iter_2.pth"]] and loads(copy)


@pytest.mark.skipif(V2 or D2, reason="They call no hook before a save")
@pytest.mark.parametrize("guard", [[], [GUARD]], ids=["unguarded", "guarded"])
def test_a_failed_overwrite_after_training(guard, run):
    from mmengine.runner import checkpoint, runner

    def save():
        done.runner.save_checkpoint(str(done.folder), "own.pth")

    done = run(guard, iterations=1).train()
    save()
    assert not save_in_a_child(save, limit_files, 9999, False)
    assert loads(done.folder / "own.pth") == bool(guard)
    assert runner.save_checkpoint is checkpoint.save_checkpoint


class Backend:
    def put(self, content, path):
        Path(path).write_bytes(content)


def rotate(old, new, warn=print, meanwhile=lambda: None):
    def save():
        if old:
            os.remove(old)
        meanwhile()
        Backend().put(b"12345678", new)

    SafeSaves(warn, [], [Backend]).rotate(save)


def test_leftovers_of_earlier_runs_go_and_a_live_writers_file_stays(tmp_path):
    left, live = tmp_path / ".mmguard-1.partial", tmp_path / ".mmguard-2.partial"
    left.touch()
    os.utime(left, (1, 1))
    rotate(None, tmp_path / "a.pth", meanwhile=lambda: [live.touch(), os.utime(live, (2**32,) * 2)])
    assert sorted(os.listdir(tmp_path)) == [live.name, "a.pth"]


@pytest.mark.parametrize(("free", "warns"), [(8, False), (5, True), (3, False)])
def test_the_old_file_goes_first_only_if_that_makes_the_new_one_fit(
    free, warns, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free))
    old, warnings = tmp_path / "a.pth", []
    old.write_text("1234")
    rotate(old, tmp_path / "b.pth", warnings.append)
    assert (os.listdir(tmp_path), bool(warnings)) == (["b.pth"], warns)


def test_hard_links_and_disks_that_cannot_rename_are_written_in_place(tmp_path, monkeypatch):
    def refuse(*args):
        raise OSError(38, "Function not implemented")

    (tmp_path / "a.pth").touch()
    os.link(tmp_path / "a.pth", tmp_path / "twin.pth")
    rotate(None, tmp_path / "a.pth")
    monkeypatch.setattr(os, "replace", refuse)
    rotate(tmp_path / "a.pth", tmp_path / "b.pth")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == dict.fromkeys(["twin.pth", "b.pth"], "12345678")


def test_another_threads_delete_does_not_wait(tmp_path):
    def delete_in_a_thread():
        thread = threading.Thread(target=os.remove, args=[other])
        thread.start(), thread.join()
        assert old.exists() and not other.exists()

    old, other = tmp_path / "a.pth", tmp_path / "lock"
    old.touch(), other.touch()
    rotate(old, tmp_path / "b.pth", meanwhile=delete_in_a_thread)
    assert os.listdir(tmp_path) == ["b.pth"]
