"""The slow parts of pycocotools, with the same results from hotcoco."""

from __future__ import annotations

from typing import Any

import hotcoco
import numpy as np
from pycocotools.cocoeval import COCOeval


def encoded(mask: np.ndarray) -> Any:
    """Return a mask's RLE. The change to column order is slow, so only its box is moved."""
    by_column = np.zeros(mask.shape, bool, order="F")
    rows = np.flatnonzero(mask.any(1))
    if len(rows):
        band = slice(rows[0], rows[-1] + 1)
        columns = np.flatnonzero(mask[band].any(0))
        box = band, slice(columns[0], columns[-1] + 1)
        by_column[box] = mask[box]
    return hotcoco.mask.encode(by_column)


class Evaluation(COCOeval):
    """Its ``cocoDt`` is a plain list of predictions. ``summarize`` is that of pycocotools."""

    def evaluate(self) -> None:
        params, coco = self.params, self.cocoGt
        params.maxDets = sorted(params.maxDets)
        params.catIds = sorted(params.catIds) if params.useCats else params.catIds
        listed = len(coco.dataset["annotations"]) + len(coco.dataset["categories"])
        if len(coco.anns) + len(coco.cats) < listed or min(params.iouThrs) <= 0:
            raise ValueError("an id is used twice, or an IoU threshold is 0")
        self._images = {key: number for number, key in enumerate(sorted(params.imgIds))}
        annotations = coco.loadAnns(coco.getAnnIds(params.imgIds, params.catIds))
        truth, found = self._records(annotations, True), self._records(self.cocoDt, False)
        self.eval = self._tables(truth, found)
        for row, annotation in enumerate(annotations):
            if annotation["id"] == 0:
                self._undo_matches(truth[row], truth, found)

    def accumulate(self) -> None:
        """``evaluate`` has done that too."""

    def _records(self, objects: list[Any], is_truth: bool) -> list[Any]:
        """Number the objects and their images, as hotcoco takes no text for an id."""
        keys = ("category_id", "area", "iscrowd") if is_truth else ("category_id", "score")
        records = []
        for number, item in enumerate(objects, 1):
            record = {key: item[key] for key in keys}
            if self.params.iouType == "segm":
                record["segmentation"] = self.cocoGt.annToRLE(item)
                record.setdefault("area", hotcoco.mask.area(record["segmentation"]))
            else:
                record["bbox"] = item["bbox"]
                record.setdefault("area", item["bbox"][2] * item["bbox"][3])
            records.append(dict(record, id=number, image_id=self._images[item["image_id"]]))
        if not np.isfinite(sum(item["area"] + item.get("score", 0) for item in records)):
            raise ValueError("a box or a score is not finite")
        return records

    def _undo_matches(self, id_0: Any, truth: list[Any], found: list[Any]) -> None:
        """pycocotools takes a match with the annotation of id 0 for no match, and hotcoco does not.

        So the scores that have such a match are computed again, with both objects out of reach.
        """
        matches = []  # for each range of areas and each threshold, the prediction's id, or 0
        for item in self._run(truth, found, [id_0["image_id"]]).eval_imgs:
            if item and id_0["id"] in item["gtIds"]:
                column = list(item["gtIds"]).index(id_0["id"])
                ids = np.array(item["gtMatches"], int)[:, column]
                matches.append(0 * ids if item["gtIgnore"][column] else ids)
        for match in set(np.ravel(matches)) - {0}:
            again = self._tables(_hiding(truth, id_0["id"]), _hiding(found, match))
            areas, ious = np.nonzero(np.equal(matches, match))
            for name, values in self.eval.items():
                values[ious, ..., areas, :] = again[name][ious, ..., areas, :]

    def _tables(self, truth: list[Any], found: list[Any]) -> dict[str, Any]:
        run = self._run(truth, found, list(self._images.values()))
        run.accumulate()
        return {name: np.array(run.eval[name]) for name in ("precision", "recall")}

    def _run(self, truth: list[Any], found: list[Any], images: list[int]) -> Any:
        shared = dict(images=[dict(id=key) for key in images], categories=[])
        gt, dt = (hotcoco.COCO(dict(shared, annotations=part)) for part in (truth, found))
        run = hotcoco.COCOeval(gt, dt, self.params.iouType)
        for name in ("catIds", "maxDets", "iouThrs", "useCats"):
            setattr(run.params, name, getattr(self.params, name))
        run.evaluate()
        return run


def _hiding(records: list[Any], number: int) -> list[Any]:
    """Return a copy in which this object keeps its area, but overlaps nothing."""
    record = dict(records[number - 1], bbox=[0, 0, 0, 0])
    if "segmentation" in record:
        record["segmentation"] = encoded(np.zeros(record["segmentation"]["size"], bool))
    return [*records[: number - 1], record, *records[number:]]
