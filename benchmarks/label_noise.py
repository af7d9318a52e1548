"""How well ``mmguard audit`` ranks planted label errors on BCCD, beside cleanlab's ObjectLab.

Needs ``pip install cleanlab`` (2.9.0 was measured). See benchmarks/label_noise_runs.py for the
noise and the runs. Finished runs are kept in FOLDER, and a second call only scores them again.

A suspect is right if it has the kind of a planted error and names its annotation, or for a missing
box overlaps it by an IoU of 0.5. It must also propose the true class. BCCD's own faults count as
false. An image's score is that of its best suspect, and it is faulty if it has any planted error.
ObjectLab gets, for each run and each figure, the best of its settings below.
"""

from __future__ import annotations

import argparse
import itertools
import json
from collections import defaultdict
from pathlib import Path
from typing import Sequence

import numpy as np
from pycocotools import mask

from benchmarks.label_noise_runs import (
    CLASSES,
    DETECTORS,
    EARLY,
    EPOCHS,
    KINDS,
    SPLITS,
    plant,
    train,
    write_data,
    write_labels,
)
from mmguard.audit.evaluation import evaluate
from mmguard.audit.files import read_files
from mmguard.audit.result import Suspect
from mmguard.audit.suspects import review_labels

FIGURES = (*KINDS, "images")
SPARSE, DRAWS = 0.005, 4
LOW = (0.1, 0.3, 0.5, 0.7)  # ObjectLab's least scores for a badly placed box,
HIGH = (0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)  # and for the other two kinds
TEMPERATURES = (0.01, 0.1, 1)
WEIGHTS = [each for each in itertools.product((0, 1, 3), repeat=3) if any(each)]


def read(file: Path):
    return json.loads(file.read_text())


def average_precision(scores: Sequence[float], hits: Sequence[bool], total: int) -> float:
    """Equal scores count together. Errors that are not listed at all add nothing."""
    order = np.argsort(-np.array(scores))
    ends = np.flatnonzero(np.diff(np.array(scores)[order], append=-np.inf))
    found = np.cumsum(np.array(hits)[order])[ends]
    return float((np.diff(found, prepend=0) * found / (ends + 1)).sum() / total)


def hits_of(kind: str, claims: Sequence[tuple], planted: list[dict]) -> list[dict | None]:
    """Return the error that each claim finds. One is an image, an annotation, a box and a class."""
    left = defaultdict(list)
    for error in planted:
        if error["kind"] == kind:
            left[error["image_id"]].append(error)

    def take(image: int, annotation: int | None, box: Sequence[float], name: str | None):
        for error in left[image]:
            is_it = annotation == error["id"]
            if annotation is None:
                is_it = mask.iou([list(box)], [error["bbox"]], [0])[0, 0] >= 0.5
            if is_it and name in (None, CLASSES[error["category_id"] - 1]):
                left[image].remove(error)
                return error
        return None

    return [take(*claim) for claim in claims]


def kind_ap(kind: str, scored: list[tuple[float, tuple]], planted: list[dict]) -> float:
    scored = sorted(scored, key=lambda each: -each[0])
    hits = [bool(hit) for hit in hits_of(kind, [claim for _, claim in scored], planted)]
    total = sum(error["kind"] == kind for error in planted)
    return average_precision([score for score, _ in scored], hits, total)


def image_ap(scores: Sequence[float], labels: dict, planted: list[dict]) -> float:
    faulty = {error["image_id"] for error in planted}
    return average_precision(scores, [i["id"] in faulty for i in labels["images"]], len(faulty))


def suspects_of(labels: Path, results: Path) -> Sequence[Suspect]:
    return review_labels(read_files(str(labels), str(results), None).splits[0]).suspects


def claim_of(suspect: Suspect) -> tuple:
    return suspect.image_id, suspect.annotation_id, suspect.bbox, suspect.category


def score_audit(suspects: Sequence[Suspect], labels: dict, planted: list[dict]) -> list[float]:
    figures = [
        kind_ap(kind, [(s.score, claim_of(s)) for s in suspects if s.kind == kind], planted)
        for kind in KINDS
    ]
    best = {suspect.image_id: suspect.score for suspect in reversed(suspects)}
    return [*figures, image_ap([best.get(i["id"], 0) for i in labels["images"]], labels, planted)]


def score_objectlab(results: list[dict], labels: dict, planted: list[dict]) -> list[float]:
    from cleanlab.object_detection import rank

    def corners(boxes: list[dict]) -> np.ndarray:
        table = np.array([[*b["bbox"], b.get("score", 1)] for b in boxes]).reshape(-1, 5)
        table[:, 2:4] += table[:, :2]
        return table

    results = sorted((r for r in results if r["score"] >= min(LOW)), key=lambda r: r["category_id"])
    given, found = (
        [[box for box in boxes if box["image_id"] == image["id"]] for image in labels["images"]]
        for boxes in (labels["annotations"], results)
    )
    inputs = rank._get_valid_inputs_for_compute_scores(  # once, as it is slow
        rank.ALPHA,
        [
            dict(
                bboxes=corners(boxes)[:, :4], labels=np.array([b["category_id"] - 1 for b in boxes])
            )
            for boxes in given
        ],
        [
            [corners([b for b in boxes if b["category_id"] == c]) for c in (1, 2, 3)]
            for boxes in found
        ],
    )
    common = dict(auxiliary_inputs=inputs)
    swapped = [
        rank.compute_swap_box_scores(
            high_probability_threshold=t, overlapping_label_check=False, **common
        )
        for t in HIGH
    ]
    misplaced = [rank.compute_badloc_box_scores(low_probability_threshold=t, **common) for t in LOW]
    overlooked = [
        rank.compute_overlooked_box_scores(high_probability_threshold=t, **common) for t in HIGH
    ]

    def box_ap(kind: str, qualities: list[np.ndarray]) -> float:
        boxes = itertools.chain(*(found if kind == "missing-box" else given))
        scored = [
            (-quality, (box["image_id"], box.get("id"), box["bbox"], None))
            for box, quality in zip(boxes, np.concatenate(qualities))
            if not np.isnan(quality)
        ]
        return kind_ap(kind, scored, planted)

    by_kind = swapped, misplaced, overlooked
    figures = [max(box_ap(kind, q) for q in settings) for kind, settings in zip(KINDS, by_kind)]
    images = []
    for heat in TEMPERATURES:
        swap, place, overlook = (
            np.log([rank.pool_box_scores_per_image(q, temperature=heat) + 1e-100 for q in settings])
            for settings in by_kind
        )
        for high, low, weights in itertools.product(range(len(HIGH)), range(len(LOW)), WEIGHTS):
            quality = np.dot(weights, [swap[high], place[low], overlook[high]])
            images.append(image_ap(-quality, labels, planted))
    return [*figures, max(images)]


def report(title: str, data: Path, split: str, cases: list[tuple[dict, list[dict]]]) -> None:
    """Print the mean over ``cases``, each of which is the labels and their planted errors."""
    chance = np.mean([image_ap([0] * len(case[0]["images"]), *case) for case in cases])
    print(f"\n{data.name}, {title}. AP of the audit (and of ObjectLab). Chance: {chance:.2f}")
    print(f"| Run | {' | '.join(FIGURES)} |")
    rows = {}
    for schedule, detector in itertools.product(EPOCHS, DETECTORS):
        results, figures = data / f"{detector}-{schedule}/{split}.results.json", []
        for labels, planted in cases:
            write_labels(labels, data / "scored.json")
            ours = score_audit(suspects_of(data / "scored.json", results), labels, planted)
            figures.append((ours, score_objectlab(read(results), labels, planted)))
        rows[f"{detector}, {schedule}"] = np.mean(figures, axis=0)
    rows["mean"] = np.mean(list(rows.values()), axis=0)
    for name, (ours, theirs) in rows.items():
        print(f"| {name} | {' | '.join(f'{a:.2f} ({b:.2f})' for a, b in zip(ours, theirs))} |")


def report_all(data: Path, seed: int) -> None:
    for split in SPLITS:
        case = read(data / f"{split}.json"), read(data / f"planted-{split}.json")
        report(split, data, split, [case])
    # The predictions on val do not depend on its labels, so other noise needs no training.
    clean = read(data / "clean-val.json")
    draws = [plant(clean, 100 * (seed + 1) + draw, SPARSE) for draw in range(DRAWS)]
    report("val with sparse noise", data, "val", draws)
    case = read(data / "train.json"), read(data / "planted-train.json")
    for results in sorted(data.glob("*/early.results.json")):
        figures = score_audit(suspects_of(data / "train.json", results), *case)
        print(f"{results.parent.name} at epoch {EARLY}, train: {np.round(figures, 2)}")


def write_corrected(data: Path, run: Path, file: Path) -> None:
    """Accept each proposal that finds a planted error, with the box that it proposes."""
    labels, planted = read(data / "train.json"), read(data / "planted-train.json")
    boxes = {box["id"]: box for box in labels["annotations"]}
    suspects, accepted = suspects_of(data / "train.json", run / "train.results.json"), 0
    for kind in KINDS:
        listed = [suspect for suspect in suspects if suspect.kind == kind]
        for suspect, error in zip(listed, hits_of(kind, list(map(claim_of, listed)), planted)):
            if error:
                box = {key: error[key] for key in ("id", "image_id", "category_id")}
                boxes[error["id"]] = dict(box, bbox=suspect.bbox)
                accepted += 1
    print(f"{run.name}: {accepted} of {len(suspects)} accepted, for {len(planted)} errors")
    write_labels(dict(labels, annotations=list(boxes.values())), file)


def clean_map(run: Path) -> float:
    files = str(run.parent / "clean-val.json"), str(run / "val.results.json")
    return evaluate(read_files(*files, None).splits[0]).map


def retrain(bccd: Path, data: Path, detector: str, seed: int) -> list[float]:
    """Return the short schedule's mAP on BCCD's val labels: with noise, and corrected."""
    runs = [data / f"{detector}-{name}" for name in ("short", "corrected")]
    corrected = data / f"corrected-{detector}-train.json"
    write_corrected(data, runs[0], corrected)
    train(bccd, corrected, runs[1], detector, EPOCHS["short"], seed)
    return [clean_map(run) for run in runs]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bccd", type=Path, help="BCCD's VOC folder")
    parser.add_argument("folder", type=Path, help="where to keep the runs")
    parser.add_argument("--seeds", type=int, nargs="+", default=(0, 1))
    parser.add_argument("--retrain", nargs="*", default=DETECTORS, choices=DETECTORS)
    options = parser.parse_args()
    bccd, folder = options.bccd.resolve(), options.folder.resolve()
    for seed in options.seeds:
        data = folder / f"seed{seed}"
        write_data(bccd, data, seed)
        for (schedule, epochs), detector in itertools.product(EPOCHS.items(), DETECTORS):
            train(
                bccd, data / "train.json", data / f"{detector}-{schedule}", detector, epochs, seed
            )
        report_all(data, seed)
    for detector in options.retrain:  # with the last seed
        noisy, corrected = retrain(bccd, data, detector, seed)
        print(f"{detector}: mAP {noisy:.3f}, corrected {corrected:.3f}")


if __name__ == "__main__":
    main()
