"""Final mAP under three faults: stock, with clipping, with skipping, and with rollback.

See benchmarks/training.py for the runs. The guard leaves a run as it is until it acts, bit for bit,
so a run in which it did not act stands for the one without that action, which is not repeated.
Results are appended to a file as they come, and a second call goes on from there.
"""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
from pathlib import Path

import torch
from mmengine.hooks import Hook

from benchmarks.training import train

MODELS = ("tood", "atss", "ssd", "ssd on BCCD")
METHODS = ("stock", "clipping", "skipping", "rollback")
FAULTS = {
    "jump": "Rate x50 from step 161",
    "high": "Rate x50 from the start",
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


def measure(name: str, seed: int, fault: str, bccd: Path | None) -> dict:
    model, data = name.split()[0], bccd if "BCCD" in name else None
    if fault == "none":
        result = train(model, seed, [dict(GUARD, rollback=True)], data)
        return dict(mAP=result.mAP, codes=[finding["code"] for finding in result.findings])
    jump = dict(type="MultiStepLR", by_epoch=False, milestones=[ONSET], gamma=FACTOR)
    change = dict(jump=dict(schedule=(jump,)), high=dict(rate=FACTOR), burst={})[fault]

    def under(*hooks, **settings):
        planted = [Burst()] * (fault == "burst")
        return train(model, seed, [*planted, *hooks], data, **change, **settings)

    rollback = under(dict(GUARD, rollback=True))
    actions = [finding["action"] for finding in rollback.findings]
    skipping = under(GUARD) if "rollback" in actions else rollback
    stock = under() if any(f["action"] != "none" for f in skipping.findings) else skipping
    results = dict(zip(METHODS, (stock, under(clip=CLIP), skipping, rollback)))
    first = next((f for f in rollback.findings if f["action"] == "rollback"), None)
    return dict(
        {method: result.mAP for method, result in results.items()},
        rollbacks=actions.count("rollback"),
        trigger=first and first["code"],
        delay=first and first["step"] - (0 if fault == "high" else ONSET),
        error=rollback.error,
    )


def read(path: Path) -> dict:
    lines = path.read_text().splitlines() if path.exists() else []
    return {tuple(record["case"]): record for record in map(json.loads, lines)}


def report(records: dict) -> None:
    def kept(case, method):
        return records[case][method] >= 0.9 * records[(*case[:2], "none")]["mAP"]

    print(f"| Model | Fault | {' | '.join(METHODS)} | undisturbed |")
    for name, fault in itertools.product(MODELS, FAULTS):
        cases = [case for case in records if (case[0], case[2]) == (name, fault)]
        if cases:
            means = [statistics.mean(records[case][m] for case in cases) for m in METHODS]
            means.append(statistics.mean(records[(*case[:2], "none")]["mAP"] for case in cases))
            print(f"| {name} | {fault} | {' | '.join(f'{mean:.2f}' for mean in means)} |")
    faulty = [case for case in records if case[2] != "none"]
    lost = [case for case in faulty if not kept(case, "stock")]
    print(f"Stock loses {len(lost)} of {len(faulty)} runs. Of those, within 10% of undisturbed:")
    for method in METHODS[1:]:
        print(f"  {method}: {sum(kept(case, method) for case in lost)}")
    for case in faulty:
        if not kept(case, "rollback"):
            print("Not kept:", records[case], "of", records[(*case[:2], "none")]["mAP"])
    for trigger in ("collapse", "skip-limit"):
        delays = [records[c]["delay"] for c in faulty if records[c]["trigger"] == trigger]
        if delays:
            spread = f"{min(delays)} to {max(delays)}, median {statistics.median(delays):g}"
            print(f"First rollback by {trigger}: {len(delays)} runs, after {spread} iterations")
    codes = [code for record in records.values() for code in record.get("codes", ())]
    print(f"Findings in the undisturbed runs: {codes}")


def plot(records: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    panels = figure.subplots(1, len(FAULTS), sharey=True)
    for panel, (fault, title) in zip(panels, FAULTS.items()):
        for number, (name, marker) in enumerate(zip(MODELS, "os^D")):
            cases = [case for case in records if (case[0], case[2]) == (name, fault)]
            spots = [
                (place + 0.19 * (number - 1.5) + 0.025 * (run - 2), records[case][method], case)
                for run, case in enumerate(cases)
                for place, method in enumerate(METHODS)
            ]
            shares = [score / records[(*case[:2], "none")]["mAP"] for _, score, case in spots]
            label = name.replace(name.split()[0], name.split()[0].upper())
            panel.scatter(
                [x for x, *_ in spots], shares, 20, marker=marker, alpha=0.75, label=label
            )
        panel.axhline(0.9, color="grey", linestyle="--", linewidth=0.8)
        panel.set(title=title, xticks=range(len(METHODS)), xticklabels=METHODS)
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
    parser.add_argument("--seeds", type=int, nargs="*", default=range(10, 15))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    models = [name for name in options.models if options.bccd or "BCCD" not in name]
    for seed, name, fault in itertools.product(options.seeds, models, ("none", *FAULTS)):
        if (name, seed, fault) not in read(options.results):
            record = dict(case=(name, seed, fault), **measure(name, seed, fault, options.bccd))
            with options.results.open("a") as file:
                print(json.dumps(record), file=file)
    records = read(options.results)
    report(records)
    if options.plot:
        plot(records, options.plot)


if __name__ == "__main__":
    main()
