"""The installed package, used from outside the checkout as a user would."""

import shutil
import subprocess
import sys
import zipfile
from importlib import metadata

import pytest
from mmengine.config import Config
from packaging.requirements import Requirement

from mmguard.demo.drawn import add_box
from mmguard.errors.catalogue import DATA
from tests.demo.test_demo import row
from tests.support.common import SGD
from tests.support.detectors import STOCK, small_model
from tests.support.installs import PIP_OFFLINE, QUICK_START, Environment
from tests.support.records import read_findings
from tests.support.runs import voc

pytestmark = pytest.mark.slow


def test_wheel_has_the_catalogue_of_errors(wheel):
    with zipfile.ZipFile(wheel) as archive:
        shipped = {name for name in archive.namelist() if name.endswith(".toml")}
    assert shipped == {f"mmguard/errors/data/{path.name}" for path in DATA.glob("*.toml")}


def test_wheel_requires_no_framework_outside_the_mim_extra(wheel):
    with zipfile.ZipFile(wheel) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/METADATA"))
        lines = archive.read(name).decode().splitlines()
    required = [Requirement(line[14:]) for line in lines if line.startswith("Requires-Dist")]
    assert sum('extra == "mim"' in str(item.marker) for item in required) == 3

    def closure(requirements):
        for item in requirements:
            if not item.marker or item.marker.evaluate(dict(extra="")):
                yield item.name.lower()
                yield from closure(map(Requirement, metadata.requires(item.name) or ()))

    needed = set(closure(required))
    assert "markupsafe" in needed  # through Jinja2
    assert not [name for name in needed if name.startswith(("torch", "numpy", "mm"))]


def test_demo_from_the_wheel(installed, tmp_path):
    output = installed.call("mmguard", "demo", "--work-dir", tmp_path).stdout
    stock, guarded = row(output, "What happened")
    assert "loss not finite" in stock and "stopped after" in stock
    assert guarded.startswith("ran all") and guarded.endswith("all weights finite")
    assert row(output, "What was named") == [
        "nothing",
        "train_007.jpg: box-degenerate train_021.jpg: box-inverted train_058.jpg: pipeline-error",
    ]
    assert float(row(output, "Final mAP")[1]) > 0.9


def test_demo_from_a_git_url(source, tmp_path):
    environment = Environment(tmp_path / "venv")
    environment.python("-m", "pip", "install", *PIP_OFFLINE, f"git+{source.as_uri()}")
    output = environment.call("mmguard", "demo", "--epochs", "1", "--work-dir", tmp_path).stdout
    assert "train_007.jpg: box-degenerate" in row(output, "What was named")[1]


@pytest.mark.parametrize("editable", [[], ["-e"]], ids=["plain", "editable"])
def test_mim_installs_and_lists_it_and_uninstalling_leaves_nothing(editable, source, tmp_path):
    environment = Environment(tmp_path / "venv")
    copy = shutil.copytree(source, tmp_path / "source")
    install = ["-m", "mim", "install", *PIP_OFFLINE, *editable, copy]
    environment.python(*install, MMCV_BASE_URL=tmp_path.as_uri())
    assert environment.python("-c", REGISTERED.format("mmengine.runner")).stdout == "True\n"
    if not editable:
        assert "\nmmguard " in environment.python("-m", "mim", "list").stdout
    environment.python("-m", "pip", "uninstall", "-y", "mmguard")
    assert list(environment.folder.rglob("*mmguard*")) == []


@pytest.mark.parametrize(
    ("name", "imports", "autoload", "works"),
    [
        ("NanGuardHook", [], "1", True),
        ("NanGuardHook", [], "0", False),
        ("NanGuardHook", ["mmguard"], "0", True),
        ("mmguard.NanGuardHook", [], "0", True),
    ],
)
def test_stock_train_script(name, imports, autoload, works, installed, data, tmp_path):
    add_box(data, "train_001", "disc", (9, 9, 9, 9))
    sampler = dict(type="DefaultSampler")
    config = dict(
        default_scope="mmdet",
        model=small_model("ssd"),
        train_dataloader=dict(dataset=voc(data, indices=4), sampler=sampler, batch_size=2),
        train_cfg=dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=SGD),
        custom_hooks=[dict(type=name)],
        **(dict(custom_imports=dict(imports=imports)) if imports else {}),
    )
    Config(config).dump(tmp_path / "config.py")
    command = [STOCK.parent / "tools/train.py", tmp_path / "config.py", "--work-dir", tmp_path]
    result = installed.python(*command, check=works, MMGUARD_AUTOLOAD=autoload)
    if works:
        assert "WARNING - mmguard [box-degenerate]" in result.stdout
        assert read_findings(tmp_path / "mmguard/findings.jsonl")[0]["code"] == "box-degenerate"
    else:
        assert "NanGuardHook is not in the" in result.stderr


REGISTERED = "import {}; from mmengine.registry import HOOKS; print('NanGuardHook' in HOOKS)"


@pytest.mark.parametrize(
    "first",
    [
        "mmengine.hooks",
        "mmdet.models",
        "mmguard, mmengine.runner",
        "mmguard.integrations.mmengine.batches",
    ],
)
def test_any_import_order_registers(first, installed):
    result = installed.python("-c", REGISTERED.format(first))
    assert result.stdout == "True\n" and "could not register" not in result.stderr


@pytest.mark.parametrize(
    "first", ["mmengine", "mmdet.models.losses", "mmguard.integrations.mmdet.safe_ops"]
)
def test_any_import_order_registers_the_safe_ops(first, installed):
    code = (
        f"import {first}; from mmdet.registry import MODELS, TASK_UTILS\n"
        "print(TASK_UTILS.build(dict(type='SafeBboxOverlaps2D')))\n"
        "print(MODELS.build(dict(type='SafeGIoULoss')), MODELS.get('mmguard.SafeIoULoss').__name__)"
    )
    result = installed.python("-c", code)
    assert result.stdout.split("(")[0] == "SafeBboxOverlaps2D"
    assert (
        result.stdout.endswith("SafeGIoULoss() SafeIoULoss\n")
        and "could not register" not in result.stderr
    )


@pytest.mark.parametrize("first", ["mmengine.optim", "mmguard.integrations.mmdet.fast_coco"])
def test_any_import_order_registers_the_speed_ups(first, installed):
    code = (
        f"import {first}; from mmdet.registry import METRICS, OPTIM_WRAPPER_CONSTRUCTORS as KINDS\n"
        "print(METRICS.get('FastCocoMetric'), KINDS.get('MergedGroupsConstructor'))"
    )
    result = installed.python("-c", code)
    assert result.stdout.count("<class 'mmguard.") == 2 and "could not" not in result.stderr


def test_start_up_imports_one_small_module_and_importing_mmguard_nothing_heavy(installed):
    def modules(code="pass", **variables):
        code = f"import sys; {code}; print(*sys.modules)"
        return set(installed.python("-c", code, **variables).stdout.split())

    code = f"{QUICK_START}; import sys; print(*sys.modules)"
    base = subprocess.check_output([sys.executable, "-c", code])
    assert modules() - set(base.decode().split()) == {"_mmguard_boot"}
    assert not {"torch", "numpy", "mmengine"} & modules("import mmguard.cli")


def test_a_broken_adapter_does_not_break_the_host(installed):
    code = "import sys; sys.modules['mmguard.integrations.mmengine'] = None; import mmengine.runner"
    assert "mmguard could not register" in installed.python("-c", code).stderr
