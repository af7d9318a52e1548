"""`make test-gpu`: check the environment, run the tests, and then print the benchmark's figures.

Arguments go to pytest. With DEVICE=cpu in the environment it rehearses on a CPU.
"""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[2]
# What to give pip, by the name that is imported.
NEEDS = {
    "torch": "torch",
    "numpy": "numpy",
    "pytest": "pytest",
    "defusedxml": "defusedxml",
    "jinja2": "Jinja2",
    "rich": "rich",
    "typing_extensions": "typing_extensions",
}
if sys.version_info < (3, 8):
    NEEDS.update(importlib_metadata="importlib_metadata")
if sys.version_info < (3, 11):
    NEEDS.update(tomli="tomli")


def python(*arguments):
    return subprocess.call([sys.executable, *arguments], cwd=ROOT)


def require_packages():
    missing = [package for name, package in NEEDS.items() if not find_spec(name)]
    if missing:
        sys.exit(f"test-gpu: first run `{sys.executable} -m pip install {' '.join(missing)}`")


def require_device(device):
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        return
    if device != "cuda":
        sys.exit(f"test-gpu: DEVICE is {device!r}; expected cuda or cpu")
    import torch

    if not torch.cuda.is_available():
        sys.exit(
            f"test-gpu: torch {torch.__version__} in {sys.executable} finds no CUDA device. Name "
            "another interpreter with PYTHON=..., or rehearse on a CPU with DEVICE=cpu."
        )


def main(arguments):
    device = os.environ.get("DEVICE") or "cuda"
    require_packages()
    require_device(device)
    tests = ["tests/gpu", "tests/diagnosis/test_nan_tracing.py"]
    if find_spec("hypothesis"):
        tests.append("tests/diagnosis/test_checked_ops.py")
    statuses = {
        "the tests": python("-m", "pytest", *tests, *arguments),
        "the benchmark": python("-m", "benchmarks.gpu"),
    }
    failed = [name for name, status in statuses.items() if status]
    if failed:
        sys.exit(f"test-gpu: {' and '.join(failed)} failed")
    print("test-gpu: passed" + " as a rehearsal, without a GPU" * (device == "cpu"))


if __name__ == "__main__":
    main(sys.argv[1:])
