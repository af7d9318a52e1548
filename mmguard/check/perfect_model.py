"""A perfect model, to measure the best score that a set-up can give with its real metric.

Such a model finds each object where the pipeline has put it. Its boxes are then mapped back as the
head does, and cut by NMS and ``max_per_img``.
"""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from enum import Enum, auto
from functools import lru_cache
from typing import Any, Collection, Iterator, NamedTuple

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.confinement import confined
from mmguard.check.pipelines import Draw
from mmguard.check.project import Project
from mmguard.config.tree import entries
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import read_record
from mmguard.integrations.mmdet.framework import Skipped
from mmguard.integrations.mmdet.scoring import Predicted, iou, masks_of

_LIMITS = re.compile(
    r"test_cfg\.(.*\.)?(max_per_img|max_num|topk|max_per_image)$|\.num_quer(y|ies)$"
)
_MASK_MODULES = re.compile("Mask(?!edConv)|Ins(?!tanceNorm)|SOLO|Seg|Panoptic|YOLACT")
_PAIRS = 20_000  # of boxes, which take half a second


class Handicap(Enum):
    """What may cost a perfect model some of its score."""

    GEOMETRY = auto()  # the head does not undo what the pipeline does
    LIMIT = auto()  # max_per_img
    NMS = auto()
    ID_ZERO = auto()
    UNSEEN_IMAGES = auto()  # which only the metric's file has


class MetricError(Exception):
    """The metric has raised the error that is the cause of this one."""


class Shot(NamedTuple):
    """``seen`` has the boxes as the head would give them, if that is not as they are annotated."""

    draw: Draw
    record: Any
    boxes: np.ndarray
    labels: np.ndarray
    seen: np.ndarray | None


class PerfectModel:
    """``limits`` and ``nms`` have the settings that cut its predictions, by key path."""

    def __init__(self, project: Project, split: str) -> None:
        self.project, self.split = project, split
        self.scorer = project.scorer(split)
        if self.scorer.reason_to_skip():
            raise Skipped(self.scorer.reason_to_skip())
        self._model = project.model_if_built() or torch.nn.Module()  # whose heads are unknown
        self.shots = _affordable(list(self._shots())) if self.scorer.coco else list(self._shots())
        if not any(len(shot.boxes) for shot in self.shots):
            raise Skipped(f"the {split} images that were drawn have no boxes")
        settings = [
            item for item in entries(project.model_config, "model") if "train_cfg" not in item[0]
        ]
        if not settings:
            settings = list(entries(dict(test_cfg=getattr(self._model, "test_cfg", None)), "model"))
        self.limits = {p: v for p, _, v in settings if _LIMITS.search(p) and isinstance(v, int)}
        self.limits = {path: value for path, value in self.limits.items() if value > 0}
        self.nms = {
            f"{path}.iou_threshold": value["iou_threshold"]
            for path, key, value in settings
            if key == "nms" and isinstance(value, dict) and value.get("type", "nms") == "nms"
            if "iou_threshold" in value and ".rpn" not in path
        }
        kinds = {type(module) for module in self._model.modules()}
        heads = list(filter(_is_head, kinds))
        self.is_stock = all(map(sources.is_stock, [type(self._model), *heads]))
        self._has_masks = not self.is_stock or any(_MASK_MODULES.search(k.__name__) for k in kinds)

    @property
    def most_boxes(self) -> int:
        return max(len(shot.boxes) for shot in self.shots)

    @property
    def is_slow(self) -> bool:
        return sum(map(_pairs, self.shots)) > 2 * _PAIRS

    def handicaps(self) -> list[Handicap]:
        """Return those that can matter here."""
        applies = {
            Handicap.GEOMETRY: any(shot.seen is not None for shot in self.shots),
            Handicap.LIMIT: bool(self.limits),
            Handicap.NMS: bool(self.nms),
        }
        return [item for item in Handicap if applies.get(item, self.scorer.coco is not None)]

    def evaluate(self, handicaps: Collection[Handicap]) -> dict[str, Any]:
        """Return the metric's results. Everything but the ``handicaps`` is taken as ideal."""
        self.project.progress("Scoring a perfect model", 0, 0)
        predicted = [self._predict(shot, handicaps) for shot in self.shots]
        renumber, unseen = Handicap.ID_ZERO not in handicaps, Handicap.UNSEEN_IMAGES in handicaps
        try:
            with confined():
                return dict(self.scorer.score(predicted, renumber, unseen))
        except Exception as error:
            raise MetricError from error

    def _predict(self, shot: Shot, handicaps: Collection[Handicap]) -> Predicted:
        boxes = (
            shot.seen if Handicap.GEOMETRY in handicaps and shot.seen is not None else shot.boxes
        )
        rows = np.arange(len(boxes))
        if Handicap.NMS in handicaps and self.nms:
            is_near = iou(shot.boxes, shot.boxes) > min(self.nms.values())
            is_near &= shot.labels[:, None] == shot.labels
            kept = np.ones(len(rows), bool)
            for row in rows:
                kept[row] = not (is_near[row, :row] & kept[:row]).any()
            rows = rows[kept]
        if Handicap.LIMIT in handicaps and self.limits:
            rows = rows[: min(self.limits.values())]
        masks = masks_of(self.scorer.dataset, shot.draw.index) if self._has_masks else None
        masks = masks and [masks[row] for row in rows]
        sample = shot.draw.sample
        return Predicted(
            shot.draw.index, sample, boxes[rows], shot.labels[rows], masks, self._has_masks
        )

    def _shots(self) -> Iterator[Shot]:
        project, split = self.project, self.split
        pairs = {pair[0].index: pair for pair in pipelines.painted(project, split, True)}
        draws = pipelines.drawn(project, split).draws
        extra = set(self.scorer.images_with_id_0()) - {item.index for item in draws}
        maps = {index: self._round_trip(*pair) for index, pair in pairs.items()}
        if any(found is not None for found in maps.values()):
            draws = [item for item in draws if item.index in maps]
        if extra:
            draws = draws + pipelines.draw(project, split, list(extra)).draws
        for item in draws:
            try:
                record, listed, labels = read_record(self.scorer.dataset, item.index)
                boxes = np.array(listed, np.float32).reshape(len(labels), 4)
            except Exception as error:
                raise Skipped("the dataset's records hold no plain boxes") from error
            trip, seen = maps.get(item.index), None
            if trip is not None:
                corners = boxes.reshape(-1, 2, 2) * trip[0] + trip[1]
                seen = np.sort(corners, 1).reshape(-1, 4).astype(np.float32)
            yield Shot(item, record, boxes, np.array(labels, int), seen)

    def _round_trip(self, blank: Draw, marked: Draw) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the scale and shift that pipeline and head together give a box, if any."""
        meta = self.project.framework.metainfo(marked.sample)
        rows, columns = np.nonzero(pipelines.footprint(blank, marked, 0.5))
        if len(rows) < 64 or "ori_shape" not in meta:
            return None
        points, size = np.stack([columns, rows], 1), np.array(meta["ori_shape"][1::-1])
        went = np.stack([points.min(0), points.max(0) + 1]).astype(float)
        went = np.where(points.mean(0) + 0.5 < went.mean(0), went[::-1], went)
        painted = (np.array([[0.3], [0.7]]) * size).round()
        factor = np.resize(np.array(meta.get("scale_factor", 1), float), 2)
        back = (went - self._offset(meta)) / factor
        if (np.abs(back - painted) <= 1 + 1.5 / factor).all():
            return None
        scale = (back[1] - back[0]) / (painted[1] - painted[0])
        return scale, back[0] - scale * painted[0]

    def _offset(self, meta: Any) -> Any:
        """Some heads take off a padding that a transform has noted as top, bottom, left, right."""
        kinds = {base for module in self._model.modules() for base in type(module).__mro__}
        for key in (key for key in ("pad_param", "border") if key in meta):
            texts = [_source(kind) for kind in kinds if _is_head(kind)]  # none if it was not built
            if not texts or any(re.search(f"['\".]{key}", text) for text in texts):
                return np.array([meta[key][2], meta[key][0]], float)
        return 0


def _pairs(shot: Shot) -> int:
    return int((np.bincount(shot.labels).astype(float) ** 2).sum())


def _affordable(shots: list[Shot]) -> list[Shot]:
    """pycocotools compares each two boxes of a class 40 times, in Python."""
    kept, spent = [], 0
    for shot in shots:
        is_cheap = _pairs(shot) <= _PAIRS / 50
        if is_cheap or not spent or spent + _pairs(shot) <= _PAIRS:
            kept.append(shot)
            spent += 0 if is_cheap else _pairs(shot)
    return kept


def _is_head(kind: type) -> bool:
    return "Head" in kind.__name__


@lru_cache(maxsize=None)
def _source(kind: type) -> str:
    with suppress(OSError, TypeError):
        return inspect.getsource(kind)
    return ""
