"""What keeps a perfect model from a perfect score, and the changes that may give it back."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path
from typing import Any, Iterator, Mapping, Sequence

import numpy as np

from mmguard.check import pipelines
from mmguard.check.project import Failure, Rehearsal, Skipped, failure
from mmguard.config.tree import entries, value_at
from mmguard.findings import Case, Code, Finding, Fix, Severity, listing, quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import leaves_of
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.report.problems import problem

_WRONG, _LARGE_LOSS = 0.98, 0.9  # scores


class Causes:
    """Each cause is a ``Finding`` whose subject follows the score."""

    def __init__(self, rehearsal: Rehearsal, split: str, scorer: Any) -> None:
        self._rehearsal, self._split, self._scorer = rehearsal, split, scorer
        self._key = rehearsal.setup.dialect.metric_key.format(split)

    def unknown_best_key(self, metrics: Mapping[str, Any]) -> Iterator[Finding]:
        config = self._rehearsal.config if self._split == "val" and self._scorer.is_complete else {}
        for path, key, value in entries(
            {k: config.get(k) for k in ("default_hooks", "evaluation")}
        ):
            names = [value] if isinstance(value, str) else value
            unknown = (
                [n for n in names or () if n not in (*metrics, "auto")]
                if key == "save_best"
                else []
            )
            if unknown and metrics:
                yield problem(
                    Severity.ERROR,
                    Code.METRIC_ERROR,
                    f"save_best names {unknown[0]!r}, which the metric does not give",
                    f"It gives {listing(metrics, 6)}. The run fails after its first validation.",
                    fixes=[Fix(changes={path: next(iter(metrics))})],
                    settings=(path,),
                )

    def void_scores(self, metrics: Mapping[str, Any]) -> Iterator[Finding]:
        """mAP_50 is -1 if pycocotools does not find that threshold, as in a list or a tuple."""
        void = [name for name, value in metrics.items() if name.endswith("_50") and value == -1]
        for path, key, value in self._metric_settings() if void else ():
            if key == "iou_thrs" and value is not None:
                yield self._cause(
                    Severity.WARNING,
                    f"even a perfect model would score {void[0]} -1",
                    f"{path} is {value!r}. pycocotools finds its thresholds only in its own array.",
                    fix="Leave iou_thrs out: mAP_50 and mAP_75 are given anyway.",
                    fixes=[Fix(changes={path: None})],
                    settings=(path,),
                )

    def of_error(self, error: Exception, shots: Sequence[Any]) -> Exception:
        if not self._scorer.is_stock:
            return Skipped(f"its metric does not take a sample of predictions ({quote(error)})")
        subject = "the metric fails, after all inference"
        where: Any = dict(settings=(self._key,), splits=(self._split,), depth=(3,))
        other = self._other_file(shots)
        if other is None:
            return failure(error, Code.METRIC_ERROR, subject, self._key, **where)
        details = f"It fails after all inference, with {quote(error)}", *other.details
        found = replace(other, details=details, severity=Severity.ERROR).at(splits=where["splits"])
        return Failure(found, quote(error), self._key, (3,))

    def of_metric(self, score: float, shots: Sequence[Any], most_of_a_class: int) -> Finding:
        """Say why the metric does not agree even with the annotations themselves."""
        settings = {key: (path, value) for path, key, value in self._metric_settings()}
        if score < 0 and "proposal_nums" in settings:
            path, value = settings["proposal_nums"]
            return self._cause(
                Severity.ERROR,
                f"{path} is {value!r}, without 100",
                "pycocotools takes the mAP at 100 detections, and gives -1 without them.",
                fix="Keep 100 among them.",
                fixes=[Fix(changes={path: (100, *sorted({300, 1000, *value} - {100})[-2:])})],
                settings=(path,),
            )
        found = self._other_file(shots) or self._moved_truth(shots)
        if found:
            return found
        if most_of_a_class > 100 and self._scorer.coco is not None:
            return self._cause(
                Severity.NOTE,
                f"an image has {most_of_a_class:,} objects of one class",
                "COCO's mAP counts 100 detections of a class in an image. mAP_50 counts 1,000.",
                fix="Go by mAP_50, or cut the images into tiles.",
                settings=(self._key,),
            )
        is_wrong = score < _LARGE_LOSS and self._scorer.is_stock
        return self._cause(
            Severity.ERROR if is_wrong else Severity.NOTE,
            "the metric expects other boxes or classes than the dataset loads",
            "Boxes that the loader drops are still counted as missed.",
            fix="Compare the class list with the categories that the metric takes, also in their "
            "order, and fix the annotations that the loader leaves out.",
            fixes=[
                Fix(changes={path: False})
                for path, k, v in self._metric_settings()
                if k == "sort_categories" and v
            ],
            settings=(self._key,),
        )

    def of_stage(self, stage: str, share: float, perfect: Any, most: int) -> Finding:
        """``share`` is what it leaves of the score. ``most`` is the fullest image's boxes."""
        is_large = share < _LARGE_LOSS
        if stage == "geometry":
            return self._geometry(share, perfect)
        if stage == "limit":
            low = {path: value for path, value in perfect.limits.items() if value < most}
            return self._cause(
                Severity.WARNING,
                f"{listing(f'{path} is {value}' for path, value in low.items())}",
                f"An image has {most:,} objects, so not all can be found.",
                fix=f"Raise {listing(path.split('.')[-1] for path in low)}.",
                fixes=[Fix(changes=dict.fromkeys(low, -(-most * 3 // 200) * 100))],
                settings=tuple(low),
            )
        if stage == "nms":
            path = min(perfect.nms, key=perfect.nms.get)
            return self._cause(
                Severity.WARNING if is_large else Severity.NOTE,
                f"NMS at an IoU of {perfect.nms[path]:g} removes objects that overlap",
                fix="Raise the threshold, unless those annotations are duplicates.",
                fixes=[
                    Fix(changes={path: value}) for value in (0.7, 0.9) if value > perfect.nms[path]
                ],
                settings=(path,),
            )
        if stage == "ids":
            return self._cause(
                Severity.WARNING,
                "an annotation has the id 0",
                "pycocotools takes id 0 for 'no match', so its detection counts as a false one.",
                fix="Number the annotations from 1.",
                cases=[self._case_of(0)],
            )
        return self._other_file(perfect.shots) or self._cause(
            Severity.ERROR if share < _WRONG else Severity.WARNING,
            "the metric counts images that the dataset leaves out",
            f"Its file has {len(self._scorer.coco.imgs):,} images, and the dataset "
            f"{len(self._scorer.dataset):,}. The objects of the others count as missed.",
            fix="Evaluate on the whole file, or write one with only those images.",
            fixes=[
                Fix(changes={p: None}) for p, k, _ in self._dataset_settings() if k == "indices"
            ],
            settings=(self._rehearsal.key_of(self._split),),
        )

    def _case_of(self, annotation: int) -> Case:
        coco = self._scorer.coco
        image = coco.imgs[coco.anns[annotation]["image_id"]]
        text = f"annotation {annotation} is in {image['file_name']}."
        return Case(image["file_name"], annotation, image["id"], text)

    def _geometry(self, share: float, perfect: Any) -> Finding:
        rehearsal, split = self._rehearsal, self._split
        shot = next(shot for shot in perfect.shots if shot.seen is not None and len(shot.boxes))
        effects = pipelines.drawn(rehearsal, split).effects
        names = [name for name, effect in effects.items() if effect.changes_image]
        names.sort(key=lambda name: (name in ("Normalize", "Pad"), name == "Resize"))
        steps = [(n, path) for n in names for path, _ in pipelines.steps_named(rehearsal, split, n)]
        fixes, resizes = [], [path for name, path in steps if name == "Resize"]
        for name, path in [step for step in steps if step[1] in resizes[1:]] + steps:
            holder, rest, _ = pipelines.without_step(rehearsal, path)
            advice = f"The head does not undo {name}. Leave it out."
            if path in resizes[1:]:
                advice = "A second Resize overwrites the scale_factor of the first. Keep one."
            fixes.append(Fix(advice, {holder: rest}))
        before, after = (
            np.round(boxes[0].astype(float)).tolist() for boxes in (shot.boxes, shot.seen)
        )
        return self._cause(
            Severity.ERROR if share < _WRONG and perfect.is_stock else Severity.WARNING,
            "the pipeline moves the pixels in a way that the head does not undo",
            f"An object at {before} in {file_of(shot.record)} would be predicted at {after}.",
            "That is, unless your own head maps its boxes back." * (not perfect.is_stock),
            fix="Evaluate with one Resize, and with padding only at the right and the bottom.",
            fixes=fixes,
            settings=(rehearsal.key_of(split),),
        )

    def other_images(self, records: Sequence[Any]) -> Finding | None:
        """Compare the files that the dataset and the metric have under the same ids."""
        images = self._scorer.coco.imgs
        names = [images.get(record.get("img_id"), {}).get("file_name") for record in records]
        stems = (
            (name and Path(name).stem, Path(r["img_path"]).stem) for name, r in zip(names, records)
        )
        return self._wrong_file() if any(one != other for one, other in stems) else None

    def _other_file(self, shots: Sequence[Any]) -> Finding | None:
        if not self._scorer.has_own_file:
            return None
        files = {self._scorer.annotation_file, *self._metric_files().values()}
        if len(set(map(os.path.realpath, files))) > 1:
            return self._wrong_file()
        return self.other_images([shot.record for shot in shots])

    def _metric_files(self) -> dict[str, str]:
        return {path: v for path, key, v in self._metric_settings() if key == "ann_file" and v}

    def _wrong_file(self) -> Finding:
        own, paths = self._scorer.annotation_file, self._metric_files()
        parts = [getattr(part, "ann_file", "") for part in leaves_of(self._scorer.dataset)]
        read = listing(paths.values()) or "another file"
        fix = f"Give the metric ann_file={own!r}."
        if parts[1:]:
            fix = "Each metric gets the predictions for all parts. Merge the files, or use a "
            fix += "MultiDatasetsEvaluator."
        return problem(
            Severity.ERROR,
            Code.METRIC_FILE,
            f"the metric reads {read}, but the dataset {listing(parts)}",
            "They do not have the same images and boxes under the same ids.",
            fix=fix,
            fixes=[Fix(changes=dict.fromkeys(paths, own) if own else {})],
            settings=(self._key,),
        )

    def _moved_truth(self, shots: Sequence[Any]) -> Finding | None:
        """A metric without a file of its own takes the boxes as they come out of the pipeline."""
        rehearsal, split = self._rehearsal, self._split
        effects = pipelines.drawn(rehearsal, split).effects
        movers = [name for name, effect in effects.items() if effect.moves_boxes]
        is_absent = not any(s.draw.boxes is not None and len(s.draw.boxes) for s in shots)
        if not self._scorer.reads_samples or not (movers or is_absent):
            return None
        fixes, step = [], dict(type="LoadAnnotations", with_bbox=True)
        for path, dataset in sources.leaves(
            rehearsal.splits.get(split, ("", None))[1], rehearsal.key_of(split)
        ):
            steps = list(dataset.get("pipeline") or ())
            loading = [item for item in steps if "LoadAnnotations" in str(item)] or [step]
            rest = [item for item in steps if item not in loading]
            fixes.append({f"{path}.pipeline": [*rest[:-1], *loading, *rest[-1:]]})
        return self._cause(
            Severity.ERROR,
            f"{listing(movers)} moves the ground truth" if movers else "it gets no ground truth",
            "The metric takes its boxes from the samples. Predictions are in the file's pixels.",
            fix=f"Load the annotations after {listing(movers) or 'Resize'}.",
            fixes=[
                Fix(changes={key: value for changes in fixes for key, value in changes.items()})
            ],
            settings=(rehearsal.key_of(split),),
        )

    def _metric_settings(self) -> Iterator[tuple[str, str, Any]]:
        return entries(value_at(self._rehearsal.config, self._key), self._key)

    def _dataset_settings(self) -> Iterator[tuple[str, str, Any]]:
        key = self._rehearsal.key_of(self._split)
        return entries(value_at(self._rehearsal.config, key), key)

    def _cause(self, severity: Severity, subject: str, *details: str, **more: Any) -> Finding:
        return problem(severity, Code.METRIC_CEILING, subject, *details, **more)
