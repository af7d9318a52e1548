"""Imports run down the layers, and only the hosts know OpenMMLab."""

import ast

from tests.conftest import ROOT

LAYERS = ["cli", "demo", "hosts", "guard", "diagnose", "checks", "report", "ops"]
LAYERS += ["patches", "findings"]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


def test_layers():
    seen = set()
    for path in (ROOT / "mmguard").rglob("*.py"):
        layer = path.relative_to(ROOT / "mmguard").with_suffix("").parts[0]
        if layer.startswith("__"):
            continue
        seen.add(layer)
        for name in imports(path):
            package, _, rest = name.partition(".")
            if package == "mmguard" and rest:
                assert LAYERS.index(rest.split(".")[0]) >= LAYERS.index(layer), (path, name)
            elif package.startswith("mm") and package != "mmguard":
                assert layer == "hosts", (path, name)
    assert seen == set(LAYERS)
