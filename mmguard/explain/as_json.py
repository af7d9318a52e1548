"""An explanation for programs. See docs/reference/formats.md."""

from __future__ import annotations

from mmguard.explain.ending import Ending
from mmguard.explain.explanation import Explanation, FolderExplanation
from mmguard.findings import Finding

FORMAT_VERSION = 1


def as_json(result: Explanation) -> dict[str, object]:
    """Each collapse is a finding of its own, also where the text tells it with a crash."""
    review, is_folder = result.review, isinstance(result, FolderExplanation)
    told = [(error.code, error.location) for error in review.errors]
    collapses = [one for one in review.collapses if (one.code, one.location) not in told]
    notes = [*review.notes, *result.outcome.verdicts]
    findings = sorted([*review.errors, *collapses, *notes], key=result.run.order_of)
    fields: dict[str, object] = {
        "format": FORMAT_VERSION,
        "passed": result.passed,
        "setting": review.setting,
        "loss_lines": result.loss_lines,
        "findings": [_finding(one, with_file=is_folder) for one in findings],
        "result": result.outcome.dump(),
    }
    return {**fields, **_folder(result)} if isinstance(result, FolderExplanation) else fields


def _finding(finding: Finding, with_file: bool) -> dict[str, object]:
    facts = finding.facts
    fields: dict[str, object] = {
        "severity": finding.severity.value,
        "code": finding.code,
        "line": finding.location.line,
        "subject": finding.subject,
        "details": list(finding.details),
        "advice": finding.advice,
        "causes": [
            {"cause": fix.cause, "seen": list(fix.evidence), "next": fix.advice}
            for fix in finding.fixes
            if fix.cause
        ],
        "repeats": list(facts.repeats or ()),
    }
    if facts.levels:
        levels = {name: list(pair) for name, pair in facts.levels.items()}
        fields.update(since=facts.since, levels=levels, healed_line=facts.healed_line)
    if with_file:
        fields["file"] = finding.location.files[0]
    return fields


def _folder(result: FolderExplanation) -> dict[str, object]:
    step, (good, rejected, _) = result.next_step, result.checkpoints
    later = {one.start: _ending(one.ending) for one in result.later}
    return {
        "work_dir": str(result.folder.path),
        "summary": result.summary,
        "ending": _ending(result.ending),
        "starts": [
            {
                "name": start.name,
                "log": start.log and str(start.log),
                "trains": start.trains,
                "resumed_at": start.resumed and start.first_step,
                "reached": start.reached and start.reached.step,
                "in_run": start in result.run.starts,
                "ending": later.get(start),
            }
            for start in result.folder.starts
        ],
        "unread": list(result.folder.unread),
        "unused": list(map(str, result.unused)),
        "counters": {**result.counts.totals, "exact": result.counts.is_exact},
        "faults": [
            {
                "code": count.code,
                "times": count.times,
                "files": count.files,
                "incidents": sorted({str(one.incident) for one in count.records if one.incident}),
            }
            for count in result.counts.by_code
        ],
        "checkpoint": good and {"path": str(good.path), "step": good.step},
        "rejected_checkpoints": [
            {"path": str(one.path), "step": one.step, "reason": one.flaw} for one in rejected
        ],
        "next": step
        and {
            "advice": step.advice,
            "config_file": step.file and str(step.file),
            "config_lines": list(step.lines),
            "command": step.command or None,
        },
    }


def _ending(ending: Ending) -> dict[str, object]:
    record = ending.record
    return {
        "how": ending.how,
        "position": ending.position and ending.position._asdict(),
        "code": record and record.code,
        "message": "\n".join(record.lines) if record else ending.error or None,
        "incident": record and record.incident and str(record.incident),
    }
