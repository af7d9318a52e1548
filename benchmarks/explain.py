"""The time and the peak memory of `mmguard explain` on large logs.

Three logs are generated: loss lines, GPU assertions, and other chatter such as warnings. Each is
read at a tenth of the size and in full, by the command and by the peer: a Python process that only
decodes the lines. Times are CPU seconds of the whole process, and memory is its peak resident size.
"""

from __future__ import annotations

import argparse
import itertools
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Callable, NamedTuple

from tests.explain import logs

# The peak that wait4 gives would include this process's own, from before the exec.
MEASURED = """
import atexit, sys, time
peak = lambda: open("/proc/self/status").read().split("VmHWM:")[1].split()[0]
atexit.register(lambda: print(time.process_time(), peak(), file=sys.stderr))
"""
PEER = "for line in open(sys.argv[1], encoding='utf-8', errors='replace'): pass"
OURS = "from mmguard.cli import main; sys.exit(main(['explain', sys.argv[1]]))"
CHATTER = "/opt/site-packages/lib/boxes.py:{}: UserWarning: image {} has a box outside its border\n"
BLOCKS: dict[str, Callable[[int], str]] = {
    "loss lines": lambda n: logs.losses([1.5] * 1000, 3, start=50_000 * n),
    "assertions": lambda n: logs.assertions(logs.BCE, 1000),
    "chatter": lambda n: "".join(CHATTER.format(line, n) for line in range(1000)),
}


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def write(path: Path, block: Callable[[int], str], size: float) -> None:
    with path.open("w") as log:
        log.write(logs.header(3))
        for number in itertools.takewhile(lambda _: log.tell() < size, itertools.count()):
            log.write(block(number))
        log.write(logs.traceback(logs.ASSERTED))


def cost(program: str, path: Path, status: int) -> Cost:
    command = [sys.executable, "-c", f"{MEASURED}\n{program}", str(path)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != status:
        raise RuntimeError(done.stderr)
    seconds, kilobytes = map(float, done.stderr.split())
    return Cost(seconds, kilobytes / 1000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=1000)
    full = parser.parse_args().megabytes
    rows = [("assertions", 0.1), *itertools.product(BLOCKS, (full / 10, full))]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        for name, megabytes in rows:
            write(path, BLOCKS[name], megabytes * 1e6)
            peer = min(cost(PEER, path, status=0) for _ in range(3))  # it is short, and so noisy
            ours = cost(OURS, path, status=1)
            print(
                f"{name}, {megabytes:g} MB: {ours.seconds:.2f} s, "
                f"{ours.seconds / peer.seconds:.0f} times the peer's; {ours.megabytes:.0f} MB, "
                f"{ours.megabytes / peer.megabytes:.2f} times the peer's.",
                flush=True,
            )


if __name__ == "__main__":
    main()
