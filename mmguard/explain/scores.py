"""Read the overall mAP from a line of metrics, or from pycocotools' or the VOC metric's table."""

from __future__ import annotations

import re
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
_VOC_CLASS = re.compile(r"\|[^|]{1,100}\| *(\d{1,9}) *\| *\d{1,9} *\|(?: *\d\.\d+ *\|){2,3}$")
_VOC_MEAN = re.compile(r"\| *mAP *\|[ |]{1,100}(\d\.\d+) *\|$")
TABLE_STARTS = ("|", "-", "Evaluate annotation", "Average Precision", "bbox_mAP_", "segm_mAP_")


def overall_score(values: Mapping[str, float]) -> float | None:
    """Return the overall mAP: that of the boxes, if there are several."""
    for form in _SCORES:
        for name, value in values.items():
            if value >= 0 and form.search(name):
                return value
    by_size = [value for name, value in values.items() if "_mAP_" in name]
    return NO_TRUTH if len(by_size) >= _COCO_SCORES and max(by_size) < 0 else None


class ScoreTables:
    """Takes the lines of a run that begin with one of ``TABLE_STARTS``, in order."""

    def __init__(self) -> None:
        self._is_of_masks = self._scored_boxes = self._is_strict = False
        self.mask_score: float | None = None
        self._has_overall = True
        self._boxes: int | None = None  # in the VOC table so far

    def read(self, text: str) -> float | None:
        """Return the mAP, if this line gives one."""
        if text.startswith("|"):
            return None if self._is_strict else self._voc(text)
        if text.startswith("Evaluate annotation type"):
            self._is_of_masks = "bbox" not in text and self._scored_boxes
            self._scored_boxes = self._scored_boxes or "bbox" in text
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
            self._boxes = (self._boxes or 0) + int(row[1])
        if not mean:
            return None
        boxes, self._boxes = self._boxes, None
        return NO_TRUTH if boxes == 0 else float(mean[1])
