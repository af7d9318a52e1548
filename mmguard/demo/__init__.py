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
from typing import Any

from mmguard.demo.table import side_by_side
from mmguard.demo.voc import VocFolder, read_voc_folder
from mmguard.findings import GuardError, counted, listing

_BATCH_SIZE = 4
_PIXELS_A_MINUTE = 40_000_000  # what the detector trains on in that time, on one core
_RUNS = ("stock", "guarded")


def run_demo(data: Path | None, epochs: int | None, work_dir: Path | None) -> bool:
    """Print the comparison, and say whether the guarded run came to its end."""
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
        from mmguard.demo.drawn import SIZE, draw_data_set, plant_faults

        draw_data_set(work_dir / "data", train=96, val=48)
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
    return guarded["error"] is None


def _train_both(
    folder: VocFolder, size: tuple[int, int], epochs: int, work_dir: Path
) -> list[dict[str, Any]]:
    """Run each in a process of its own, on one thread, so that they share two cores."""
    processes = []
    try:
        for run in _RUNS:
            place = work_dir / run
            place.mkdir(parents=True)
            job = {**folder._asdict(), "root": str(folder.root), "size": size, "epochs": epochs}
            job.update(guarded=run == "guarded", batch_size=_BATCH_SIZE)
            (place / "job.json").write_text(json.dumps(job))
            command = [sys.executable, "-m", "mmguard.hosts.engine.demo", str(place)]
            env = {
                **os.environ,
                "OMP_NUM_THREADS": "1",
                "CUDA_VISIBLE_DEVICES": "",
                "PYTHONUTF8": "1",
            }
            with open(place / "output.txt", "w") as log:
                processes.append(subprocess.Popen(command, stdout=log, stderr=log, env=env))
        for process in processes:
            process.wait()
    finally:
        for process in processes:
            process.kill()
    return [_result(work_dir / run) for run in _RUNS]


def _result(place: Path) -> dict[str, Any]:
    if not (place / "result.json").exists():
        output = (place / "output.txt").read_text(errors="replace").strip().splitlines()
        raise GuardError(f"the demo could not run: {' '.join(output[-1:])} See {place}/output.txt")
    result = json.loads((place / "result.json").read_text())
    journal = place / "mmguard" / "findings.jsonl"
    lines = journal.read_bytes().splitlines() if journal.exists() else []
    return {**result, "records": [json.loads(line) for line in lines]}
