"""Create a real OpenMMLab environment from conda-forge, and print its path.

    python3 scripts/stack.py mmdet3

PyPI has only the source of mmcv's compiled ops; conda-forge has CPU builds. This script needs
nothing but Python with pip or venv. Environments are kept in ``$MMGUARD_CACHE`` (by default
``~/.cache/mmguard``) under a digest of their recipe, so a changed recipe gives a new one.
"""

from __future__ import annotations

import argparse
import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple


class Stack(NamedTuple):
    conda: str
    pip: str
    pip_no_deps: str  # their requirements would replace conda's builds, or serve unused parts


STACKS = {
    "mmdet3": Stack(
        conda="python=3.10 mmcv=2.1.0=cpu* pytorch=2.1.*=cpu* torchvision mmdet=3.3.0 "
        "mmengine=0.10.7 numpy<2 setuptools<80 pip wheel git openmim numba prettytable",
        pip="pytest pytest-xdist hypothesis ruff==0.14.* mypy==1.18.*",
        pip_no_deps="mmdet3d==1.4.0 mmyolo==0.6.0 mmrotate==1.0.0rc1 e2cnn==0.2.3",
    ),
}

_FETCH_MICROMAMBA = """
import asyncio, sys
from rattler import VirtualPackage, install, solve

async def main():
    records = await solve(["conda-forge"], ["micromamba"], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=sys.argv[1], cache_dir=sys.argv[2], show_progress=False)

asyncio.run(main())
"""


def run(*command: object, **env: str) -> None:
    """Run a command with its output on stderr: stdout is for the environment's path alone."""
    subprocess.run(
        [str(word) for word in command], check=True, stdout=sys.stderr, env={**os.environ, **env}
    )


def python_with_pip(cache: Path) -> str:
    if subprocess.run([sys.executable, "-m", "pip", "-V"], capture_output=True).returncode == 0:
        return sys.executable
    venv = cache / "venv"
    if subprocess.run([sys.executable, "-m", "venv", venv], capture_output=True).returncode != 0:
        sys.exit(
            f"{sys.executable} has neither pip nor venv. Install one of them "
            "(Debian, Ubuntu: apt-get install python3-venv), or put micromamba on the PATH."
        )
    return str(venv / "bin" / "python")


def micromamba(cache: Path) -> str:
    """Find micromamba, or install it with py-rattler, the conda project's library on PyPI."""
    found = shutil.which("micromamba")
    if found:
        return found
    prefix, library = cache / "micromamba", cache / "rattler"
    program = prefix / "bin" / "micromamba"
    if not program.exists():
        python = python_with_pip(cache)
        run(python, "-m", "pip", "install", "-q", "--upgrade", "--target", library, "py-rattler")
        run(python, "-c", _FETCH_MICROMAMBA, prefix, library / "packages", PYTHONPATH=str(library))
    return str(program)


def ensure(name: str, cache: Path) -> Path:
    stack = STACKS[name]
    prefix = cache / f"{name}-{hashlib.sha256(repr(stack).encode()).hexdigest()[:8]}"
    complete = prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Creating {prefix} (once; about 3 GB)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            conda = (micromamba(cache), "create", "-qy", "--override-channels", "-c", "conda-forge")
            run(*conda, "-p", prefix, *stack.conda.split(), MAMBA_ROOT_PREFIX=str(cache / "mamba"))
            pip = (prefix / "bin" / "python", "-m", "pip", "install", "-q")
            run(*pip, *stack.pip.split(), PYTHONNOUSERSITE="1")
            run(*pip, "--no-deps", *stack.pip_no_deps.split(), PYTHONNOUSERSITE="1")
            complete.touch()
    return prefix


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stack", choices=sorted(STACKS))
    name = parser.parse_args().stack
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mmguard"
    try:
        print(ensure(name, Path(os.environ.get("MMGUARD_CACHE") or default).resolve()))
    except subprocess.CalledProcessError as error:
        sys.exit(f"Could not create the {name} stack: {error.cmd[0]} failed, as shown above.")


if __name__ == "__main__":
    main()
