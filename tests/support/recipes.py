"""A config that inherits a correct, shrunk recipe: to check it, follow the advice, and run it."""

import copy
import json
import shlex
import sys
import uuid
from unittest import mock

import numpy as np
import torch

from mmguard.demo.drawn import CLASSES
from tests.support.common import V2, Hook
from tests.support.projects import SETUP, Project, coco_set, voc_set
from tests.support.records import Record

RESIZE = dict(type="Resize", scale=(128, 96), keep_ratio=True)
TRAIN_SET, VAL_SET = (SETUP.dialect.dataset_key.format(split) for split in ("train", "val"))


class Recipe(Project):
    """The project is the base, with a validation file of its own. ``own`` is the user's file."""

    def __init__(self, root, clean):
        super().__init__(root, clean)
        self.own, self.val_file = "", self.root / "val.json"
        self.val_content = None  # the same as for training
        self.use(coco_set(self.file, self.images), coco_set(self.val_file, self.images))
        if V2:
            self.val["samples_per_gpu"] = 2
            self.config.update(lr_config=dict(policy="fixed"), optimizer_config={})
            self.config.update(runner=dict(type="EpochBasedRunner", max_epochs=1))
        else:
            self.config.update(train_cfg=dict(by_epoch=True, max_epochs=1), val_cfg={}, test_cfg={})

    def use(self, train, val=None):
        super().use(train, val)
        if not V2:
            self.train["pipeline"].insert(2, dict(RESIZE))

    def use_voc(self):
        self.use(voc_set(self.root), voc_set(self.root, "val"))
        if V2:
            self.val["type"], self.metric = "ListedVOCDataset", "mAP"

    def set_epochs(self, epochs):
        self.config["runner" if V2 else "train_cfg"]["max_epochs"] = epochs

    def set_boxes(self, place):
        """``place`` gives an image's boxes as x, y, width, height, from its number."""
        self.boxes[:] = [
            dict(image_id=image, category_id=n % 3, bbox=box, area=box[2] * box[3], iscrowd=0)
            for image in range(12)
            for n, box in enumerate(place(image))
        ]
        for number, box in enumerate(self.boxes, 1):
            box["id"] = number

    def save(self):
        self.val_file.write_text(json.dumps(self.val_content or self.content))
        base, path = super().save(), self.root / f"own_{uuid.uuid4().hex[:8]}.py"
        path.write_text(f"_base_ = {base.name!r}\n{self.own}\n")
        return path

    def follow(self, result, *arguments):
        """Paste all that the findings say to paste, to the letter, and check again."""
        options = []
        for paste in (finding["paste"] for finding in result.findings if finding["paste"]):
            if paste.startswith("--cfg-options"):
                options += shlex.split(paste.replace("\\\n", ""))
            else:
                self.own += f"\n{paste}"
        return self.check(*arguments, *options)

    def launch(self, *hooks):
        return Launch(self.save(), self.root / uuid.uuid4().hex, hooks)

    def truth(self, file):
        """Return an image's boxes and labels, as the project's COCO file has them."""
        content = self.val_content or self.content
        ids = [entry["id"] for entry in content["images"] if file.endswith(entry["file_name"])]
        rows = [box for box in content["annotations"] if box["image_id"] in ids]
        boxes = np.array([box["bbox"] for box in rows], np.float32).reshape(-1, 4)
        boxes[:, 2:] += boxes[:, :2]
        return boxes, np.array([box["category_id"] for box in rows], int)


class Oracle(Hook):
    """Has the model predict what ``answer`` gives for a file: boxes and labels."""

    def __init__(self, answer):
        self.answer = answer

    def __deepcopy__(self, memo):
        return self

    def before_run(self, runner):
        model = getattr(runner.model, "module", runner.model)
        setattr(model, *(("simple_test", self.simple_test) if V2 else ("predict", self.predict)))

    def simple_test(self, images, metas, **settings):
        results = []
        for boxes, labels in (self.answer(meta["filename"]) for meta in metas):
            table = np.hstack([boxes, np.ones((len(boxes), 1), np.float32)])
            results.append([table[labels == label] for label in range(len(CLASSES))])
        return results

    def predict(self, inputs, samples, **settings):
        from mmengine.structures import InstanceData

        for sample in samples:
            boxes, labels = map(torch.as_tensor, self.answer(sample.img_path))
            scores = torch.ones(len(labels))
            sample.pred_instances = InstanceData(bboxes=boxes, labels=labels, scores=scores)
        return samples


class Launch(Record):
    """Runs a config file as tools/train.py and tools/test.py do. ``scores`` has the last mAPs."""

    def __init__(self, file, folder, hooks):
        super().__init__()
        self.file, self.folder, self.scores = file, folder, {}
        self.config = SETUP.read_config(str(file))
        self.config.work_dir, self.hooks = str(folder), [*self.config.custom_hooks, *hooks]

    @property
    def state(self):
        return dict(getattr(self.runner.model, "module", self.runner.model).state_dict())

    @property
    def score(self):
        return next(value for key, value in self.scores.items() if key.endswith("mAP"))

    def said(self, code):
        return "\n".join(line for line in self.logged(0) if line.startswith(f"mmguard [{code}]"))

    def train(self):
        return self._train_2x() if V2 else self._run("train")

    def test(self, checkpoint=None):
        self.config.load_from = checkpoint and str(checkpoint)
        return self._run("test")

    def _run(self, loop):
        from mmengine.runner import Runner

        from mmguard.integrations.mmengine.stock_bugs import fix_ssd_heads

        self.config.update(
            custom_hooks=[], experiment_name=self.folder.name, randomness=dict(seed=0)
        )
        self.runner = Runner.from_cfg(self.config)
        fix_ssd_heads(self.runner.model)
        keeper = type("Keeper", (Hook,), {})()
        keeper.after_val_epoch = keeper.after_test_epoch = lambda _, metrics: self.scores.update(
            metrics
        )
        self.runner.register_custom_hooks([*self.hooks, keeper])
        self.runner.logger.addHandler(self)
        getattr(self.runner, loop)()
        return self

    def _train_2x(self):
        from mmdet.apis import train
        from mmdet.core import EvalHook

        from tests.support.generations import make_run

        def evaluate(hook, runner, results, stock=EvalHook.evaluate):
            stock(hook, runner, results)
            self.scores.update(runner.log_buffer.output)

        def train_detector(*args, meta, stock=train.train_detector):
            return stock(*args, meta=dict(config=self.config.pretty_text, exp_name=self.file.name))

        run = make_run(self.folder, self.file.parent)
        run.records, settings = self.records, copy.deepcopy(dict(self.config.items()))
        settings["data"].update(workers_per_gpu=0)
        settings.update(custom_hooks=self.hooks, checkpoint_config=dict(interval=1))
        for key, value in settings.items():
            run.config[key] = value
        with mock.patch.object(EvalHook, "evaluate", evaluate), mock.patch.object(
            sys, "argv", [str(self.file)]
        ), mock.patch.object(train, "train_detector", train_detector):
            try:
                run.train()
            finally:
                self.runner = getattr(run, "runner", None)
        return self
