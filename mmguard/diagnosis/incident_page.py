"""Prepare an incident's batch and history for its HTML report."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence

import numpy as np
import torch

from mmguard.diagnosis.incident import Incident, versions
from mmguard.findings import Blame, Finding, Outline
from mmguard.report.curves import lay_out_curve
from mmguard.report.ending import GOING_ON
from mmguard.report.page import render_page
from mmguard.report.pictures import Picture, draw_cloud, draw_image
from mmguard.report.text import explain_command, headline, replay_command, whereabouts
from mmguard.targets.boxes import BoxFormat, corners, show_box
from mmguard.targets.labels import LabelSpace
from mmguard.targets.samples import Instances, Sample

_MAX_SAMPLES, _MAX_ROWS = 32, 200
_CURVES = {"loss": "Loss", "gradient_norm": "Gradient norm", "lr": "Learning rate"}
_VERDICTS: dict[Blame | None, str] = {
    Blame.DATA: "The data is to blame",
    Blame.WEIGHTS: "The weights diverged",
    Blame.PRECISION: "The precision is to blame",
    Blame.SET_UP: "The set-up is to blame",
    Blame.MODEL: "The model fails on any batch",
    Blame.CHANCE: "A rare random draw is to blame",
}


class Panel(NamedTuple):
    """One sample."""

    name: str
    pictures: Sequence[Picture]
    outlines: Sequence[Outline]
    blamed: bool

    @property
    def rows(self) -> list[tuple[int, Outline]]:
        return sorted(enumerate(self.outlines), key=lambda row: not row[1].marked)[:_MAX_ROWS]


def incident_page(
    incident: Incident,
    samples: Sequence[Sample],
    space: LabelSpace,
    folder: Path,
    packages: Sequence[str],
) -> str:
    finding, position, history = incident.finding, incident.position, incident.step.history
    blamed = finding.facts.samples or ()
    shown = sorted(range(len(samples)), key=lambda index: index not in blamed)[:_MAX_SAMPLES]
    panels = [_panel(samples[i], space, finding if i in blamed else None) for i in shown]
    curves = (
        lay_out_curve(title, [(p.step, getattr(p, field)) for p in history], position.step)
        for field, title in _CURVES.items()
    )
    heading, where = headline(finding), whereabouts(finding, position)
    for file in finding.location.files:  # the caption of its picture has the whole path
        heading = heading.replace(file, Path(file).name)
    verdict = _VERDICTS.get(finding.facts.blame)
    return render_page(
        "incident.html",
        finding=finding,
        where=where,
        above=f"{where}: {heading}" if verdict else where,
        heading=verdict or heading,
        panels=panels,
        is_blamed=any(panel.blamed for panel in panels),
        batch_size=len(samples),
        curves=list(filter(None, curves)),
        command=replay_command(folder, finding.facts.replay_needs),
        ending=GOING_ON,
        explain=explain_command(folder.parent.parent),
        versions=versions(packages),
    )


def _panel(sample: Sample, space: LabelSpace, finding: Finding | None) -> Panel:
    rows = (finding and finding.facts.rows) or ()
    flat: list[Outline] = []
    solid: list[Outline] = []
    for instances in sample.instances:
        is_solid = instances.form is BoxFormat.CUBOID
        (solid if is_solid else flat).extend(_outlines(instances, space, rows))
    pictures = [
        draw_image(_array(image), sample.is_rgb, flat if len(sample.images) == 1 else [])
        for image in sample.images[:6]
        if image.numel() and image.dim() > 1
    ]
    pictures += [draw_cloud(_array(cloud), solid) for cloud in sample.clouds if cloud.numel()]
    return Panel(sample.name, pictures, max(solid, flat, key=len), finding is not None)


def _outlines(instances: Instances, space: LabelSpace, marked: Sequence[int]) -> list[Outline]:
    if instances.boxes is None:
        return []
    labels = [] if instances.labels is None else instances.labels.tolist()
    polygons = corners(instances.boxes, instances.form)
    return [
        Outline(
            polygon,
            space.name(labels[row]) if row < len(labels) else "",
            show_box(box),
            row in marked,
        )
        for row, (box, polygon) in enumerate(zip(instances.boxes, polygons))
    ]


def _array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().cpu()
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy()
