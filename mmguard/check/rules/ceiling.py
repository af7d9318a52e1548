"""The best score that a set-up can give: that of a perfect model, by the real metric.

Such a model finds each object where the pipeline has put it. Its boxes are then mapped back as the
head does, and cut by NMS and ``max_per_img``.
"""

from __future__ import annotations

import inspect
import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, Iterator, NamedTuple, Sequence

import numpy as np
import torch

from mmguard.check import pipelines
from mmguard.check.live.low_map import headlines, iou
from mmguard.check.pipelines import Draw
from mmguard.check.project import Rehearsal, Skipped
from mmguard.check.rules.ceiling_causes import Causes
from mmguard.config.tree import entries
from mmguard.findings import Finding, counted
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import read_record
from mmguard.integrations.mmdet.scoring import Predicted, masks_of

PERFECT = 0.999
_LIMITS = re.compile(
    r"test_cfg\.(.*\.)?(max_per_img|max_num|topk|max_per_image)$|\.num_quer(y|ies)$"
)
_MASK_MODULES = re.compile("Mask(?!edConv)|Ins(?!tanceNorm)|SOLO|Seg|Panoptic|YOLACT")
_PAIRS = 20_000  # of boxes, which take half a second
_STAGES = "geometry", "limit", "nms", "ids", "images"


class Shot(NamedTuple):
    """``seen`` has the boxes as the head would give them, if that is not as they are annotated."""

    draw: Draw
    record: Any
    boxes: np.ndarray
    labels: np.ndarray
    seen: np.ndarray | None


def corner_marks(record: Any, width: int, height: int) -> Any:
    """An L around the centre, whose missing corner shows a flip."""
    return np.array([[0.5, 0.3, 0.7, 0.7], [0.3, 0.5, 0.7, 0.7]]) * ([width, height] * 2)


def check_ceiling(rehearsal: Rehearsal, split: str) -> Iterator[Finding]:
    perfect = _PerfectModel(rehearsal, split)
    metrics = perfect.evaluate(_STAGES)
    causes = Causes(rehearsal, split, perfect.scorer)
    yield from causes.unknown_best_key(metrics)
    yield from causes.void_scores(metrics)
    scores = headlines(metrics)
    if not scores:
        raise Skipped("the metric gives no mAP")
    name = min(scores, key=scores.__getitem__)
    images = counted(len(perfect.shots), f"{split} image")
    rehearsal.steps.append(f"A perfect model scores {name} {scores[name]:.3f} on {images}.")
    if scores[name] >= PERFECT:
        return

    def score(*stages: str) -> float:
        return headlines(perfect.evaluate(stages)).get(name, 0)

    def found(value: float, cause: Finding) -> Finding:
        subject = f"a perfect model would score {name} {value:.3f}: {cause.subject}"
        details = (*cause.details, f"Measured on {images}, with the real pipeline and metric.")
        return replace(cause, subject=subject, details=details).at(splits=(split,))

    most = max(len(shot.boxes) for shot in perfect.shots)
    if (
        sum(map(_pairs, perfect.shots)) > 2 * _PAIRS
        and min(perfect.limits.values(), default=most) < most
    ):
        yield found(scores[name], causes.of_stage("limit", scores[name], perfect, most))
        return
    best = score()
    if best < PERFECT:
        per_class = max(np.bincount(shot.labels, minlength=1).max() for shot in perfect.shots)
        yield found(best, causes.of_metric(best, perfect.shots, int(per_class)))
    for stage in _STAGES if best > 0.5 else ():
        value = score(stage) if perfect.applies(stage) else best
        if value < best - (1 - PERFECT):
            yield found(value, causes.of_stage(stage, value / best, perfect, most))


class _PerfectModel:
    def __init__(self, rehearsal: Rehearsal, split: str) -> None:
        self._rehearsal, self._split = rehearsal, split
        self.scorer = rehearsal.scorer(split)
        if self.scorer.reason_to_skip():
            raise Skipped(self.scorer.reason_to_skip())
        try:
            self._model = rehearsal.adapter().model
        except Skipped:  # it is then treated as one whose heads are unknown
            self._model = torch.nn.Module()
        self.shots = _affordable(list(self._shots())) if self.scorer.coco else list(self._shots())
        if not any(len(shot.boxes) for shot in self.shots):
            raise Skipped(f"the {split} images that were drawn have no boxes")
        settings = [
            item for item in entries(rehearsal.model, "model") if "train_cfg" not in item[0]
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

    def applies(self, stage: str) -> bool:
        if stage == "geometry":
            return any(shot.seen is not None for shot in self.shots)
        return bool(dict(limit=self.limits, nms=self.nms).get(stage, self.scorer.coco is not None))

    def evaluate(self, stages: Sequence[str]) -> dict[str, Any]:
        """``stages`` are those that may cost something. The others are taken as ideal."""
        self._rehearsal.progress("Scoring a perfect model", 0, 0)
        predictions = [self._predict(shot, stages) for shot in self.shots]
        try:
            return dict(self.scorer.score(predictions, "ids" not in stages, "images" in stages))
        except Exception as error:
            causes = Causes(self._rehearsal, self._split, self.scorer)
            raise causes.of_error(error, self.shots) from error

    def _predict(self, shot: Shot, stages: Sequence[str]) -> Predicted:
        boxes = shot.seen if "geometry" in stages and shot.seen is not None else shot.boxes
        rows = np.arange(len(boxes))
        if "nms" in stages and self.nms:
            is_near = iou(shot.boxes, shot.boxes) > min(self.nms.values())
            is_near &= shot.labels[:, None] == shot.labels
            kept = np.ones(len(rows), bool)
            for row in rows:
                kept[row] = not (is_near[row, :row] & kept[:row]).any()
            rows = rows[kept]
        if "limit" in stages and self.limits:
            rows = rows[: min(self.limits.values())]
        masks = masks_of(self.scorer.dataset, shot.draw.index) if self._has_masks else None
        masks = masks and [masks[row] for row in rows]
        sample = shot.draw.sample
        return Predicted(
            shot.draw.index, sample, boxes[rows], shot.labels[rows], masks, self._has_masks
        )

    def _shots(self) -> Iterator[Shot]:
        rehearsal, split = self._rehearsal, self._split
        pairs = {pair[0].index: pair for pair in pipelines.painted(rehearsal, split, corner_marks)}
        draws = pipelines.drawn(rehearsal, split).draws
        extra = set(self.scorer.images_with_id_0()) - {item.index for item in draws}
        maps = {index: self._round_trip(*pair) for index, pair in pairs.items()}
        if any(found is not None for found in maps.values()):
            draws = [item for item in draws if item.index in maps]
        for item in draws + (pipelines.draw(rehearsal, split, list(extra)).draws if extra else []):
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
        meta = self._rehearsal.setup.metainfo(marked.sample)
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
