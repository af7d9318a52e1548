"""Run an incident's batch again in a new process, on a CPU."""

from __future__ import annotations

import copy
import re
import traceback
import warnings
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Callable, Iterator, Sequence, Union

import torch

from mmguard.boundary import DEVICE_ERROR
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.diagnoser import BAD_INDEX
from mmguard.diagnosis.evidence import gather
from mmguard.diagnosis.incident import WEIGHTS, Incident, RunSetting, load, read_summary
from mmguard.diagnosis.reruns import Rerun, passes
from mmguard.diagnosis.verdict import Remedy, explain
from mmguard.findings import Action, Blame, Code, Finding, Fix, GuardError, counted, listing
from mmguard.integrations.replay import Rebuilder, RebuiltModel, rebuilder_for
from mmguard.replay.trust import IncidentReader
from mmguard.report.text import printable, render
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.batch_check import check_batch
from mmguard.targets.suspicions import Experience

_OF_THE_BATCH = {Code.NUM_CLASSES, Code.LABEL_RANGE, Code.COUNT_MISMATCH, Code.MASK_VALUE}
_OF_THE_BATCH |= {code for code in Code if code.value.startswith(("box-", "input-", "target-non"))}
_OF_A_KERNEL = {Code.INDEX_RANGE, Code.TARGET_RANGE, Code.FORWARD_NUMERIC}
_REFUSAL = re.compile(f"{DEVICE_ERROR.pattern}|{BAD_INDEX.pattern}")

Result = Union[Finding, Exception, None]  # None if the batch passes


def replay(
    reader: IncidentReader,
    config_file: Path | None,
    checkpoint: Path | None,
    say: Callable[[str], None],
) -> bool:
    """Say what happens to the incident's batch, and return whether it fails."""
    folder = reader.folder
    summary = read_summary(folder)
    rebuild = rebuilder_for(summary.setting, folder)
    incident = reader.incident(summary)
    for name in incident.setting.modules_to_import:
        with suppress(ImportError):  # building the model will name what is missing
            import_module(name)
    rebuilt, recorded = rebuild(incident, folder, config_file), incident.finding
    control = _run_recorded(rebuild, incident, reader, checkpoint) if rebuilt.is_changed else None
    say(f"Replaying {incident.position} on a CPU, with {_shown(config_file)}.")
    result = _run(rebuilt, incident, reader, checkpoint, lambda note: say(printable(note)))
    if isinstance(result, Exception):
        lines = traceback.format_exception(type(result), result, result.__traceback__)
        trace = "\n".join(map(printable, "".join(lines).rstrip().split("\n")))
        if not (rebuilt.is_changed or _is_same(result, recorded)):
            raise GuardError(f"the model does not run here:\n{trace}") from result
        say(f"\n{trace}\n\nThe batch raises {type(result).__name__}.")
        return True
    if result is None:
        say(f"\nThe run had reported:\n{render(recorded, incident.position)}\n")
    else:
        say(f"\n{render(result, incident.position)}\n")
    say(_conclusion(result, recorded, rebuilt.is_changed, control))
    return result is not None


def _conclusion(
    found: Finding | None, recorded: Finding, is_changed: bool, control: bool | None
) -> str:
    """``control`` is whether the recorded config brings the fault back, if it could be tried."""
    if found and not _is_same(found, recorded):
        return (
            f"This is a different fault. The run's was {recorded.code}: "
            f"{printable(' '.join(recorded.details[:1]))}"
        )
    if found and is_changed:
        return "With this config it still fails. Only the config's model and precision are used."
    if found:
        return "The fault is reproduced."
    if not is_changed:
        return "Here the batch passes."
    if control:
        return "With this config the fault is gone."
    why = "the batch passes with the recorded config too"
    if control is None:
        why = "the recorded config cannot be run here for comparison"
    return f"Here the batch passes. This does not prove your change, because {why}."


def _is_same(result: Result, recorded: Finding) -> bool:
    if not isinstance(result, Finding):
        return type(result).__name__ == recorded.facts.error
    if recorded.code is Code.STEP_ERROR:  # the checker now raises before the kernel does
        return result.code in _OF_A_KERNEL and bool(_REFUSAL.search(" ".join(recorded.details)))
    if (recorded.code, result.code) == (Code.LOSS_SCALE, Code.GRAD_NONFINITE):
        return True
    return result.code is recorded.code


def _run_recorded(
    rebuild: Rebuilder, incident: Incident, reader: IncidentReader, checkpoint: Path | None
) -> bool | None:
    try:
        rebuilt = rebuild(incident, reader.folder, None)
        result = _run(rebuilt, incident, reader, checkpoint, lambda _: None)
    except GuardError:
        return None
    is_same = _is_same(result, incident.finding) if result else False
    return None if isinstance(result, Exception) and not is_same else is_same


def _run(
    rebuilt: RebuiltModel,
    incident: Incident,
    reader: IncidentReader,
    checkpoint: Path | None,
    note: Callable[[str], None],
) -> Result:
    adapter, step = rebuilt.adapter, copy.deepcopy(incident.step)  # the batch gets repaired
    adapter.model.train(adapter.training)
    for name, module in adapter.model.named_modules():
        vars(module).update(incident.attributes.get(name, {}))
    for line in (
        *_load_weights(rebuilt, incident, reader, checkpoint),
        *_match_device(adapter, incident.setting),
        *rebuilt.notes,
    ):
        note(line)
    if step.good and (rebuilt.is_changed or checkpoint or not (reader.folder / WEIGHTS).exists()):
        # Under other weights or losses, a change in this loss is no evidence about the run.
        step = step._replace(good=step.good._replace(loss=None))
    try:
        return _reproduce(rebuilt, replace(incident, step=step))
    except Exception as error:
        return error


def _shown(config_file: Path | None) -> str:
    return printable(str(config_file or "the recorded config"))


def _load_weights(
    rebuilt: RebuiltModel, incident: Incident, reader: IncidentReader, given: Path | None
) -> Iterator[str]:
    its_own = reader.folder / WEIGHTS
    path = given or next(filter(Path.is_file, [its_own, *rebuilt.checkpoints]), None)
    if path is None:
        if incident.finding.code not in _OF_THE_BATCH:
            yield "The weights are random: the incident has none, and no checkpoint was found."
        return
    content = load(path) if given else reader.weights(path)
    own = rebuilt.adapter.model.state_dict()
    stored: Any = content.get("state_dict", content) if isinstance(content, dict) else {}
    stored = stored["model"] if isinstance(stored.get("model"), dict) else stored
    stored = {re.sub(r"^module\.", "", key): value for key, value in stored.items()}
    fitting = {
        key: value
        for key, value in stored.items()
        if key in own and getattr(value, "shape", None) == getattr(own[key], "shape", ())
    }
    if own and not fitting:
        raise GuardError(f"none of the weights in {printable(str(path))} fits the model")
    # Not load_state_dict, whose hooks would convert these weights as if they were old.
    for key, value in fitting.items():
        own[key].copy_(value)
    if path != its_own:
        yield f"The weights are from {path}."
    unfit = [key for key in own if key not in fitting]
    if unfit:
        yield f"No weights fit {counted(len(unfit), 'tensor')}, left random: {listing(unfit, 2)}."


def _match_device(adapter: ModelAdapter, setting: RunSetting) -> Iterator[str]:
    """Choose a precision that a CPU has, and say how the replay differs from the run."""
    if adapter.precision and not _cpu_computes_in(adapter.precision):
        yield f"This CPU cannot compute in {adapter.precision}, so the replay uses float32."
        adapter.precision = None
    elif adapter.precision != setting.precision:
        now, then = adapter.precision or "float32", setting.precision or "float32"
        yield f"This config computes in {now}. The run used {then}."
    if setting.device != "cpu":
        yield f"The run was on {setting.device}, whose rounding and random numbers differ."


def _cpu_computes_in(precision: str) -> bool:
    dtype = getattr(torch, precision)
    with suppress(AttributeError, RuntimeError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with torch.autocast("cpu", dtype=dtype):
            return (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == dtype
    return False


def _reproduce(rebuilt: RebuiltModel, incident: Incident) -> Finding | None:
    """Check and repair the batch as the guard does, and then run it."""
    adapter, step, mixed = rebuilt.adapter, incident.step, incident.setting.mixed
    step = step.with_batch(adapter.editable(step.failed.batch))
    samples = adapter.list_samples(step.failed.batch) if adapter.training else ()
    index = AnnotationIndex(mixes_images=mixed)
    experience = Experience(adapter.is_declared_fault)
    report = check_batch(samples, rebuilt.space, lambda: index, adapter.advice, experience)
    suspected = [item.describe([item.symptom]) for item in report.suspicions]
    report.repair(samples)
    fault = _recorded_among(report.findings, incident.finding, rebuilt.is_changed)
    fault = fault or next((f for f in report.findings if f.action is not Action.DROP), None)
    suspect = _recorded_among(suspected, incident.finding, rebuilt.is_changed)
    if suspect and not fault and not passes(adapter, Rerun(*step.failed[:2])):
        fault = suspect
    if fault:
        return fault
    evidence = gather(adapter, step)
    if evidence.first.fault is None:
        return None
    files = tuple(file for sample in evidence.samples for file in sample.files)
    fault = evidence.first.fault.at(batch=files)
    # Only the run had the optimizer and the snapshot to try the learning rate with.
    recorded, remedy = incident.finding, Remedy(Fix(adapter.advice.for_divergence(step.progress)))
    if recorded.facts.blame is Blame.WEIGHTS:
        fix = Fix(recorded.advice, cause=recorded.facts.trial or "")
        remedy = Remedy(fix, covers_inputs=not rebuilt.is_changed)
    return explain(adapter, step, evidence, fault, lambda: mixed, lambda: remedy)


def _recorded_among(
    findings: Sequence[Finding], recorded: Finding, is_changed: bool
) -> Finding | None:
    rows = recorded.facts.samples, recorded.facts.rows
    for finding in findings:
        if recorded.code in _OF_THE_BATCH and (finding.facts.samples, finding.facts.rows) == rows:
            # Only the run could read the annotations, to say where the fault came from.
            is_same = finding.code is recorded.code and finding.action is not Action.STOP
            return recorded if is_same and not is_changed else finding
    return None
