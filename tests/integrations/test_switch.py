"""``MMGUARD=1``, with the installed package and MMDetection's own scripts."""

import os
from importlib import import_module

import pytest
import torch

from mmguard.cli import main
from mmguard.demo.drawn import CLASSES, add_box
from tests.check.helpers import only_2x, only_3x
from tests.conftest import ROOT
from tests.support.common import GUARD, V2
from tests.support.detectors import STOCK
from tests.support.forks import zero_shot
from tests.support.ranks import free_port
from tests.support.recipes import Recipe
from tests.support.records import load, nonfinite, read_findings

pytestmark = pytest.mark.mmdet2
TOOLS = STOCK.parent / "tools"
EMA = dict(type="ExpMomentumEMAHook", priority=49) if V2 else dict(type="EMAHook")
ON = dict(MMGUARD="1")


@pytest.fixture
def recipe(tmp_path, clean, coco):
    """Its base has a hook of its own. Stock turns to NaN on its one flat box."""
    recipe = Recipe(tmp_path / "data", clean)
    recipe.use_voc()
    recipe.hooks, recipe.work = [EMA], tmp_path / "work"
    add_box(recipe.root, "train_001", "disc", (9, 9, 9, 9))
    if V2:
        recipe.config.update(checkpoint_config=dict(interval=1), workflow=[("train", 1)])
        recipe.config.update(log_config=dict(interval=2, hooks=[dict(type="TextLoggerHook")]))
        recipe.config.update(log_level="INFO", load_from=None, resume_from=None)
        recipe.own = "data = dict(workers_per_gpu=0)"
    else:
        recipe.config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
    return recipe


@pytest.fixture
def switched():
    """The same within this process."""
    name = "mmcv_switch" if V2 else "mmengine.switch"
    module = import_module(f"mmguard.integrations.{name}")
    module.switch_on()
    yield
    module._PATCHES.close()


def train(installed, recipe, work, **variables):
    arguments = [recipe.save(), "--work-dir", work, *["--no-validate"] * V2]
    result = installed.python(TOOLS / "train.py", *arguments, **variables)
    return result.stdout + result.stderr, load(work / "epoch_1.pth")


def codes(work):
    return [x["code"] for x in read_findings(work / "mmguard/findings.jsonl") if "code" in x]


@pytest.mark.slow
def test_it_guards_a_run_and_keeps_the_configs_hooks(installed, recipe, tmp_path, capsys):
    output, stock = train(installed, recipe, tmp_path / "stock")
    assert nonfinite(stock["state_dict"]) and "mmguard" not in output.replace(".cache/mmguard", "")
    output, guarded = train(installed, recipe, recipe.work, **ON)
    assert not nonfinite(guarded["state_dict"]) and codes(recipe.work) == ["box-degenerate"]
    assert output.count("mmguard is on") == 1
    assert "ema_" in " ".join([*guarded, *guarded["state_dict"]])

    (recipe.work / "epoch_1.pth").rename(tmp_path / "kept.pth")
    for log in recipe.work.rglob("*.log"):  # as if it was killed
        log.write_text(log.read_text().partition("mmguard [box-degenerate]")[0])
    for other in [*recipe.work.rglob("*.json"), recipe.work / "mmguard/findings.jsonl"]:
        other.unlink()
    assert main(["explain", str(recipe.work)]) == 1
    assert "MMGUARD=1 python" in capsys.readouterr().out


@pytest.mark.parametrize("iterations", [None, 4])
def test_a_healthy_run_is_untouched(run, request, iterations):
    stock = run([], images=range(4), iterations=iterations).train()
    request.getfixturevalue("switched")
    guarded = run([], images=range(4), iterations=iterations).train()
    assert stock.logged(0) == [] and guarded.logged() == [] and guarded.logged(0)
    assert all(torch.equal(guarded.state[key], value) for key, value in stock.state.items())


@pytest.mark.parametrize("as_object", [False, True])
def test_a_hook_of_the_users_keeps_its_options_and_is_not_doubled(run, data, switched, as_object):
    import mmguard

    add_box(data, "train_001", "disc", (9, 9, 9, 9))
    hook = mmguard.NanGuardHook(on_fault="raise") if as_object else dict(GUARD, on_fault="raise")
    guarded = run([hook], root=data, images=range(4))
    with pytest.raises(mmguard.GuardError, match="box-degenerate"):
        guarded.train()
    assert sum(isinstance(item, mmguard.NanGuardHook) for item in guarded.runner.hooks) == 1
    assert not [line for line in guarded.logged() if "twice" in line]


def test_a_resume_keeps_the_counters(run, data, switched):
    add_box(data, "train_001", "disc", (9, 9, 9, 9))
    first = run([], root=data, images=range(4), save_every=1).train()
    settings = dict(images=range(4), epochs=2, resume=first.folder / "epoch_1.pth")
    assert run([], root=data, **settings).train().counters["dropped"] == 2


@only_3x
def test_the_default_hooks_form(recipe, switched):
    recipe.config["default_hooks"] = dict(guard=dict(GUARD, silence=["box-degenerate"]))
    assert recipe.check("--quick").found == []
    launch = recipe.launch().train()
    names = [type(hook).__name__ for hook in launch.runner.hooks]
    assert names.count("NanGuardHook") == 1 and "EMAHook" in names
    assert codes(launch.folder) == ["box-degenerate"] and not launch.said("box-degenerate")


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables, says",
    [
        (dict(MMGUARD="True "), ["True"]),
        (dict(MMGUARD="1", MMGUARD_AUTOLOAD="0"), ["True"]),
        (dict(MMGUARD="0"), ["False"]),
        (dict(MMGUARD="2"), ["mmguard is off: MMGUARD is '2'; expected 1 or 0.", "False"]),
    ],
)
def test_the_values_of_the_variable(installed, variables, says):
    code = f"import sys, {'mmcv' if V2 else 'mmengine'}.runner\n"
    code += "print(any(name.endswith('switch') for name in sys.modules), file=sys.stderr)"
    lines = installed.python("-c", code, **variables).stderr.splitlines()
    assert [line for line in lines if line.startswith(("mmguard", "True", "False"))] == says


@only_2x
def test_a_test_script_without_hooks_runs_under_the_checker(installed, recipe):
    """Founding case 5."""
    recipe.val.update(type="XMLDataset", samples_per_gpu=1)
    recipe.config["custom_imports"] = dict(imports=["tests.support.forks"])
    recipe.hooks, recipe.config["model"] = [], zero_shot([0])
    weights, out = recipe.checkpoint(), recipe.root / "out.pkl"

    def test(seen, **variables):
        recipe.config["model"] = zero_shot(seen)
        script = TOOLS / "test.py", recipe.save(), weights, "--out", out
        result = installed.python(*script, check=False, PYTHONPATH=str(ROOT), **variables)
        return result.stderr, result.returncode or out.read_bytes()

    assert "IndexError: index 47 is out of bounds" in test([0, 47])[0]
    errors, status = test([0, 47], **ON)
    assert status == 1 and "index 47 went into dimension 1" in errors
    assert "roi_head.bbox_head" in errors and "forks.py" in errors
    assert errors.count("only checks the operations of the model's first 10 batches") == 1
    assert test([0, 2], **ON)[1] == test([0, 2])[1] != 1


@only_2x
def test_validation_under_the_hook_is_not_called_unguarded(run, switched, caplog):
    run([], images=range(2), validate=CLASSES).train()
    assert "only checks" not in caplog.text


# It starts the tasks as Slurm does by default: with the caller's environment, and its own names.
SRUN = """#!/bin/bash
while [[ $1 == -* ]]; do [[ $1 == -p ]] && shift; shift; done
for rank in 0 1; do
    SLURM_PROCID=$rank SLURM_LOCALID=$rank SLURM_NTASKS=2 SLURM_NODELIST=here "$@" &
done
wait -n && wait -n
"""


@only_3x
@pytest.mark.slow
@pytest.mark.parametrize("launcher", ["dist_train.sh", "torchrun", "slurm_train.sh", "mim"])
def test_through_a_launcher(installed, recipe, tmp_path, launcher):
    recipe.config.update(
        custom_imports=dict(imports=["tests.support.without_gpus"]),
        env_cfg=dict(dist_cfg=dict(backend="gloo")),
        model_wrapper_cfg=dict(type="CpuWrapper"),
    )
    config, work, port = recipe.save(), recipe.work, str(free_port())
    for name, text in ("srun", SRUN), ("scontrol", "#!/bin/sh\necho 127.0.0.1"):
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    folder = ["--work-dir", work]
    torchrun = [
        "python",
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--master_port",
        port,
    ]
    command = {
        "dist_train.sh": ["bash", TOOLS / launcher, config, "2", *folder],
        "torchrun": [*torchrun, TOOLS / "train.py", config, *folder, "--launcher", "pytorch"],
        "slurm_train.sh": ["bash", TOOLS / launcher, "gpu", "job", config, work],
        "mim": ["python", "-m", "mim", "train", "mmdet", config, *folder, "--gpus", "0"],
    }[launcher]
    path = os.pathsep.join(map(str, [installed.folder / "bin", tmp_path, os.environ["PATH"]]))
    variables = dict(ON, PORT=port, MASTER_PORT=port, PATH=path, GLOO_SOCKET_IFNAME="lo")
    call = "import os, sys; os.chdir(sys.argv[1]); os.execvp(sys.argv[2], sys.argv[2:])"
    # Only the tests are on the path, so that mmguard is the installed one.
    (tmp_path / "tests").symlink_to(ROOT / "tests")
    result = installed.python(
        "-c", call, TOOLS.parent, *command, PYTHONPATH=str(tmp_path), **variables
    )
    assert (
        "mmguard is on;" if launcher == "mim" else "mmguard is guarding 2 ranks"
    ) in result.stdout
    assert codes(work) == ["box-degenerate"]
    assert not nonfinite(load(work / "epoch_1.pth")["state_dict"])
