"""Imports run down the layers, only the integrations know a framework, and extending is local."""

import ast
import re
import shutil
import subprocess
import sys

import pytest

from tests.conftest import ROOT

PACKAGE = ROOT / "mmguard"
LAYERS = ["cli", "demo", "replay", "check", "audit", "integrations", "explain", "errors"]
LAYERS += ["training", "rollback", "diagnosis", "distributed", "data", "targets", "config"]
LAYERS += ["report", "ops", "old_torch", "options", "advice", "patches", "boundary", "signals"]
LAYERS += ["threads", "findings", "codes"]
CORE = ["training", "rollback", "diagnosis", "distributed", "targets", "report", "advice"]
FRAMEWORK_WORDS = re.compile(
    r"NanGuardHook|TrainGuard|MMDet|MMEngine|MMCV|torchvision|clip_grad|grad_clip|load_from|"
    r"optim_wrapper|with_cp|filter_empty_gt|ignore_flag|dict\(type=|loss_scale=|custom_hooks"
)


def modules():
    for path in PACKAGE.rglob("*.py"):
        layer = path.relative_to(PACKAGE).with_suffix("").parts[0]
        if not layer.startswith("__"):
            yield path, layer, ast.parse(path.read_text(), feature_version=(3, 7))


def imports(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_layers():
    seen = set()
    for path, layer, tree in modules():
        seen.add(layer)
        for name in imports(tree):
            package, _, rest = name.partition(".")
            if path.name == "hook_checks.py" and rest.startswith("check.live."):
                continue  # the one way up: like a command, the hook starts checks
            if package == "mmguard" and rest:
                assert LAYERS.index(rest.split(".")[0]) >= LAYERS.index(layer), (path, name)
            elif package.startswith("mm") and package != "mmguard":
                assert layer == "integrations" and "pytorch" not in path.parts, (path, name)
    assert seen == set(LAYERS)


def test_the_cores_messages_name_no_framework():
    for path, layer, tree in modules():
        docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree) if layer in CORE else ():
            if isinstance(node, ast.Constant) and node not in docstrings:
                assert not FRAMEWORK_WORDS.search(str(node.value)), (path, node.value)


USES = {
    "options.py": (
        "import inspect, mmguard; from mmguard.options import Options\n"
        "print(inspect.signature(mmguard.TrainGuard), Options.parse('', dict(max_boxes=7)))\n"
        "Options.parse('TrainGuard', dict(max_boxes=0))",
        ["max_boxes=1000", "max_boxes=7", "max_boxes is 0; expected a whole number of at least 1"],
    ),
    "targets/rules.py": (
        "from tests.support.loops import *\n"
        "data = batches(2); data[1][1][0]['boxes'][0] = torch.tensor([1, 1, 90, 1.5])\n"
        "print(Loop('out', box_format='xyxy').guarded(data).logged()[0])",
        ["dropped 1 of 2 boxes in 2.jpg", "100 times as wide as it is high"],
    ),
    "config/rules/model.py": (
        "from mmguard.cli import main\n"
        "print('model = dict(type=\"X\", backbone=dict(drop_path_rate=1))',\n"
        "  'train_dataloader = dict(dataset=dict(type=\"X\"))', sep='\\n',\n"
        "  file=open('c.py', 'w'))\n"
        "main(['check', '--quick', 'c.py'])",
        ["model.backbone.drop_path_rate"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("file", USES)
def test_each_recipe_of_the_architecture_page_works_by_one_file(file, tmp_path):
    page = (ROOT / "docs/architecture.md").read_text()
    recipe = re.search(rf"(?s)```python\n# mmguard/{file}.*?\n(.*?)```", page)[1]
    for name in ("mmguard", "tests/support"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("_mmguard_boot.py", "tests/__init__.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    path = tmp_path / "mmguard" / file
    source, fields_end = path.read_text(), "\n    @classmethod\n    def parse"
    before, end, after = source.partition(fields_end)
    path.write_text(before + recipe + end + after)
    code, expected = USES[file]
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    output = (result.stdout + result.stderr).decode()
    assert all(words in output for words in expected), output
