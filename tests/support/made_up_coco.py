"""A made-up COCO file, with predictions in the form that a metric of MMDetection 3.x gets."""

import numpy as np
import torch


def made_up(seed, images=6, classes=3, predictions=14, size=(160, 120), masks=True):
    """Each image has 7 objects, of which some are crowds. Scores tie, and ids are out of order.

    Half of the predictions are near an object, and the first of an image is its first object.
    """
    chance, (width, height) = np.random.default_rng(seed), size
    ids = (chance.permutation(classes) * 3 + 1).tolist()
    categories = [dict(id=key, name=f"class {label}") for label, key in enumerate(ids)]
    content, samples = dict(images=[], annotations=[], categories=categories), []
    for image in (chance.permutation(images) * 2).tolist():
        content["images"].append(dict(id=image, width=width, height=height))
        boxes, labels = _boxes(chance, 7, size).round(), chance.integers(classes, size=7)
        instances = []
        for number, ((x, y, r, b), label) in enumerate(zip(boxes.tolist(), labels.tolist())):
            crowd, shape = int(number > 0 and chance.random() < 0.1), [[x, y, r, y, r, b, x + 2, b]]
            instances.append(
                dict(bbox=[x, y, r, b], bbox_label=label, ignore_flag=crowd, mask=shape)
            )
            box = dict(bbox=[x, y, r - x, b - y], area=0.9 * (r - x) * (b - y), segmentation=shape)
            box.update(id=len(content["annotations"]) + 1, image_id=image, category_id=ids[label])
            content["annotations"].append(dict(box, iscrowd=crowd))
        twins, near = chance.integers(7, size=predictions), np.arange(predictions) % 2 == 0
        twins[:1] = 0
        moved = boxes[twins] + chance.normal(0, 2, (predictions, 4)) * (twins[:, None] % 3)
        found = dict(
            bboxes=np.where(near[:, None], moved, _boxes(chance, predictions, size)).astype("f4"),
            labels=np.where(near, labels[twins], chance.integers(classes, size=predictions)),
            scores=chance.random(predictions).round(1).astype("f4"),
        )
        found = {key: torch.from_numpy(value) for key, value in found.items()}
        if masks:
            found["masks"] = masks_of(found["bboxes"], size)
        sample = dict(img_id=image, ori_shape=(height, width), instances=instances)
        samples.append(dict(sample, pred_instances=found))
    return content, samples


def masks_of(boxes, size):
    masks = np.full((len(boxes), size[1], size[0]), False)  # zeros would put off page faults
    for mask, (x, y, r, b) in zip(masks, boxes.clamp(min=0).int().tolist()):
        mask[y:b, x:r] = True
    return torch.from_numpy(masks)


def _boxes(chance, count, size):
    sides = 6 + chance.random((count, 1)) ** 2 * chance.uniform(0.6, 0.9, (count, 2)) * size
    corners = chance.random((count, 2)) * (size - sides)
    return np.hstack([corners, corners + sides])


def score(metric, content, samples):
    metric.dataset_meta = dict(classes=[category["name"] for category in content["categories"]])
    metric.process({}, samples)
    return metric.evaluate(len(samples))
