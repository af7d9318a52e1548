"""Lay an incident's batch and history out for its report."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

import numpy as np
import torch

from mmguard.checks.batch import Instances, Sample
from mmguard.checks.boxes import BoxFormat, corners, show_box
from mmguard.checks.labels import LabelSpace
from mmguard.diagnose.incident import Incident, versions
from mmguard.findings import Finding
from mmguard.report.curves import Curve
from mmguard.report.page import Panel, render_page
from mmguard.report.pictures import Outline, draw_cloud, draw_image

_MOST_SAMPLES = 32
_CURVES = {"loss": "Loss", "gradient_norm": "Gradient norm", "rate": "Learning rate"}


def report_of(incident: Incident, samples: Sequence[Sample], space: LabelSpace, path: Path) -> str:
    finding, history = incident.finding, incident.case.history
    guilty = finding.facts.get("samples", ())
    places = sorted(range(len(samples)), key=lambda place: place not in guilty)[:_MOST_SAMPLES]
    panels = [
        _panel(samples[place], space, finding if place in guilty else None) for place in places
    ]
    curves = [
        Curve(title, [(point.step, getattr(point, field)) for point in history])
        for field, title in _CURVES.items()
    ]
    return render_page(finding, incident.position, panels, len(samples), curves, path, versions())


def _panel(sample: Sample, space: LabelSpace, finding: Finding | None) -> Panel:
    rows = finding.facts.get("rows", ()) if finding else ()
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
