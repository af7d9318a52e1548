"""Detectron2's loaders and trainers, and steps and loops of the user's."""

import logging
import os
import time
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import DatasetMapper, build_detection_train_loader
from detectron2.engine import DefaultTrainer, SimpleTrainer, hooks
from detectron2.modeling import GeneralizedRCNN
from detectron2.utils.events import EventStorage
from PIL import Image

import mmguard
from mmguard import GuardError
from mmguard.cli import main
from mmguard.integrations.detectron2 import batches, integration, train_step
from tests.support import faults
from tests.support.common import GUARD, At, image
from tests.support.detectron2 import Detectron2Run, Trainer, records, small_config
from tests.support.records import differences, harm

GROUPING, WORKERS = "DATALOADER.ASPECT_RATIO_GROUPING", "DATALOADER.NUM_WORKERS"


@pytest.fixture
def make(tmp_path, clean):
    made = []

    def make(guarded=True, kind=Trainer, dicts=None, model="retinanet", steps=6, **changes):
        folder = tmp_path / f"run{len(made)}"

        def build():
            data = dicts or records(clean, range(12))
            trainer = kind(small_config(model, folder, data, steps, **changes))
            trainer.register_hooks([mmguard.detectron2_hook()] if guarded else [])
            return trainer

        made.append(Detectron2Run(folder, build))
        return made[-1]

    return make


@pytest.mark.parametrize(("grouping", "workers"), [(True, 0), (False, 0), (False, 2)])
def test_random_order_and_augmentation_are_the_same(grouping, workers, make):
    changes = {GROUPING: grouping, WORKERS: workers, "INPUT.RANDOM_FLIP": "horizontal"}
    changes.update({"INPUT.CROP.ENABLED": True, "INPUT.MIN_SIZE_TRAIN": (64, 80, 96)})
    runs = [make(on, DefaultTrainer, model="faster_rcnn", **changes).train() for on in (1, 0)]
    assert differences(*runs) == [] and runs[0].logged() == []


@pytest.mark.parametrize(("grouping", "workers"), [(True, 0), (True, 2), (False, 0), (False, 1)])
def test_files_that_fail_are_replaced_and_named(grouping, workers, make, data):
    dicts, changes = records(data, range(12)), {GROUPING: grouping, WORKERS: workers}
    os.remove(image(data, 0))
    dicts[7].update(width=96, height=128)
    with pytest.raises(FileNotFoundError):
        make(False, dicts=dicts, **changes).train()
    guarded = make(dicts=dicts, **changes).train()
    assert [f["files"] for f in guarded.findings] == [[image(data, 0)], [image(data, 7)]]
    assert "Restore the file" in guarded.logged()[0] and "EXIF" in guarded.logged()[1]
    assert guarded.counters["replaced"] >= 2 and guarded.counters["skipped"] == 0


def test_workers_that_are_spawned_replace_too(make, data):
    """``launch`` starts its ranks by spawning, and so they start their workers."""

    class Spawning(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            loader = super().build_train_loader(cfg)
            loader.dataset.multiprocessing_context = "spawn"
            return loader

    os.remove(image(data, 2))
    guarded = make(kind=Spawning, dicts=records(data, range(12)), steps=3, **{WORKERS: 1}).train()
    assert guarded.codes == ["pipeline-error"]


@pytest.mark.parametrize("grouping", [True, False])
def test_a_mapper_that_fails_on_all_stops_after_ten_samples(grouping, make):
    class Broken(Trainer):
        @staticmethod
        def mapper(record):
            return record["captions"]

    with pytest.raises(GuardError, match=r"(?s)iteration 5: .*fails on every sample.*'captions'"):
        make(kind=Broken, **{GROUPING: grouping}).train()


def test_a_bad_label_is_traced_to_its_annotation_and_its_mask_goes_with_it(make, clean):
    dicts, fewer = records(clean, range(12)), records(clean, range(12))
    dicts[3]["annotations"][0]["category_id"] = 7
    del fewer[3]["annotations"][0]

    class Unchecked(Trainer):  # the stock loader's histogram refuses such a label
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(cfg, dataset=dicts if bad else fewer)

    bad = True
    assert "out of bounds" in harm(make(False, Unchecked, model="mask_rcnn"))
    guarded = make(True, Unchecked, model="mask_rcnn").train()
    bad = False
    assert differences(guarded, make(False, Unchecked, model="mask_rcnn").train()) == []
    (finding,) = guarded.findings
    assert (
        finding["files"] == [image(clean, 3)] and "Its annotation has label 7" in finding["message"]
    )
    assert "set MODEL.ROI_HEADS.NUM_CLASSES to 8, which does not count the" in finding["message"]


def test_a_class_that_would_train_as_background_stops(make):
    short = {"MODEL.ROI_HEADS.NUM_CLASSES": 2}
    assert not harm(make(False, model="faster_rcnn", **short))  # and nothing tells of it
    with pytest.raises(GuardError, match=r"Set MODEL.ROI_HEADS.NUM_CLASSES to 3, which does not"):
        make(model="faster_rcnn", **short).train()


def test_a_model_that_maps_its_labels_gets_no_bound(make):
    class Agnostic(GeneralizedRCNN):
        def forward(self, batch):
            for record in batch:
                record["instances"].gt_classes.zero_()
            return super().forward(batch)

    class Own(Trainer):
        build_model = staticmethod(Agnostic)

    one = {"MODEL.ROI_HEADS.NUM_CLASSES": 1}
    runs = [make(on, Own, model="faster_rcnn", **one).train() for on in (True, False)]
    assert differences(*runs) == [] and runs[0].logged() == []


def test_behind_such_a_model_the_checker_names_the_setting(make):
    class Shifting(GeneralizedRCNN):
        def forward(self, batch):
            for record in batch:
                record["instances"].gt_classes.fill_(7)
            return super().forward(batch)

    class Own(Trainer):
        build_model = staticmethod(Shifting)

    assert "Target 7 is out of bounds" in harm(make(False, Own, model="faster_rcnn"))
    told = harm(make(True, Own, model="faster_rcnn"))
    assert "raise MODEL.ROI_HEADS.NUM_CLASSES from 3 to at least 8. It does not count the" in told


def test_the_label_that_the_heads_ignore_is_kept(run):
    ignore = At(2, faults.set_label(-1))
    guarded = run([ignore, GUARD]).train()
    assert differences(guarded, run([ignore]).train()) == [] and guarded.logged() == []


def test_a_value_beyond_the_semantic_head(make, clean, tmp_path):
    def with_masks(value):
        dicts = records(clean, range(4))
        for number, record in enumerate(dicts):
            mask = Image.new("L", (128, 96), 1)
            mask.paste(value if number == 3 else 255, (0, 0, 8, 8))
            record["sem_seg_file_name"] = str(tmp_path / f"{value}_{number}.png")
            mask.save(record["sem_seg_file_name"])
        return dict(dicts=dicts, model="panoptic_fpn", steps=3)

    assert "Target 9 is out of bounds" in harm(make(False, **with_masks(9)))
    guarded, reference = make(**with_masks(9)).train(), make(**with_masks(255)).train()
    assert guarded.counters["skipped"] == 1 and reference.logged() == []
    (finding,) = guarded.findings
    assert (finding["code"], finding["files"]) == ("mask-value", [str(tmp_path / "9_3.png")])
    assert "MODEL.SEM_SEG_HEAD.NUM_CLASSES is 2" in finding["message"]


class Simple(SimpleTrainer):
    """It has no cfg. The gradient of its third batch is NaN."""

    def __init__(self, cfg, spoilt=2):
        model = Trainer.build_model(cfg)
        super().__init__(
            model, Trainer.build_train_loader(cfg), Trainer.build_optimizer(cfg, model)
        )
        weight = faults.first_conv(self).weight
        weight.register_hook(lambda grad: grad * faults.NAN if self.iter == spoilt else grad)
        self.steps = cfg.SOLVER.MAX_ITER
        checkpointer = DetectionCheckpointer(model, cfg.OUTPUT_DIR)
        self.register_hooks([hooks.PeriodicCheckpointer(checkpointer, 100)])

    def train(self):
        super().train(0, self.steps)


class Accumulating(Simple):
    def run_step(self):
        (sum(self.model(next(self._data_loader_iter)).values()) / 2).backward()
        if self.iter % 2:
            self.optimizer.step()
            self.optimizer.zero_grad()


class TwoBatches(Simple):
    def run_step(self):
        self.optimizer.zero_grad()
        for _ in range(2):
            sum(self.model(next(self._data_loader_iter)).values()).backward()
        self.optimizer.step()


@pytest.mark.parametrize("kind", [Simple, Accumulating, TwoBatches])
def test_simple_trainers_and_steps_of_the_users(kind, make):
    healthy = partial(kind, spoilt=None)
    assert differences(make(True, healthy).train(), make(False, healthy).train()) == []
    assert harm(make(False, kind))
    guarded = make(True, kind).train()
    assert guarded.codes == ["grad-nonfinite"] and not guarded.poisoned


def test_a_step_may_convert_the_targets_of_its_batch(make):
    class Converting(Simple):
        """Its loader gives labels from 100, and boxes as x, y, width and height."""

        def __init__(self, cfg):
            super().__init__(cfg, spoilt=None)
            self._data_loader_iter = (convert(batch, 1) for batch in self._data_loader_iter)

        def run_step(self):
            self.optimizer.zero_grad()
            sum(self.model(convert(next(self._data_loader_iter), -1)).values()).backward()
            self.optimizer.step()

    def convert(batch, sign):
        for instances in (sample["instances"] for sample in batch):
            instances.gt_classes += sign * 100
            instances.gt_boxes.tensor[:, 2:] -= sign * instances.gt_boxes.tensor[:, :2]
        return batch

    runs = [make(on, Converting).train() for on in (True, False)]
    assert differences(*runs) == [] and runs[0].logged() == []


def test_a_step_with_batches_of_its_own_is_left_alone(make):
    class Own(Simple):
        def run_step(self):
            self.own = getattr(self, "own", None) or iter(self.data_loader)
            self.optimizer.zero_grad()
            sum(self.model(next(self.own)).values()).backward()
            self.optimizer.step()

    runs = [make(on, partial(Own, spoilt=None)).train() for on in (True, False)]
    (warning,) = runs[0].logged()
    assert "do not take their batch from" in warning and differences(*runs) == []


def test_a_step_that_starts_its_loader_again(make):
    class InEpochs(Simple):
        def __init__(self, cfg):
            super().__init__(cfg, spoilt=None)
            self.data_loader = list(islice(self.data_loader, 2))
            self._data_loader_iter = iter(self.data_loader)

        def run_step(self):
            try:
                batch = next(self._data_loader_iter)
            except StopIteration:
                self._data_loader_iter = iter(self.data_loader)
                batch = next(self._data_loader_iter)
            self.optimizer.zero_grad()
            sum(self.model(batch).values()).backward()
            self.optimizer.step()

    runs = [make(on, InEpochs).train() for on in (True, False)]
    assert differences(*runs) == [] and runs[0].logged() == []


def test_a_step_takes_its_batch_when_and_how_it_does_without_the_guard(make):
    class Prefetcher:
        def __init__(self, batches):
            self.batches, self.seen = batches, []

        def __next__(self):
            self.seen.append(self.epoch)
            return next(self.batches)

        def __len__(self):
            return 2

    class Own(Simple):
        def __init__(self, cfg):
            super().__init__(cfg, spoilt=None)
            self._data_loader_iter = Prefetcher(self._data_loader_iter)

        def get_batch(self):
            self._data_loader_iter.epoch = self.iter // len(self._data_loader_iter)
            return next(self._data_loader_iter)

        def run_step(self):
            weight = np.random.rand()
            self.optimizer.zero_grad()
            (weight * sum(self.model(self.get_batch()).values())).backward()
            self.optimizer.step()

    runs = [make(on, Own, steps=4).train() for on in (True, False)]
    assert differences(*runs) == [] and runs[0].logged() == []
    assert runs[0].runner._data_loader_iter.seen == [0, 0, 1, 1]


def test_a_skip_undoes_what_the_step_changed_before_it_took_its_batch(make):
    class Swapping(Simple):
        def run_step(self):
            head = self.model.head.cls_score
            student = head.bias.detach().clone()
            head.bias.data.fill_(3e38 if self.iter == 1 else -4)
            head.weight.requires_grad_(False)
            loss = sum(self.model(next(self._data_loader_iter)).values())
            head.bias.data.copy_(student)
            head.weight.requires_grad_(True)
            if loss.isfinite():
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()

    runs = [make(on, partial(Swapping, spoilt=None), steps=2).train() for on in (True, False)]
    assert runs[0].counters["skipped"] == 1
    heads = [run.runner.model.head.cls_score for run in runs]
    assert heads[0].weight.requires_grad and torch.equal(heads[0].bias, heads[1].bias)


def test_a_default_trainer_with_an_iterator_of_its_own(make):
    class Own(Trainer):
        def __init__(self, cfg):
            super().__init__(cfg)
            self._data_loader_iter = iter(self.data_loader)

        def run_step(self):
            self.optimizer.zero_grad()
            sum(self.model(next(self._data_loader_iter)).values()).backward()
            self.optimizer.step()

    runs = [make(on, Own, model="faster_rcnn", steps=3).train() for on in (True, False)]
    assert differences(*runs) == [] and runs[0].logged() == []


def test_a_loop_that_goes_past_run_step_is_told(make):
    class Past(Trainer):
        def train(self):
            with EventStorage() as self.storage:
                self.before_train()
                self._trainer.run_step()
                self.after_step()
                self.after_train()

    (warning,) = make(True, Past).train().logged()
    assert "the loop does not call the trainer's run_step" in warning


def test_a_replay_of_a_trainer_without_a_cfg_takes_a_lazy_config(make, tmp_path, capsys):
    class HugeBias(Simple):
        def before_step(self):
            self.model.head.cls_score.bias.data[0] = 3e38 if self.iter else 0
            super().before_step()

    guarded = make(True, HugeBias, steps=2).train()
    (incident,) = guarded.incidents
    assert main(["replay", str(incident)]) == 2
    (tmp_path / "lazy.py").write_text(
        "from detectron2.config import LazyCall\n"
        "from tests.support.detectron2 import Trainer, small_config\n"
        "def build():\n"
        "    return Trainer.build_model(small_config('retinanet', '', [], 1))\n"
        "model = LazyCall(build)()\n"
    )
    assert main(["replay", str(incident), "--config", str(tmp_path / "lazy.py")]) == 1
    assert "The fault is reproduced" in capsys.readouterr().out


def test_a_loop_that_catches_an_error_stays_guarded(make):
    class Catching(Simple):
        def train(self):
            bug = self.model.register_forward_pre_hook(lambda *_: faults.raise_bug())
            self.max_iter = self.steps
            with EventStorage() as self.storage:
                self.before_train()
                for self.iter in range(self.steps):  # noqa: B020
                    self.before_step()
                    try:
                        self.run_step()
                    except ValueError:
                        bug.remove()
                    self.after_step()
                self.after_train()

    assert harm(make(False, Catching))
    guarded = make(True, Catching).train()
    assert guarded.codes == ["step-error", "grad-nonfinite"] and not guarded.poisoned


def test_the_time_that_loading_took_is_still_logged(make):
    class Slow(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            stock = DatasetMapper(cfg)
            return build_detection_train_loader(cfg, mapper=lambda d: time.sleep(0.05) or stock(d))

    storage = make(kind=Slow, steps=2).train().runner.storage
    assert min(value for value, _ in storage.history("data_time").values()) >= 0.1


def test_a_loss_term_that_is_the_mean_of_nothing(make):
    class Empty(Trainer):
        @classmethod
        def build_model(cls, cfg):
            model = super().build_model(cfg)
            stock = model.forward
            nothing = model.head.cls_score.bias
            model.forward = lambda batch: {**stock(batch), "loss_rare": nothing[:0].mean()}
            return model

    assert "Loss became infinite or NaN" in harm(make(False, Empty))
    guarded = make(True, Empty).train()
    assert guarded.counters["skipped"] == 1 and not guarded.poisoned


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (batches, "read_batch"),
        (integration.Detectron2Integration, "__init__"),
        (train_step, "as_missing"),
        (train_step, "loss_terms"),
        (train_step, "take_load_failures"),
        (train_step, "_write"),
    ],
)
def test_an_error_of_the_guards_costs_one_warning(owner, name, make, monkeypatch):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    guarded = make(steps=3).train()
    (warning,) = guarded.logged()
    assert "guard-limited" in warning and differences(guarded, make(False, steps=3).train()) == []


def test_a_dataset_that_is_iterable_is_said_to_be_out_of_reach(make, clean):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(records(clean, range(12)))

    class Streaming(Trainer):
        @classmethod
        def build_train_loader(cls, cfg):
            return build_detection_train_loader(
                Stream(), mapper=DatasetMapper(cfg), total_batch_size=2
            )

    guarded = make(True, Streaming).train()
    assert "replacing samples that fail to load" in guarded.logged(logging.INFO)[0]
    assert differences(guarded, make(False, Streaming).train()) == []


def test_options_are_checked():
    with pytest.raises(GuardError, match="Did you mean 'output_dir'"):
        mmguard.detectron2_hook(out_dir="out")


def test_workers_that_began_before_the_hook_are_started_again_when_they_fail(make, clean):
    dicts = records(clean, range(12))
    dicts[3]["file_name"] += ".missing"
    settings = dict(dicts=dicts, **{GROUPING: False, WORKERS: 1})
    with pytest.raises(FileNotFoundError):
        make(False, **settings).train()
    guarded = make(**settings).train()
    assert [finding["action"] for finding in guarded.findings] == ["replace"]
    assert sum("starts the dataloader again" in line for line in guarded.logged(0)) == 1
