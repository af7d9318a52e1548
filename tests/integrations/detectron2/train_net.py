"""A user's script, which knows nothing of the guard: ``FOLDER IMAGES FAULT [--resume]``.

``FAULT`` is the iteration from which the gradients are NaN. ``OPTIONS`` in the environment has it
register the hook. ``VALIDATE`` has it validate twice. If that is "fails", the
second validation raises.
"""

import json
import os
import sys
from argparse import Namespace
from pathlib import Path

from detectron2.data.datasets import register_coco_instances
from detectron2.engine import default_setup
from detectron2.evaluation import COCOEvaluator

from tests.support import faults
from tests.support.detectron2 import Trainer, records, small_config


def predict_all_but_the_triangles(evaluator, inputs, outputs):
    """From the second validation on, it also misses the squares."""
    if trainer.iter >= 40 and os.environ["VALIDATE"] == "fails":
        raise KeyError("instances")
    for image in (one["image_id"] for one in inputs):
        classes = 2 if trainer.iter < 40 else 1
        boxes = [
            box for box in evaluator._coco_api.imgToAnns[image] if box["category_id"] < classes
        ]
        keys = "image_id", "category_id", "bbox"
        found = [dict({key: box[key] for key in keys}, score=1.0) for box in boxes]
        evaluator._predictions.append(dict(image_id=image, instances=found))


if __name__ == "__main__":
    folder, root, first = sys.argv[1:4]
    changes = {"SOLVER.CHECKPOINT_PERIOD": 10, "SEED": 0}
    config = small_config("retinanet", folder, records(Path(root), range(12)), 42, **changes)
    if "VALIDATE" in os.environ:
        register_coco_instances("val", {}, f"{root}/coco.json", f"{root}/JPEGImages")
        config.DATASETS.TEST, config.TEST.EVAL_PERIOD = ("val",), 40
        COCOEvaluator.process = predict_all_but_the_triangles
    default_setup(config, Namespace())
    trainer = Trainer(config)
    weight = faults.first_conv(trainer).weight
    weight.register_hook(lambda grad: grad * faults.NAN if trainer.iter >= int(first) else grad)
    trainer.resume_or_load(resume="--resume" in sys.argv)
    if "OPTIONS" in os.environ:
        import mmguard

        trainer.register_hooks([mmguard.detectron2_hook(**json.loads(os.environ["OPTIONS"]))])
    trainer.train()
