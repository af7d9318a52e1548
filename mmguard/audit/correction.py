"""The mAP that a split would have if some of the proposals for its labels were right."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

import numpy as np

from mmguard.audit.metric import CocoMetric, mean
from mmguard.audit.result import Suspect
from mmguard.audit.split import Annotations, Split


def corrected_map(split: Split, suspects: Sequence[Suspect]) -> float:
    images, labels = split.images, split.annotations
    keys = zip(images.annotation_files, images.files, images.ids)
    image_rows = {key: row for row, key in enumerate(keys)}
    image = [image_rows[each.annotation_file, each.file, each.image_id] for each in suspects]
    replaced = set(zip(image, (each.annotation_id for each in suspects)))
    stays = [key not in replaced for key in zip(labels.image.tolist(), labels.ids)]
    boxes, unflagged = np.array([each.bbox for each in suspects]), np.zeros(len(suspects), bool)
    ids = [key for key, kept in zip(labels.ids, stays) if kept]
    corrected = Annotations(
        ids + ["new" if each.annotation_id is None else each.annotation_id for each in suspects],
        np.append(labels.image[stays], image),
        np.append(labels.category[stays], [split.categories.index(s.category) for s in suspects]),
        np.vstack([labels.boxes[stays], boxes]),
        np.append(labels.areas[stays], boxes[:, 2:].prod(1)),
        np.append(labels.crowd[stays], unflagged),
        np.append(labels.difficult[stays], unflagged),
        np.append(labels.ignored[stays], unflagged),
    )
    metric = CocoMetric(replace(split, annotations=corrected))
    return mean(metric.precisions(metric.outcomes(), metric.expected())) or 0
