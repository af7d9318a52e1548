"""Read the mAP and each class's AP from a line of metrics, or from the metrics' tables."""

from __future__ import annotations

import re
from math import nan
from typing import Mapping

NO_TRUTH = -1.0  # pycocotools' score where there is no box to find
_USUAL_IOU = 0.5
_COCO_SCORES = 5  # at two thresholds, and for three sizes
# The names of the overall mAP, the preferred one first.
_SCORES = tuple(map(re.compile, (r"bbox_m?AP$", r"(?:^|[/_])m?AP$", r"mAP_(?:0\.25|0\.50?|50)$")))

_COCO_ROW = re.compile(
    r"Average Precision +\(AP\) @\[ IoU=(?P<iou>[\d.:]{1,12}) *\| area= *(?P<area>\w{1,9})"
    r".{0,30}= +(?P<value>-?\d\.\d+)"
)
_SUMMARY = re.compile(r"(bbox|segm)_mAP_copypaste: (\d\.\d+)")
_VOC_THRESHOLD = re.compile(r"-+iou_thr: (\d\.\d+)")
_VOC_CLASS = re.compile(r"\|([^|]{1,100})\| *(\d{1,9}) *\| *\d{1,9} *\|(?: *(\d\.\d+) *\|){2,3}$")
_CLASS_METRIC = re.compile(r"/(.+)_precision$|^bbox/AP-(.+)")  # of MMDetection 3.x; of Detectron2
_AP = re.compile(r"\d{1,3}(?:\.\d+)?|nan")
_TASK = re.compile(r"(?:Evaluating|Per-category|copypaste: Task:) (bbox|segm|proposal|keypoints)")
_DETECTRON2_SUMMARY = re.compile(r"copypaste: (\d{1,3}\.\d+),")
_VOC_MEAN = re.compile(r"\| *mAP *\|[ |]{1,100}(\d\.\d+) *\|$")
_DETECTRON2_STARTS = "Per-category ", "copypaste: "
TABLE_STARTS = ("|", "-", "Evaluat", "Average Pre", "bbox_mAP_", "segm_mAP_", *_DETECTRON2_STARTS)


def overall_score(values: Mapping[str, float]) -> float | None:
    """Return the overall mAP: that of the boxes, if there are several."""
    if values.get("bbox/AP", -1) >= 0:  # Detectron2 gives percent
        return round(values["bbox/AP"] / 100, 6)
    for form in _SCORES:
        for name, value in values.items():
            if value >= 0 and form.search(name):
                return value
    by_size = [value for name, value in values.items() if "_mAP_" in name]
    return NO_TRUTH if len(by_size) >= _COCO_SCORES and max(by_size) < 0 else None


def class_scores(values: Mapping[str, float]) -> dict[str, float]:
    found = ((_CLASS_METRIC.search(name), value) for name, value in values.items())
    return {name[1] or name[2]: ap if name[1] else ap / 100 for name, ap in found if name}


class ScoreTables:
    """Takes the lines of a run that begin with one of ``TABLE_STARTS``, in order."""

    def __init__(self) -> None:
        self._is_of_masks = self._scored_boxes = self._is_strict = False
        self.mask_score: float | None = None
        self._has_overall = True
        self._boxes: int | None = None  # in the VOC table so far
        self._classes: dict[str, float] = {}
        self._columns: list[str] = []  # of the table of classes that is being read
        self._unit = 1  # 100 if the table has percentages
        self._is_ap_next = False

    def take_classes(self) -> dict[str, float]:
        """Return the AP of each class in the tables since the last call."""
        classes, self._classes, self._columns = self._classes, {}, []
        return classes

    def read(self, text: str) -> float | None:
        """Return the mAP, if this line gives one."""
        if text.startswith("|"):
            self._read_classes([cell.strip() for cell in text.strip("|").split("|")])
            return None if self._is_strict else self._voc(text)
        task = _TASK.match(text)
        if task:
            self._begin_task(task[1])
            self._unit = 100 if text.startswith(_DETECTRON2_STARTS) else 1
        percent = _DETECTRON2_SUMMARY.match(text)
        is_ap, self._is_ap_next = self._is_ap_next, text.startswith("copypaste: AP,")
        if percent and is_ap and not self._is_of_masks:
            return round(float(percent[1]) / 100, 6)
        if text.startswith("Evaluate annotation type"):
            self._begin_task(text)
        threshold = _VOC_THRESHOLD.match(text)
        if threshold:
            self._is_strict = float(threshold[1]) > _USUAL_IOU
        summary = _SUMMARY.match(text)
        if summary and summary[1] == "bbox":
            return float(summary[2])
        if summary:
            self.mask_score = float(summary[2])
        row = _COCO_ROW.match(text)
        return self._coco(row) if row and not self._is_of_masks else None

    def _begin_task(self, name: str) -> None:
        self._is_of_masks = "bbox" not in name and self._scored_boxes
        self._scored_boxes = self._scored_boxes or "bbox" in name

    def _read_classes(self, cells: list[str]) -> None:
        """A row of a COCO table has one class with several APs, or several classes."""
        if cells[0] == "category" and cells[1:2] in (["AP"], ["mAP"]):
            self._columns = [] if self._is_of_masks else cells
        elif len(cells) == len(self._columns):
            for column, name, ap in zip(self._columns, cells, cells[1:]):
                if column == "category" and _AP.fullmatch(ap):
                    self._classes[name] = float(ap) / self._unit
        else:
            self._columns = []

    def _coco(self, row: re.Match[str]) -> float | None:
        """With other maxDets than 100, the first row is -1 whatever the others are."""
        value = float(row["value"])
        if (row["iou"], row["area"]) == ("0.50:0.95", "all"):
            self._has_overall = value >= 0
            return value if self._has_overall else None
        if self._has_overall or (value < 0 and row["area"] != "large"):
            return None
        self._has_overall = True
        return value if value < 0 or row["area"] == "all" else None

    def _voc(self, text: str) -> float | None:
        row, mean = _VOC_CLASS.match(text), _VOC_MEAN.match(text)
        if row:
            self._boxes = (self._boxes or 0) + int(row[2])
            self._classes[row[1].strip()] = float(row[3]) if int(row[2]) else nan
        if not mean:
            return None
        boxes, self._boxes = self._boxes, None
        return NO_TRUTH if boxes == 0 else float(mean[1])
