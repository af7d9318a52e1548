"""Read the file and the transform out of an error that a data pipeline raised.

All of it comes from the traceback, so that no transform is wrapped and healthy samples pay nothing.
"""

from __future__ import annotations

import os
import traceback
from dataclasses import replace
from types import FrameType
from typing import Any, Mapping

from mmguard.advice import FIX_THE_SAMPLE
from mmguard.findings import Finding, Location
from mmguard.integrations.load_failure import load_failure


def file_of(record: Mapping[str, Any]) -> str | None:
    """Return the file that a sample's record, or the dict in its pipeline, stands for."""
    lidar = record.get("lidar_points")
    nested = lidar.get("lidar_path") if isinstance(lidar, dict) else None
    for path in (record.get("lidar_path"), nested, record.get("img_path"), _file_of_2x(record)):
        if isinstance(path, (list, tuple)) and path:  # several views or frames
            path = path[0]
        if path and isinstance(path, (str, os.PathLike)):
            return os.fspath(path)
    return None


def _file_of_2x(record: Mapping[str, Any]) -> object:
    info = record.get("img_info")
    if isinstance(info, dict) and isinstance(info.get("filename"), str):
        return os.path.join(record.get("img_prefix") or "", info["filename"])
    return record.get("pts_filename") or ("ori_filename" in record and record.get("filename"))


def describe_replaceable(error: Exception, index: object) -> Finding | None:
    """Describe a failure for which another sample can stand in."""
    # MMEngine says this after it has itself tried 1,000 samples: no fault of any one of them.
    return None if "Cannot find valid image after" in str(error) else describe_failure(error, index)


def describe_failure(error: Exception, index: object) -> Finding:
    """Describe why the sample at ``index`` could not be loaded."""
    transform, record = _innermost_transform(error)
    line = traceback.extract_tb(error.__traceback__)[-1].line
    shape, notes = getattr(record.get("img"), "shape", ()), []
    if isinstance(error, FileNotFoundError):
        fix = "Restore the file or remove its annotation. If many fail, check data_prefix."
    elif "mix_results" in f"{error} {line}" and "mix_results" not in record:
        fix = f"{transform} gets its other images from a MultiImageMixDataset."
        fix += " Wrap the dataset in one."
    elif 0 in shape:
        notes.append(f"The image that it was given is empty: its shape is {tuple(shape)}.")
        fix = "Change the earlier crop so that it keeps at least one pixel."
    elif hasattr(record.get("points"), "__len__") and not len(record["points"]):
        notes.append("The point cloud that it was given is empty.")
        fix = "Check the file, and the transforms that filter its points."
    elif transform and transform.startswith("LoadImage"):
        fix = "The file could not be read as an image. Replace it or remove its annotation."
    else:
        fix = FIX_THE_SAMPLE
    failure = load_failure(error, index, file_of(record), transform, fix, *notes)
    if not _came_after_mixing(error):
        return failure
    parts = filter(None, map(file_of, [record, *record.get("mix_results", ())]))
    location = Location(batch=tuple(dict.fromkeys(parts)))
    return replace(failure, subject="a sample mixed from several images", location=location)


def _innermost_transform(error: Exception) -> tuple[str | None, Mapping[str, Any]]:
    """Find the last transform in the traceback, and the record that it worked on."""
    name: str | None = None
    record: Mapping[str, Any] = {}
    for frame, _ in traceback.walk_tb(error.__traceback__):
        records = [v for v in frame.f_locals.values() if isinstance(v, dict) and file_of(v)]
        if records:
            record = records[0]
            name = _transform_name(frame) or name
    return name, record


def _came_after_mixing(error: Exception) -> bool:
    """Return whether the transform that raised is, or follows, one that mixes in other images."""
    mixed = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        variables = frame.f_locals
        owner, current = variables.get("self"), variables.get("t", variables.get("transform"))
        steps = getattr(owner, "transforms", None) or getattr(owner, "pipeline", None)
        if frame.f_code.co_name in ("prepare_data", "prepare_train_img"):  # of a single image
            mixed = False
        elif isinstance(steps, list) and any(step is current for step in steps):
            mixed |= any(hasattr(step, "get_indexes") for step in steps[: steps.index(current) + 1])
    return mixed


def _transform_name(frame: FrameType) -> str | None:
    variables = frame.f_locals
    if "self" not in variables:  # a plain function is a transform if a pipeline called it
        caller = frame.f_back.f_locals.get("self") if frame.f_back else None
        return frame.f_code.co_name if type(caller).__name__ == "Compose" else None
    # A mixing dataset raises in its own frame when a transform keeps leaving nothing.
    owner = variables["self"] if callable(variables["self"]) else variables.get("transform")
    return None if owner is None or type(owner).__name__ == "Compose" else type(owner).__name__
