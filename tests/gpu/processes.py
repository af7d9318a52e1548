"""Python in processes of its own, as a device-side assert ends a process's use of the GPU."""

import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout

import torch

from mmguard.cli import main
from tests.conftest import ROOT


def python(*arguments, **settings):
    """Return the finished process. Its ``stdout`` has both streams."""
    command = [sys.executable, *map(str, arguments)]
    streams = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.run(command, cwd=ROOT, timeout=180, **streams, **settings)


def side_by_side(commands):
    """Run the values of a dict as ``python``'s arguments. Most of their time is start-up."""
    with ThreadPoolExecutor(4) as pool:
        return dict(zip(commands, pool.map(lambda command: python(*command), commands.values())))


def died_of_an_assert(process):
    return process.returncode != 0 and "Assertion" in process.stdout


def replay(incident, style="softmax", dtype=None):
    """Run ``mmguard replay`` on an incident of a ``Loop``."""
    config = incident.parent / "my_model.py"
    config.write_text(
        "from tests.support.torch_detector import Detector, detect\n"
        f"model = Detector({style!r})\n"
        f"loss_fn = lambda batch: detect(model, batch, {dtype!r})\n"
    )
    arguments = ["replay", str(incident), "--config", str(config)]
    if torch.cuda.is_available():  # only a new process can be without the GPU
        return python("-m", "mmguard", *arguments)
    with redirect_stdout(io.StringIO()) as output:
        status = main(arguments)
    return subprocess.CompletedProcess(arguments, status, output.getvalue())
