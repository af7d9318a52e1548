"""Choose the tests of a stack by its marker. pyproject.toml describes the markers.

A marker stands on a test, or in the ``pytestmark`` of its file or of its folder's conftest.py.
"""

import re
from importlib import import_module
from pathlib import Path

TESTS = Path(__file__).parents[1]
STACKS = "core", "oldest", "mmdet2", "mmdet3d", "torch_new", "detectron2", "audit", "onedl"


def stack_of(expression):
    """Return the stack that a ``-m`` expression such as "mmdet2 and not once" asks for, or None."""
    first = expression.split(" and ")[0].strip()
    return first if first in STACKS else None


def may_have_tests_for(stack, path):
    """Judge a file or a folder by its text, as the stack may not be able to import it."""
    files = list(path.rglob("*.py")) if path.is_dir() else [path]
    marker = re.compile(rf"\bmark\.{stack}\b")
    return any(marker.search(file.read_text("utf-8")) for file in [*files, *_conftests_of(path)])


def marks_of_folders(path):
    """Return the marks that the folders above a file give it. pytest itself reads none there."""
    marks = []
    for conftest in _conftests_of(path):
        name = ".".join(conftest.relative_to(TESTS.parent).with_suffix("").parts)
        found = getattr(import_module(name), "pytestmark", [])
        marks += found if isinstance(found, list) else [found]
    return marks


def _conftests_of(path):
    files = [folder / "conftest.py" for folder in path.parents if TESTS in folder.parents]
    return [file for file in files if file.exists()]
