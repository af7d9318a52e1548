"""The package built and installed as a user would, for fixtures."""

import os
import subprocess
import sys

from tests.support.releases import STUB_PATH

PIP_OFFLINE = ["--no-index", "--no-build-isolation"]
# Garbage collection, during the imports and at the exit, takes a third of a short process.
QUICK_START = "import atexit, gc; gc.set_threshold(100_000); atexit.register(gc.freeze)"


class Environment:
    """A virtual environment on top of the stack, whose commands run in an empty folder."""

    def __init__(self, folder):
        self.folder = folder
        venv = [sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder]
        subprocess.run(venv, check=True)
        (packages,) = folder.glob("lib/python*/site-packages")
        (packages / "quick_start.pth").write_text(QUICK_START)

    def call(self, program, *arguments, check=True, **variables):
        env = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "MMGUARD_AUTOLOAD")}
        env["PATH"] = f"{self.folder / 'bin'}{os.pathsep}{env['PATH']}"
        env.update(STUB_PATH)
        command = [self.folder / "bin" / program, *arguments]
        result = subprocess.run(
            command, cwd=self.folder, env={**env, **variables}, capture_output=True, text=True
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def python(self, *arguments, **settings):
        return self.call("python", *arguments, **settings)
