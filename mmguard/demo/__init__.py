"""Train one small detector twice on the same faulty data, without and with the guard."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from mmguard.demo.table import RunResult, side_by_side
from mmguard.demo.voc import VocFolder, read_voc_folder
from mmguard.findings import GuardError, counted, listing
from mmguard.report.finding_log import read_records

_BATCH_SIZE = 4
_PIXELS_A_MINUTE = 40_000_000  # what the detector trains on in that time, on one core
_RUNS = ("stock", "guarded")


def run_demo(data: Path | None, epochs: int | None, work_dir: Path | None) -> bool:
    """Print the comparison, and return whether the guarded run finished."""
    folder = None if data is None else read_voc_folder(data)
    missing = [n for n in ("torch", "mmengine", "mmcv", "mmdet") if not importlib.util.find_spec(n)]
    if missing:
        raise GuardError(
            f"the demo needs MMDetection 3.x, but cannot find {listing(missing)}. Run it where "
            "that is installed, or run `make demo` in mmguard's source folder."
        )
    work_dir = (work_dir or Path(tempfile.mkdtemp(prefix="mmguard-demo-"))).absolute()
    for name in (*_RUNS, "data"):
        if (work_dir / name).exists():
            raise GuardError(f"{work_dir / name} exists already. Choose another --work-dir.")
    size = (256, 192)
    if folder is None:
        from mmguard.demo.drawn import SIZE, draw_dataset, plant_faults

        draw_dataset(work_dir / "data", train=96, val=48)
        print(
            "Drawn data, with these faults planted:", *plant_faults(work_dir / "data"), sep="\n  "
        )
        folder, size = read_voc_folder(work_dir / "data"), SIZE
    epochs = epochs or math.ceil(_PIXELS_A_MINUTE / (len(folder.train) * size[0] * size[1]))
    print(
        f"Training a small SSD twice, for {counted(epochs, 'epoch')} on "
        f"{counted(len(folder.train), 'image')} of {listing(folder.classes, 6)}.",
        f"Validating on {folder.val_source}.",
        f"Logs and checkpoints: {work_dir}\n",
        sep="\n",
        flush=True,
    )
    stock, guarded = _train_both(folder, size, epochs, work_dir)
    width = shutil.get_terminal_size((100, 24)).columns
    print(side_by_side(stock, guarded, folder.root, width=min(max(width, 60), 110)))
    return guarded.error is None


def _train_both(
    folder: VocFolder, size: tuple[int, int], epochs: int, work_dir: Path
) -> list[RunResult]:
    """Run each in a process of its own, on one thread, so that they share two cores."""
    processes = []
    try:
        for run in _RUNS:
            run_dir = work_dir / run
            run_dir.mkdir(parents=True)
            job = {**folder._asdict(), "root": str(folder.root), "size": size, "epochs": epochs}
            job.update(guarded=run == "guarded", batch_size=_BATCH_SIZE)
            (run_dir / "job.json").write_text(json.dumps(job))
            command = [sys.executable, "-m", "mmguard.integrations.mmengine.demo", str(run_dir)]
            env = {
                **os.environ,
                "OMP_NUM_THREADS": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "PYTHONUTF8": "1",
            }
            with open(run_dir / "output.txt", "w") as log:
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=env))
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
    return [_result(work_dir / run) for run in _RUNS]


def _result(run_dir: Path) -> RunResult:
    if not (run_dir / "result.json").exists():
        output = (run_dir / "output.txt").read_text(errors="replace").strip().splitlines()
        raise GuardError(
            f"the demo could not run: {' '.join(output[-1:])} See {run_dir}/output.txt"
        )
    result = json.loads((run_dir / "result.json").read_text())
    return RunResult(**result, records=read_records(run_dir / "mmguard" / "findings.jsonl"))
