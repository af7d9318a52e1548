"""An audit for programs. docs/reference/formats.md describes the fields."""

from __future__ import annotations

from mmguard.audit.result import Audit, Evaluation

FORMAT = 1


def as_json(audit: Audit) -> dict[str, object]:
    return {
        "format": FORMAT,
        "passed": audit.passed,
        "inputs": audit.inputs,
        "steps": [step._asdict() for step in audit.steps],
        "class_reasons": audit.class_reasons,
        "notes": [*audit.notes, *audit.suspect_notes],
        "splits": {each.split.name: _split(each) for each in audit.evaluations},
        "suspects": [{**each._asdict(), "kind": each.kind.value} for each in audit.suspects],
    }


def _split(evaluation: Evaluation) -> dict[str, object]:
    split = evaluation.split
    return {
        "images": len(split.images),
        "boxes": sum(each.boxes for each in evaluation.classes),
        "predictions": len(split.predictions.scores),
        "map": evaluation.map,
        "map50": evaluation.map50,
        "map75": evaluation.map75,
        "margin": evaluation.margin,
        "by_size": evaluation.by_size,
        "losses": {loss.value: gain for loss, gain in evaluation.losses.items()},
        "classes": [
            {**each._asdict(), "losses": {loss.value: gain for loss, gain in each.losses.items()}}
            for each in evaluation.classes
        ],
        "confusions": [each._asdict() for each in evaluation.confusions],
        "worst_images": [
            {
                "file": split.images.files[each.row],
                "image_id": split.images.ids[each.row],
                "missed": len(each.missed),
                "false": len(each.false),
                "found": len(each.found),
            }
            for each in evaluation.worst_images
        ],
    }
