"""Every kind of command that is printed is accepted by the parser of the real program."""

import argparse
import ast
import os
import re
import shlex
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import torch

import mmguard
from mmguard.cli import main
from mmguard.errors import advice
from mmguard.errors.catalogue import load
from tests.explain.logs import header, losses, said, told, traceback
from tests.explain.test_work_dir import FIRST, NAN, save, write_log

pytestmark = [pytest.mark.mmdet2, pytest.mark.torch_new]
pytest.importorskip("mmdet")
STYLE = 3 if find_spec("mmengine") else 2
TOOLBOXES = [
    name for name in ("mmdet", "mmdet3d", "mmseg", "mmrotate", "mmyolo") if find_spec(name)
]
LABEL = traceback("IndexError: Target 4 is out of bounds.")


def parse_with_script(script, arguments):
    """Run only the script's ``parse_args``, as its imports take seconds."""
    module = ast.parse(Path(script).read_text())
    module.body = [node for node in module.body if getattr(node, "name", "") == "parse_args"]
    from_framework = pytest.importorskip("mmengine.config" if STYLE == 3 else "mmcv")
    names = dict(argparse=argparse, os=os, DictAction=from_framework.DictAction)
    exec(compile(module, str(script), "exec"), names)
    with mock.patch.object(sys, "argv", [str(script), *arguments]), mock.patch.dict(os.environ):
        return names["parse_args"]()


def parse(command):
    words = shlex.split(command)
    while "=" in words[0]:
        words.pop(0)
    program, *words = words
    if program == "mmguard":
        with mock.patch(f"mmguard.cli.{words[0]}._run", return_value=0) as run:
            main(words)
        return run.call_args[0][0]
    assert program == "python"
    if words[:2] != ["-m", "torch.distributed.launch"]:
        return parse_with_script(words[0], words[1:])
    from torch.distributed.launch import parse_args

    launch = parse_args(words[2:])
    rank = "--local_rank=0" if torch.__version__.startswith("1.") else "--local-rank=0"
    added = [] if launch.use_env else [rank]
    return parse_with_script(launch.training_script, [*added, *launch.training_script_args])


def work_dir(root, epochs, scope="mmdet", more="", **settings):
    """Return a folder with a log, the config's dump and a checkpoint of each epoch."""
    folder = root / "my run, 1"
    log = write_log(folder, FIRST, epochs, style=STYLE, **settings)
    more += f"\ndefault_scope = '{scope}'" if STYLE == 3 else ""
    log.write_text(log.read_text().replace("Config:\n", f"Config:\n{more}\n"))
    (folder / "ssd.py").write_text(re.search(r"(?s)Config:\n(.*?)\n\d", log.read_text())[1])
    for epoch in range(1, len(epochs) + 1):
        save(folder / f"epoch_{epoch}.pth")
    return folder, log


def commands(path, verbose=False):
    text = mmguard.explain(path).text(verbose)
    return re.findall(r"(?m)^      ((?:\w+=1 )*(?:python|mmguard) .*)", text)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("scope", TOOLBOXES)
def test_each_toolbox_resumes_from_the_good_checkpoint(tmp_path, scope, ranks):
    folder, _ = work_dir(tmp_path, [1], scope, ranks=ranks)
    step, good = mmguard.explain(folder).next_step, str(folder / "epoch_1.pth")
    options = parse(step.command)
    assert f"/{scope}/.mim/tools/train.py" in step.command and options.work_dir == str(folder)
    assert options.launcher == ("none" if ranks == 1 else "pytorch")
    resume = options.resume if STYLE == 3 else options.resume_from
    if resume is True:
        assert options.config == str(step.file) and f"load_from = {good!r}" in step.lines
    else:
        assert (resume, options.config) == (good, str(folder / "ssd.py"))


@pytest.mark.parametrize("scope", TOOLBOXES)
def test_each_toolbox_starts_again_and_evaluates(tmp_path, scope):
    folder, _ = work_dir(tmp_path / "a", [], scope)
    assert parse(*commands(folder)).work_dir == str(folder)
    folder, log = work_dir(tmp_path / "b", [1, 1, 1], scope)
    log.write_text(log.read_text().rsplit("Epoch(val)", 1)[0] + "\n" + LABEL)
    assert parse(commands(folder)[-1]).checkpoint == str(folder / "epoch_3.pth")


@pytest.mark.skipif(STYLE == 2, reason="2.x has only --resume-from")
def test_the_script_at_hand_decides_how_to_resume(tmp_path, monkeypatch):
    folder, _ = work_dir(tmp_path, [1], "my_fork")
    script = tmp_path / "tools/train.py"
    script.parent.mkdir()
    monkeypatch.chdir(tmp_path)
    for form, end in [("action='store_true'", "--resume"), ("nargs='?'", "epoch_1.pth'")]:
        script.write_text(f"parser.add_argument(\n    '--resume',\n    {form})")
        assert commands(folder)[-1].endswith(end)


def test_a_run_on_one_gpu_keeps_its_launcher(tmp_path):
    folder, log = work_dir(tmp_path, [1], more="launcher = 'pytorch'" if STYLE == 3 else "")
    if STYLE == 2:
        log.write_text(log.read_text() + said("Distributed training: True"))
    assert parse(*commands(folder)).launcher == "pytorch"


@pytest.mark.parametrize(("version", "is_needed"), [("2.5.1", False), ("2.10.0", True)])
def test_a_recent_torch_is_allowed_to_load_the_runs_checkpoint(tmp_path, version, is_needed):
    folder, log = work_dir(tmp_path, [1])
    log.write_text(re.sub(r"PyTorch: \S+", f"PyTorch: {version}", log.read_text()))
    assert commands(folder)[0].startswith("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 python") == is_needed
    (folder / "epoch_1.pth").unlink()
    assert commands(folder)[0].startswith("python")


def test_commands_are_written_for_cmd_on_windows(tmp_path):
    folder, log = work_dir(tmp_path, [1])
    log.write_text(log.read_text() + said("mmguard is on", STYLE))
    with mock.patch.object(sys, "platform", "win32"):
        command = mmguard.explain(folder).next_step.command
    assert command.startswith('set "MMGUARD=1" && python ') and "'" not in command
    assert f'--work-dir "{folder}"' in command


def test_check_and_audit_get_the_runs_files(tmp_path):
    folder, _ = work_dir(tmp_path / "a", [2, 1.5, 1], score=0, ranks=2)
    options = parse(*commands(folder))
    assert (options.config, options.gpus) == (str(folder / "ssd.py"), 2)
    assert options.checkpoint == str(folder / "epoch_3.pth")
    folder, _ = work_dir(tmp_path / "b", [2, 1.5, 1])
    assert parse(*commands(folder)).path == str(folder)
    write_log(folder, "20230101_100000", [1], style=STYLE)  # so the folder has two runs
    options = parse(*commands(folder))
    assert (options.path, options.checkpoint) == (f"{folder}/ssd.py", f"{folder}/epoch_3.pth")


def test_a_folder_of_runs_gets_the_command_for_each(tmp_path):
    folder, _ = work_dir(tmp_path, [1])
    with pytest.raises(mmguard.GuardError) as refusal:
        mmguard.explain(tmp_path)
    assert parse(str(refusal.value).splitlines()[-1]).log == str(folder)


def test_an_error_with_several_causes_gets_the_check_of_its_config(tmp_path):
    folder, log = work_dir(tmp_path, [1], more=f"work_dir = {str(tmp_path / 'my run, 1')!r}")
    console = tmp_path / "console.txt"
    log.write_text(re.sub(r"PyTorch: \S+", "PyTorch: 1.13.1", log.read_text()) + LABEL)
    console.write_text(log.read_text())
    for given in (folder, log, console):
        for verbose in (False, True):
            assert parse(commands(given, verbose)[0]).config == str(folder / "ssd.py")

    (folder / "ssd.py").write_text("model = dict(type='OfALaterRun')")
    assert commands(console) == ["mmguard check CONFIG"]
    line = int(re.search(r"its copy from line (\d+)", told(console.read_text()))[1])
    assert console.read_text().splitlines()[line - 1].startswith("work_dir = ")


def test_a_collapse_gets_the_check_too():
    assert "mmguard check CONFIG" in told(header(3) + losses([1] * 20 + [9] * 20, 3))


def test_an_error_of_the_weights_gets_the_check_of_its_checkpoint(tmp_path):
    folder, log = work_dir(tmp_path, [], more="load_from = 'old weights.pth'")
    error = traceback("ValueError: new", ("mine.py", 9, "load_checkpoint", "convert(weights)"))
    log.write_text(re.sub(r"PyTorch: \S+", "PyTorch: 1.13.1", log.read_text()) + error)
    assert parse(commands(folder)[0]).checkpoint == "old weights.pth"


def test_an_error_is_not_sent_to_the_config_of_a_later_start():
    text = told(header(3, "SSD") + LABEL + header(3) + losses([1, NAN], 3))
    assert text.index("Run `mmguard check CONFIG`") < text.index("its copy from line")


def test_the_commands_in_the_catalogue(tmp_path):
    texts = list(advice._MMDETECTION.values())
    texts += [cause.advice for cause in load().causes.values()]
    tools = Path(find_spec("mmdet").origin).parent / ".mim/tools"
    (tmp_path / "python").write_text('#!/bin/sh\necho python "$@"')
    (tmp_path / "python").chmod(0o755)
    quoted = re.findall(r"`(.*?)`", " ".join(texts))
    found = {one for one in quoted if one.startswith("mmguard ") or "tools/" in one}
    assert len(found) >= 5
    for command in sorted(found):
        if "dist_train.sh" in command:
            line = command.replace("tools/", f"bash {tools}/").replace("GPUS", "2")
            env = dict(os.environ, PATH=f"{tmp_path}:{os.environ['PATH']}")
            command = subprocess.check_output(["bash", "-c", line], env=env, text=True)
        assert parse(command).config == "CONFIG"
