"""What ``COCOeval.evaluate`` and ``accumulate`` of pycocotools compute, from hotcoco."""

from __future__ import annotations

from typing import Any, NamedTuple

import hotcoco
import numpy as np

# The columns of a table. hotcoco reads the first seven of a prediction in this order.
IMAGE, BOX, SCORE, CROWD, CLASS, AREA = 0, slice(1, 5), 5, 5, 6, 7


class Objects(NamedTuple):
    """Images and classes are numbered from 0. ``masks`` are in RLE, and None to score boxes."""

    table: np.ndarray
    masks: list[Any] | None

    def unmatchable(self, row: int) -> Objects:
        """Return a copy in which this object keeps its area, but overlaps nothing."""
        table, masks = self.table.copy(), self.masks and list(self.masks)
        table[row, BOX] = 0
        if masks:
            masks[row] = hotcoco.mask.encode(np.zeros(masks[row]["size"], bool))
        return Objects(table, masks)


def accumulated(params: Any, coco: Any, results: list[Any], cat_ids: list[Any]) -> dict[str, Any]:
    """Return ``COCOeval.eval`` for the predictions that ``CocoMetric.process`` has kept."""
    images = {key: number for number, key in enumerate(params.imgIds)}
    classes = {key: number for number, key in enumerate(params.catIds)}
    has_twins = len(coco.anns) < len(coco.dataset["annotations"]) or len(classes) < len(cat_ids)
    if has_twins or min(params.iouThrs) <= 0:
        raise ValueError("an id is used twice, or an IoU threshold is 0")
    annotations = coco.loadAnns(coco.getAnnIds(params.imgIds, params.catIds))
    rows = [
        (images[a["image_id"]], *a["bbox"], a["iscrowd"], classes[a["category_id"]], a["area"])
        for a in annotations
    ]
    has_masks = params.iouType == "segm"
    masks = list(map(coco.annToRLE, annotations)) if has_masks else None
    truth = Objects(np.array(rows).astype(float, casting="safe"), masks)  # text is refused
    found = _predictions(results, images, np.array([classes[key] for key in cat_ids]), has_masks)
    if not np.isfinite(np.vstack([truth.table, found.table])).all():
        raise ValueError("a box or a score is not finite")
    result = _accumulate(_evaluate(params, truth, found))
    for row, annotation in enumerate(annotations):
        if annotation["id"] == 0:
            _undo_matches(result, row, params, truth, found)
    return result


def _predictions(results: list[Any], images: Any, classes: np.ndarray, has_masks: bool) -> Objects:
    def joined(key: str) -> np.ndarray:
        return np.concatenate([item[key] for item in results if len(item["labels"])])

    boxes, masks = joined("bboxes").astype(float), None
    sizes = boxes[:, 2:4] - boxes[:, :2]
    scores, areas = joined("scores"), sizes.prod(1)
    if has_masks:
        masks = [mask for item in results for mask in item["masks"]]
        scores = joined("mask_scores" if any("mask_scores" in r for r in results) else "scores")
        areas = hotcoco.mask.area(masks)
    image = np.repeat([images[r["img_id"]] for r in results], [len(r["labels"]) for r in results])
    columns = image, boxes[:, :2], sizes, scores, classes[joined("labels")], areas
    return Objects(np.column_stack(columns), masks)


def _undo_matches(result: Any, id_0: int, params: Any, truth: Objects, found: Objects) -> None:
    """pycocotools takes a match with the annotation of id 0 for no match, and hotcoco does not.

    So the scores that have such a match are computed again, with both objects out of reach.
    """
    image, label = truth.table[id_0, [IMAGE, CLASS]].astype(int).tolist()
    classes = [label] if params.useCats else None
    matches = []  # for each range of areas and each threshold, the prediction's id, or 0
    for item in _evaluate(params, truth, found, [image], classes).eval_imgs:
        column = list(item["gtIds"]).index(id_0 + 1)
        matches.append(np.array(item["gtMatches"], int)[:, column] * (not item["gtIgnore"][column]))
    for match in set(np.ravel(matches)) - {0}:
        pair = truth.unmatchable(id_0), found.unmatchable(match - 1)
        again = _accumulate(_evaluate(params, *pair, classes=classes))
        areas, ious = np.nonzero(np.equal(matches, match))
        for name, values in result.items():
            values[ious, ..., label if classes else 0, areas, :] = again[name][ious, ..., 0, areas, :]


def _accumulate(evaluation: Any) -> dict[str, Any]:
    evaluation.accumulate()
    tables = evaluation.eval
    return {name: np.array(tables[name]) for name in ("precision", "recall")}


def _evaluate(
    params: Any,
    truth: Objects,
    found: Objects,
    images: list[int] | None = None,
    classes: list[int] | None = None,
) -> Any:
    table = truth.table
    annotations = hotcoco.COCO.from_arrays(
        [dict(id=number, width=0, height=0) for number in range(len(params.imgIds))],
        [dict(id=number, name=str(number)) for number in range(len(params.catIds))],
        table[:, IMAGE],
        table[:, CLASS],
        table[:, BOX],
        area=table[:, AREA],
        iscrowd=table[:, CROWD] != 0,
        segmentation=truth.masks,
    )
    predictions = annotations.load_res(found.table[:, :AREA], segmentation=found.masks)
    predictions.update_anns(ids=np.arange(len(found.table)) + 1, area=found.table[:, AREA])
    evaluation = hotcoco.COCOeval(annotations, predictions, params.iouType)
    own = evaluation.params
    own.imgIds, own.catIds = images or own.imgIds, classes or own.catIds
    own.maxDets, own.iouThrs, own.useCats = params.maxDets, params.iouThrs, bool(params.useCats)
    evaluation.evaluate()
    return evaluation
