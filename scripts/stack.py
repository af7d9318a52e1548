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
import tempfile
from pathlib import Path
from typing import NamedTuple


class Stack(NamedTuple):
    conda: str
    pip: str
    pip_no_deps: str  # their requirements would replace conda's builds, or serve unused parts
    minkowski: bool = False
    beside: tuple[str, ...] = ()  # other releases, for a test to put first on its path
    mmcv_fork: str = ""  # its Python code replaces mmcv's, over the same compiled ops


REQUIREMENTS = Path(__file__).parent.parent / "requirements.txt"
STACKS = {
    "mmdet3": Stack(
        conda="python=3.10 mmcv=2.1.0=cpu* pytorch=2.1.*=cpu* torchvision mmdet=3.3.0 "
        "mmengine=0.10.7 numpy<2 setuptools<80 pip wheel git openmim numba prettytable",
        pip="pytest pytest-xdist hypothesis ruff==0.14.* mypy==1.18.* huggingface_hub safetensors "
        "ftfy regex einops mat4py",
        pip_no_deps="mmdet3d==1.4.0 mmyolo==0.6.0 mmrotate==1.0.0rc1 e2cnn==0.2.3 "
        "mmsegmentation==1.2.2 mmpretrain==1.2.0 hotcoco==1.3.0",
    ),
    "mmdet2": Stack(
        conda="python=3.10 mmcv-full=1.7.1=cpu* pytorch=1.13.*=cpu* torchvision numpy<1.24 "
        "pycocotools scipy terminaltables matplotlib-base setuptools<70 yapf<0.40.2 pip wheel git",
        pip="pytest pytest-xdist hypothesis",
        pip_no_deps="mmdet==2.28.2",
    ),
    "torch-new": Stack(
        conda="python=3.11 mmcv=2.2.0=cpu* pytorch=2.10.*=cpu* torchvision mmdet=3.3.0 "
        "mmengine=0.10.7 setuptools<80 pip",
        pip="pytest pytest-xdist hypothesis",
        pip_no_deps="",
    ),
    "onedl": Stack(
        conda="python=3.11 mmcv=2.2.0=cpu* pytorch=2.10.*=cpu* torchvision setuptools<80 pip wheel "
        "git pycocotools scipy shapely six terminaltables tqdm scikit-image",
        pip="pytest pytest-xdist hypothesis opencv-python-headless<4.13",
        pip_no_deps="onedl-mmengine==0.10.12 onedl-mmdetection==3.5.1 imaug",
        mmcv_fork="onedl-mmcv==2.3.6",
    ),
    # The oldest of all that are supported. This mmcv has no compiled ops.
    "oldest": Stack(
        conda="python=3.7 pytorch=1.9.*=cpu* torchvision=*=*cpu* numpy<1.20 pycocotools scipy "
        "terminaltables matplotlib-base setuptools<60 yapf<0.40.2 pip wheel git cython<3 "
        "gxx=12 libxcrypt",
        pip="pytest pytest-xdist hypothesis opencv-python-headless==4.5.5.64 addict pyyaml "
        "packaging pytest-runner",
        pip_no_deps="--no-build-isolation mmcv==1.3.9 mmdet==2.15.0",
        beside=("mmcv==0.4.4", "mmcv==1.1.6", "mmcv==1.3.1", "mmdet==2.7.0"),
    ),
    "detectron2": Stack(
        conda="python=3.10 detectron2=0.6=cpu* pytorch=2.1.2=cpu_mkl* torchvision numpy<2 "
        "setuptools<80 pip",
        pip="pytest pytest-xdist hypothesis",
        pip_no_deps="",
    ),
    # No torch: `mmguard audit` on files of predictions, its oracles, and a browser for its page.
    "audit": Stack(
        conda="python=3.11 numpy<2 pillow pycocotools matplotlib-base pip "
        "firefox geckodriver gtk3 alsa-lib dbus",
        pip="pytest pytest-xdist hypothesis selenium opencv-python-headless<4.12 seaborn appdirs",
        pip_no_deps="tidecv==1.0.1",
    ),
    # MinkowskiEngine does not import on Python 3.10.
    "mmdet3d": Stack(
        conda="python=3.8 mmcv=2.1.0=cpu* pytorch=2.1.*=cpu* torchvision mmdet=3.3.0 "
        "mmengine=0.10.7 numpy<1.24 setuptools<60 pip wheel numba scikit-image scikit-learn pandas "
        "networkx trimesh plyfile openblas ninja pyquaternion cachetools fire plotly "
        "gxx=12 libxcrypt",
        pip="pytest pytest-xdist hypothesis",
        pip_no_deps="mmdet3d==1.4.0 nuscenes-devkit==1.1.11 lyft_dataset_sdk descartes",
        minkowski=True,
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


def run(*command: object, cwd: Path | None = None, **env: str) -> None:
    """Run a command with its output on stderr: stdout is for the environment's path alone."""
    subprocess.run(
        [str(word) for word in command],
        check=True,
        cwd=cwd,
        stdout=sys.stderr,
        env={**os.environ, **env},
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


def with_own_compiler(prefix: Path) -> dict[str, str]:
    path = f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "PYTHONNOUSERSITE": "1", "CXX": "g++", "MAX_JOBS": "2"}


def install_beside(prefix: Path, release: str) -> None:
    """Put ``name==version`` into ``beside/name-version``, unless it is there."""
    folder = prefix / "beside" / release.replace("==", "-")
    if folder.exists():
        return
    partial = folder.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    install = ("install", "-q", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--target")
    python, env = prefix / "bin" / "python", with_own_compiler(prefix)
    # Early mmcv has a small C++ module, which Python 3.7 would link against the system's libc.
    env.update(CC="gcc", LDSHARED="g++ -shared", CPATH=str(prefix / "include"))
    run(python, "-m", "pip", *install, partial, release, cwd=None, **env)
    partial.rename(folder)


def replace_mmcv(prefix: Path, fork: str) -> None:
    """Install a fork that PyPI has only as source, without compiling its ops, which is slow.

    conda's MMEngine goes too, to make room for its fork.
    """
    pip = (prefix / "bin" / "python", "-m", "pip", "-q")
    ops = next(prefix.glob("lib/python*/site-packages/mmcv/_ext.*.so"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        download = ("download", "--no-deps", "--no-build-isolation", "-d", folder)
        run(*pip, *download, fork, PYTHONNOUSERSITE="1")
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "source")
        source = next((folder / "source").iterdir())
        setup = "from setuptools import find_packages, setup\nsetup(packages=find_packages())\n"
        (source / "setup.py").write_text(setup)
        loader = source / "mmcv/utils/ext_loader.py"  # an op that the fork added fails when called
        loader.write_text(loader.read_text().replace("assert hasattr(ext, fun)", "assert True"))
        shutil.copy(ops, folder)
        run(*pip, "uninstall", "-y", "mmcv", "mmengine", PYTHONNOUSERSITE="1")
        run(*pip, "install", "--no-deps", source, PYTHONNOUSERSITE="1")
        shutil.copy(folder / ops.name, ops)


def build_minkowski(prefix: Path) -> None:
    """Build MinkowskiEngine for the CPU, with the environment's own compiler."""
    print("Compiling MinkowskiEngine (about ten minutes)", file=sys.stderr)
    python, env = prefix / "bin" / "python", with_own_compiler(prefix)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        download = ("download", "-q", "--no-deps", "--no-build-isolation", "-d", folder)
        run(python, "-m", "pip", *download, "MinkowskiEngine==0.5.4", cwd=None, **env)
        shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "source")
        source = next((folder / "source").iterdir())
        blas = (f"--blas_include_dirs={prefix}/include", f"--blas_library_dirs={prefix}/lib")
        build = ("setup.py", "-q", "bdist_wheel", "--cpu_only", "--blas=openblas", *blas)
        run(python, *build, cwd=source, **env)
        wheel = next(source.glob("dist/*.whl"))
        run(python, "-m", "pip", "install", "-q", "--no-deps", wheel, cwd=None, **env)


def ensure(name: str, cache: Path) -> Path:
    stack = STACKS[name]
    prefix = cache / f"{name}-{hashlib.sha256(repr(stack[:3]).encode()).hexdigest()[:8]}"
    complete = prefix / ".complete"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            print(f"Creating {prefix} (once; up to 3 GB)", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            conda = (micromamba(cache), "create", "-qy", "--override-channels", "-c", "conda-forge")
            run(*conda, "-p", prefix, *stack.conda.split(), MAMBA_ROOT_PREFIX=str(cache / "mamba"))
            pip = (prefix / "bin" / "python", "-m", "pip", "install", "-q")
            run(*pip, *stack.pip.split(), PYTHONNOUSERSITE="1")
            if stack.mmcv_fork:
                replace_mmcv(prefix, stack.mmcv_fork)
            if stack.pip_no_deps:
                run(*pip, "--no-deps", *stack.pip_no_deps.split(), PYTHONNOUSERSITE="1")
            if stack.minkowski:
                build_minkowski(prefix)
            complete.touch()
        for release in stack.beside:
            install_beside(prefix, release)
        # mmguard's own requirements are small, so a change of theirs needs no new environment.
        if complete.read_text() != REQUIREMENTS.read_text():
            pip = (prefix / "bin" / "python", "-m", "pip", "install", "-q")
            run(*pip, "-r", REQUIREMENTS, PYTHONNOUSERSITE="1")
            complete.write_text(REQUIREMENTS.read_text())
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
