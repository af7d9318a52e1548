"""Bring an incident back in a new process, on a CPU."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Callable, Mapping

import torch

from mmguard import _hook_adapter
from mmguard.checks.annotations import AnnotationIndex
from mmguard.diagnose.evidence import gather, read_samples
from mmguard.diagnose.incident import MODEL, WEIGHTS, Incident, load, read_facts
from mmguard.diagnose.modes import HAS_MODES
from mmguard.diagnose.verdict import explain
from mmguard.findings import Action, Code, Finding, GuardError, counted, listing
from mmguard.guard.triage import triage
from mmguard.hosts.classes import find_label_space
from mmguard.report.text import render

_GENERATIONS = {"engine": "MMDetection 3.x", "mmcv1": "MMDetection 2.x"}
_OF_THE_BATCH = {Code.NUM_CLASSES, Code.LABEL_RANGE, Code.COUNT_MISMATCH}
_OF_THE_BATCH |= {code for code in Code if code.value.startswith(("box-", "input-"))}


def replay(
    folder: Path, config_file: Path | None, checkpoint: Path | None, say: Callable[[str], None]
) -> bool:
    """Say what happens to the incident's batch, and give whether it fails."""
    facts = read_facts(folder)
    if not HAS_MODES:
        raise GuardError(f"a replay needs torch 1.13 or later; this is {torch.__version__}")
    if facts.get("host") != _hook_adapter():
        needed = _GENERATIONS.get(facts.get("host", ""), "another framework")
        raise GuardError(f"{folder} is from {needed}. Replay it in such an environment.")
    _import_user_code(facts)
    incident = Incident.read(folder, facts)
    bench, config = _rebuild(incident, config_file, folder)
    say(f"Replaying {incident.position} on a CPU, with {config_file or 'the recorded config'}.")
    for note in _load_weights(bench.model, incident, folder, checkpoint):
        say(note)
    if bench.precision and not _cpu_computes_in(bench.precision):
        say(f"Here a CPU cannot compute in {bench.precision}, so this is in float32.")
        bench.precision = None
    elif bench.precision != facts["precision"]:
        now, then = bench.precision or "float32", facts["precision"] or "float32"
        say(f"This config computes in {now}. The run did in {then}.")
    if facts["device"] != "cpu":
        say(f"The run was on {facts['device']}, whose rounding and random numbers differ.")

    if (config_file or checkpoint or not (folder / WEIGHTS).exists()) and incident.case.good:
        # Under other weights or losses, a change in this loss says nothing of the run.
        incident.case = incident.case._replace(good=incident.case.good._replace(loss=None))

    recorded = incident.finding
    try:
        finding = _check_batch(bench, config, incident) or _run_batch(bench, incident)
    except Exception as error:
        trace = traceback.format_exc().rstrip()
        if not config_file and type(error).__name__ != recorded.facts.get("error"):
            raise GuardError(f"the model does not run here:\n{trace}") from error
        say(f"\n{trace}\n\nThe batch raises {type(error).__name__}.")
        return True
    if finding is None:
        say(f"\nThe run had reported:\n{render(recorded, incident.position)}\n")
        say("With this config the fault is gone." if config_file else "Here the batch passes.")
        return False
    say(f"\n{render(finding, incident.position)}\n")
    if config_file:
        say("With this config it still fails. Only its model and its precision take part.")
    else:
        say("The fault is reproduced.")
    return True


def _import_user_code(facts: Mapping[str, Any]) -> None:
    """Import what defines the model's classes, from the current folder too, as training did."""
    sys.path.append(os.getcwd())
    for name in facts["imports"]:
        with suppress(ImportError):  # building the model will name what is missing
            import_module(name)


def _rebuild(incident: Incident, config_file: Path | None, folder: Path) -> tuple[Any, Any]:
    try:
        host = import_module(f"mmguard.hosts.{incident.setting['host']}.bench")
    except ImportError as error:
        raise GuardError(f"a replay needs MMDetection's environment: {error}") from error
    if not (config_file or incident.model["config"]):
        raise GuardError("the run had no config to record. Give its config with --config.")
    try:
        if config_file:
            config = host.read_config(str(config_file))
        else:
            config = host.restore_config(incident.model["config"])
        torch.manual_seed(0)
        bench = host.build_bench(config, incident.position)
    except Exception as error:
        raise GuardError(
            f"cannot build the model of {config_file or folder / MODEL}: {type(error).__name__}: "
            f"{error}\nIf it has classes of your own, replay from the folder that you train from."
        ) from error
    bench.precision = incident.setting["precision"]
    if config_file:
        bench.precision = host.configured_precision(config, incident.position.loop)
    bench.model.train(bench.training)
    for name, module in bench.model.named_modules():
        vars(module).update(incident.model["attributes"].get(name, {}))
    return bench, config


def _load_weights(model: Any, incident: Incident, folder: Path, given: Path | None) -> list[str]:
    recorded, work_dir = incident.setting["checkpoint"], folder.resolve().parent.parent
    places = [folder / WEIGHTS]
    if recorded:  # the work folder may have been moved
        places += [Path(recorded), work_dir / Path(recorded).name]
    with suppress(OSError):
        places.append(work_dir / Path((work_dir / "last_checkpoint").read_text().strip()).name)
    path = given or next(filter(Path.is_file, [*places, work_dir / "latest.pth"]), None)
    if path is None:
        needed = incident.finding.code not in _OF_THE_BATCH
        return [
            "It has no weights and no checkpoint was found, so the weights are random."
        ] * needed
    content, own = load(path), model.state_dict()
    stored = content.get("state_dict", content) if isinstance(content, dict) else {}
    stored = {
        key[len("module.") :] if key.startswith("module.") else key: v for key, v in stored.items()
    }
    fitting = {
        key: value
        for key, value in stored.items()
        if key in own and getattr(value, "shape", None) == getattr(own[key], "shape", ())
    }
    if own and not fitting:
        raise GuardError(f"none of the weights in {path} fits the model")
    # Not load_state_dict, whose hooks convert what has no version as if it were of an old one.
    for key, value in fitting.items():
        own[key].copy_(value)
    notes = [] if path == folder / WEIGHTS else [f"The weights are those of {path}."]
    if unfit := [key for key in own if key not in fitting]:
        notes.append(
            f"Random, for want of a match: {counted(len(unfit), 'tensor')}, {listing(unfit, 2)}."
        )
    return notes


def _cpu_computes_in(precision: str) -> bool:
    dtype = getattr(torch, precision)
    with suppress(RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autocast("cpu", dtype=dtype):
            return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == dtype
    return False


def _check_batch(bench: Any, config: Any, incident: Incident) -> Finding | None:
    """Check the batch as the hook does, and mend it. Give the recorded fault if it is there."""
    setting = incident.setting
    hooks = config.get("custom_hooks") or ()
    given = next((hook for hook in hooks if "NanGuardHook" in str(hook.get("type"))), setting)
    dataset = SimpleNamespace(CLASSES=setting["classes"])
    labels = given.get("num_classes"), given.get("ignore_labels", ())
    space = find_label_space(bench.model, config.get("model"), dataset, *labels)
    samples = read_samples(bench, incident.case.failed.batch) if bench.training else ()
    result = triage(samples, space, lambda: AnnotationIndex(mixes_images=setting["mixed"]))
    result.mend()
    recorded = incident.finding
    for finding in result.findings:
        same_rows = all(finding.facts.get(k) == recorded.facts.get(k) for k in ("samples", "rows"))
        if same_rows and recorded.code in _OF_THE_BATCH:
            # Only the run could read the annotations, for where the fault came from.
            return _as_recorded(finding, recorded)
    return next((f for f in result.findings if f.action is not Action.DROP), None)


def _as_recorded(finding: Finding, recorded: Finding) -> Finding:
    same = finding.action is Action.DROP and finding.details[0] == recorded.details[0]
    return recorded if same else finding


def _run_batch(bench: Any, incident: Incident) -> Finding | None:
    evidence = gather(bench, incident.case)
    if (fault := evidence.first.fault) is None:
        return None
    batch = tuple(file for sample in evidence.samples for file in sample.files)
    fault = replace(fault, batch=batch)
    return explain(bench, incident.case, evidence, fault, lambda: incident.setting["mixed"])
