"""Final mAP under three faults: stock, with clipping, with skipping, and with rollback.

See benchmarks/training.py for the runs. The guard leaves a run as it is until it acts, bit for bit,
so a run in which it did not act stands for the one without that action, which is not repeated.
Each run is appended to a file as it ends, and a second call goes on from there.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from pathlib import Path

import torch
from mmengine.hooks import Hook

from benchmarks.training import FINE_TUNED, train

MODELS = ("tood", "atss", "ssd", "ssd on BCCD", f"{FINE_TUNED} on BCCD")
METHODS = ("stock", "clipping", "skipping", "rollback")
FAULTS = {
    "jump": "lr x50 from step 161",
    "high": "lr x50 from the start",
    "burst": "20 corrupt batches from step 161",
}
ONSET, FACTOR, CLIP = 160, 50, 35
GUARD = dict(type="NanGuardHook", max_incident_gb=0)


class Burst(Hook):
    """In turn: images of random bytes read as floats, and 16-bit noise with far too large boxes."""

    def before_train_iter(self, runner, batch_idx, data_batch=None):
        if not ONSET <= runner.iter < ONSET + 20:
            return
        chance, images = torch.Generator().manual_seed(runner.iter), data_batch["inputs"]
        for place, sample in enumerate(data_batch["data_samples"]):
            noise = torch.randint(-(2**31), 2**31, images[place].shape, generator=chance).int()
            if runner.iter % 2:
                images[place] = noise.view(torch.float32)
            else:
                images[place] = (noise % 2**16).float()
                sample.gt_instances.bboxes.tensor[:, 2:] *= 1000


def measure(name: str, seed: int, fault: str, method: str, bccd: Path | None) -> dict:
    jump = dict(type="MultiStepLR", by_epoch=False, milestones=[ONSET], gamma=FACTOR)
    settings = dict(jump=dict(schedule=(jump,)), high=dict(rate=FACTOR)).get(fault, {})
    guards = dict(skipping=[GUARD], rollback=[dict(GUARD, rollback=True)])
    hooks = [*[Burst()] * (fault == "burst"), *guards.get(method, ())]
    data, clip = bccd if "BCCD" in name else None, CLIP if method == "clipping" else None
    result = train(name.split()[0], seed, hooks, data, clip=clip, **settings)
    rollbacks = [f for f in result.findings if f["action"] == "rollback"]
    return dict(
        mAP=result.mAP,
        error=result.error,
        codes=sorted({f["code"] for f in result.findings if not f["code"].startswith("box-")}),
        acted=any(f["action"] != "none" for f in result.findings),
        rollbacks=[(f["code"], f["step"], f["facts"]["rollback"]) for f in rollbacks],
    )


def known_already(records: dict, case: tuple, method: str) -> dict | None:
    rollback, skipping = (records.get((*case, m)) for m in ("rollback", "skipping"))
    if method == "skipping" and rollback and not rollback["rollbacks"]:
        return rollback
    return skipping if method == "stock" and skipping and not skipping["acted"] else None


def read(path: Path) -> dict:
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(record["run"]): record for record in map(json.loads, lines)}


def methods_of(records: dict) -> list[str]:
    return [method for method in METHODS if any(run[3] == method for run in records)]


def faulty_cases(records: dict) -> list[tuple]:
    """Return each model, seed and fault for which all methods have run."""
    cases, methods = dict.fromkeys(run[:3] for run in records), methods_of(records)
    return [case for case in cases if all((*case, method) in records for method in methods)]


def share(records: dict, case: tuple, method: str) -> float:
    return records[(*case, method)]["mAP"] / records[(*case[:2], "none", "rollback")]["mAP"]


def report(records: dict) -> None:
    lost = [case for case in faulty_cases(records) if share(records, case, "stock") < 0.9]
    methods = methods_of(records)[1:]
    print(f"Stock loses {len(lost)} of {len(faulty_cases(records))} runs. Within 10% of the")
    print(f"undisturbed mAP:\n| | Runs | {' | '.join(methods)} | Step of the first rollback |")
    for part in (*MODELS, *FAULTS, "all"):
        cases = [case for case in lost if part in (*case, "all")]
        kept = [sum(share(records, case, m) >= 0.9 for case in cases) for m in methods]
        taken = (records[(*case, "rollback")]["rollbacks"] for case in cases)
        steps = [rollbacks[0][1] for rollbacks in taken if rollbacks] or [0]
        when = f"{statistics.median(steps):g} ({min(steps)} to {max(steps)})"
        print(f"| {part} | {len(cases)} | {' | '.join(map(str, kept))} | {when} |")
    for case in faulty_cases(records):
        rollback, skipping = (share(records, case, m) for m in ("rollback", "skipping"))
        if rollback < max(0.9, skipping):
            taken = records[(*case, "rollback")]["rollbacks"]
            print(f"{case}: {rollback:.2f} of undisturbed; skipping alone {skipping:.2f}", taken)
    undisturbed = [record for run, record in records.items() if run[2] == "none"]
    codes = [code for record in undisturbed for code in record["codes"]]
    print(f"Findings in the {len(undisturbed)} undisturbed runs: {codes}")


def plot(records: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels, methods = figure.subplots(1, len(FAULTS), sharey=True), methods_of(records)
    for panel, (fault, title) in zip(panels, FAULTS.items()):
        for number, (name, marker) in enumerate(zip(MODELS, "os^Dv")):
            cases = [case for case in faulty_cases(records) if case[::2] == (name, fault)]
            spots = [
                (place + 0.16 * (number - 2) + 0.02 * (run - 2), share(records, case, method))
                for run, case in enumerate(cases)
                for place, method in enumerate(methods)
            ]
            label = name.replace(name.split()[0], name.split()[0].upper())
            label = label.replace(FINE_TUNED.upper(), "Fine-tuned Faster R-CNN")
            panel.scatter(*zip(*spots), 20, marker=marker, alpha=0.75, label=label)
        panel.axhline(0.9, color="grey", linestyle="--", linewidth=0.8)
        panel.set(title=title, xticks=range(len(methods)), xticklabels=methods)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_ylabel("Final mAP / undisturbed mAP")
    handles = panels[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(MODELS), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a JSON Lines file to keep the results in")
    parser.add_argument("--bccd", type=Path, help="BCCD's VOC folder")
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--seeds", type=int, nargs="*", default=range(20, 25))
    parser.add_argument("--no-clipping", action="store_true", help="saves a quarter of the time")
    parser.add_argument("--faults", nargs="+", default=FAULTS, choices=FAULTS)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    models = [name for name in options.models if options.bccd or "BCCD" not in name]
    methods = [m for m in reversed(METHODS) if not (options.no_clipping and m == "clipping")]
    runs = itertools.product(options.seeds, models, ["none", *options.faults], methods)
    for seed, name, fault, method in runs:
        case, records = (name, seed, fault), read(options.results)
        if (*case, method) not in records and (fault != "none" or method == "rollback"):
            record = known_already(records, case, method) or measure(*case, method, options.bccd)
            with options.results.open("a") as file:
                print(json.dumps({**record, "run": (*case, method)}), file=file)
    records = read(options.results)
    report(records)
    if options.plot:
        plot(records, options.plot)


if __name__ == "__main__":
    main()
