"""Runs on Detectron2, through its real trainers and its stock configs, shrunk."""

import logging
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import torch
from detectron2 import model_zoo
from detectron2.config import get_cfg
from detectron2.data import (
    DatasetCatalog,
    MetadataCatalog,
    build_detection_train_loader,
)
from detectron2.engine import DefaultTrainer, HookBase, defaults, hooks
from detectron2.evaluation import COCOEvaluator
from detectron2.solver.build import maybe_add_gradient_clipping
from detectron2.structures import BoxMode
from detectron2.utils import comm
from detectron2.utils.env import seed_all_rng
from detectron2.utils.events import EventWriter, get_event_storage
from torch.nn.parallel import DistributedDataParallel as CpuDistributedDataParallel

import mmguard
from mmguard.demo.drawn import CLASSES, SIZE
from tests.support.amp import cpu_grad_scaler
from tests.support.records import Record

vars(np).setdefault("bool", bool)  # release 0.6 has np.bool in its masks; NumPy 1.24 dropped it

FILES = {
    "retinanet": "COCO-Detection/retinanet_R_50_FPN_1x.yaml",
    "faster_rcnn": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    "mask_rcnn": "COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.yaml",
    "panoptic_fpn": "COCO-PanopticSegmentation/panoptic_fpn_R_50_1x.yaml",
    "cascade_rcnn": "Misc/cascade_mask_rcnn_R_50_FPN_1x.yaml",
}
FILES["ssd"] = FILES["retinanet"]  # the shared tests' default, which Detectron2 does not have
SMALL = {
    "MODEL": dict(DEVICE="cpu", WEIGHTS="", PIXEL_STD=[57.0, 57.0, 58.0]),
    "MODEL.BACKBONE": dict(FREEZE_AT=0),
    "MODEL.RESNETS": dict(NORM="BN", STEM_OUT_CHANNELS=8, RES2_OUT_CHANNELS=8, WIDTH_PER_GROUP=2),
    "MODEL.FPN": dict(OUT_CHANNELS=16),
    "MODEL.RPN": dict(PRE_NMS_TOPK_TRAIN=50, POST_NMS_TOPK_TRAIN=20, POST_NMS_TOPK_TEST=20),
    "MODEL.ROI_HEADS": dict(NUM_CLASSES=len(CLASSES), BATCH_SIZE_PER_IMAGE=16),
    "MODEL.ROI_BOX_HEAD": dict(FC_DIM=32),
    "MODEL.ROI_MASK_HEAD": dict(NUM_CONV=1, CONV_DIM=8),
    "MODEL.SEM_SEG_HEAD": dict(NUM_CLASSES=2, CONVS_DIM=8, NORM="BN"),
    "MODEL.RETINANET": dict(NUM_CLASSES=len(CLASSES), NUM_CONVS=1),
    "INPUT": dict(MIN_SIZE_TRAIN=(SIZE[1],), MIN_SIZE_TEST=SIZE[1], RANDOM_FLIP="none"),
    "DATALOADER": dict(NUM_WORKERS=0, FILTER_EMPTY_ANNOTATIONS=False),
    "SOLVER": dict(WARMUP_ITERS=0, STEPS=(), BASE_LR=0.002),
}


def records(root, images):
    """Read the drawn VOC files as Detectron2's dicts, with the boxes as polygons too."""
    found = []
    for number in images:
        name, objects = f"train_{number:03}", []
        for item in ElementTree.parse(root / f"Annotations/{name}.xml").findall("object"):
            x, y, r, b = box = [float(corner.text) - 1 for corner in item.find("bndbox")]
            label, polygon = CLASSES.index(item.findtext("name")), [x, y, r, y, r, b, x, b]
            objects.append(
                dict(
                    bbox=box, bbox_mode=BoxMode.XYXY_ABS, category_id=label, segmentation=[polygon]
                )
            )
        file, size = str(root / f"JPEGImages/{name}.jpg"), dict(width=SIZE[0], height=SIZE[1])
        found.append(dict(file_name=file, image_id=number, annotations=objects, **size))
    return found


def register(dicts, classes=CLASSES):
    name = uuid.uuid4().hex
    DatasetCatalog.register(name, lambda: dicts)
    MetadataCatalog.get(name).thing_classes = list(classes)
    return name


def small_config(model, folder, dicts, iterations, classes=CLASSES, **changes):
    config = get_cfg()
    config.merge_from_file(model_zoo.get_config_file(FILES[model]))
    for path, values in SMALL.items():
        config.merge_from_list([x for key, v in values.items() for x in (f"{path}.{key}", v)])
    config.DATASETS.TRAIN, config.DATASETS.TEST = (register(dicts, classes),), ()
    config.SOLVER.MAX_ITER, config.SOLVER.IMS_PER_BATCH = iterations, 2 * comm.get_world_size()
    config.OUTPUT_DIR = str(folder)
    config.merge_from_list([x for item in changes.items() for x in item])
    return config


class InOrder(torch.utils.data.Sampler):
    def __init__(self, size):
        self.size, self.rank, self.ranks = size, comm.get_rank(), comm.get_world_size()

    def __iter__(self):
        while True:
            yield from range(self.rank, self.size, self.ranks)


class Trainer(DefaultTrainer):
    """It trains in the dataset's order."""

    mapper = None

    @classmethod
    def build_train_loader(cls, cfg):
        sampler = InOrder(len(DatasetCatalog.get(cfg.DATASETS.TRAIN[0])))
        return build_detection_train_loader(cfg, mapper=cls.mapper, sampler=sampler)

    @classmethod
    def build_evaluator(cls, cfg, name):
        return COCOEvaluator(name, output_dir=f"{cfg.OUTPUT_DIR}/inference")


class _Scalars(EventWriter):
    def write(self):
        latest = get_event_storage().latest().items()
        logging.getLogger("detectron2").info("  ".join(f"{k}: {v:g}" for k, (v, _) in latest))


class Planting:
    """A loader that shows each batch to the shared tests' hooks, as a runner would."""

    def __init__(self, dataset, run):
        self.dataset, self._run = dataset, run

    def __iter__(self):
        for batch in self.dataset:
            for hook in self._run.planted:
                hook.before_train_iter(self._run.runner, data_batch=batch)
            yield batch


class EMAHook(HookBase):
    """Keeps its averages among the model's buffers, and leaves out the skipped iterations."""

    skipped = 0

    def __init__(self, model):
        self.model, self.weights = model, list(model.parameters())[-4:]
        for number, weight in enumerate(self.weights):
            model.register_buffer(f"ema_{number}", weight.detach().clone())

    def after_step(self):
        before, self.skipped = (
            self.skipped,
            self.trainer.storage.latest().get("guard/skipped", [0])[0],
        )
        if self.skipped > before:
            return
        for number, weight in enumerate(self.weights):
            getattr(self.model, f"ema_{number}").lerp_(weight.detach(), 0.1)


class Detectron2Run(Record):
    """A trainer with its log, its findings and its state at hand."""

    def __init__(self, folder, build):
        super().__init__()
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self._build = build

    def train(self):
        logger = logging.getLogger("detectron2")
        with mock.patch.object(logger, "handlers", [self]), self._on_a_cpu():
            logger.setLevel(logging.INFO)
            seed_all_rng(0)
            self.runner = self._build()
            # Else RetinaNet's scripted loss rounds otherwise in a process's first calls.
            with torch.jit.optimized_execution(False):
                self.runner.train()
        return self

    @contextmanager
    def _on_a_cpu(self, **ddp):
        def create_ddp_model(model, **settings):
            is_alone = comm.get_world_size() == 1
            return model if is_alone else CpuDistributedDataParallel(model, **{**settings, **ddp})

        with mock.patch.object(defaults, "create_ddp_model", create_ddp_model):
            yield

    @property
    def state(self):
        """Return every tensor of the weights, the buffers with the EMA, and the optimizer."""
        state = dict(self.runner.model.state_dict())
        for place, moments in self.runner.optimizer.state_dict()["state"].items():
            state.update({f"optimizer.{place}.{key}": value for key, value in moments.items()})
        return {key: torch.as_tensor(value) for key, value in state.items() if value is not None}


class GenerationRun(Detectron2Run):
    """``model`` is a name, or a dict of config changes with the name as its ``type``."""

    def __init__(self, folder, root, given, s):
        super().__init__(folder, self._build_trainer)
        assert s.window == 1, "Detectron2 has no gradient accumulation"
        self.settings, self.planted = s, [hook for hook in given if hasattr(hook, "fault")]
        self._hooks = [hook for hook in given if not hasattr(hook, "fault")]
        changes = dict(type=s.model) if isinstance(s.model, str) else dict(s.model)
        iterations = s.iterations or s.epochs * len(s.images) // (2 * comm.get_world_size())
        dicts, model = records(root, s.images), changes.pop("type")
        config = self.config = small_config(model, folder, dicts, iterations, s.classes, **changes)
        config.DATALOADER.NUM_WORKERS, config.SOLVER.BASE_LR = s.workers, s.optimizer["lr"]
        config.SOLVER.AMP.ENABLED = bool(s.loss_scale)
        config.SOLVER.CHECKPOINT_PERIOD = s.save_every or 10**6
        if s.clip:
            config.SOLVER.CLIP_GRADIENTS.update(ENABLED=True, CLIP_TYPE="norm", CLIP_VALUE=s.clip)
        if s.validate is not None:
            config.DATASETS.TEST = (register(records(root, range(4)), s.validate),)

    def _build_trainer(self):
        run, s = self, self.settings
        settings = dict(s.optimizer)
        kind = getattr(torch.optim, settings.pop("type"))

        class Planted(Trainer):
            @classmethod
            def build_train_loader(cls, cfg):
                return Planting(super().build_train_loader(cfg), run)

            @classmethod
            def build_optimizer(cls, cfg, model):
                return maybe_add_gradient_clipping(cfg, kind)(model.parameters(), **settings)

            def build_writers(self):
                return [_Scalars()]

        trainer = Planted(self.config)
        for hook in trainer._hooks:
            if isinstance(hook, hooks.PeriodicCheckpointer) and s.keep > 0:
                hook.max_to_keep = s.keep
        if s.loss_scale:
            trainer._trainer.grad_scaler = cpu_grad_scaler()(**s.loss_scale)
        ema = [EMAHook(trainer.checkpointer.model)] if s.ema else []
        if s.resume:
            (self.folder / "last_checkpoint").write_text(str(s.resume))
        trainer.resume_or_load(resume=bool(s.resume))
        removal = hooks.CallbackHook(
            after_step=lambda _: [hook.after_train_iter(trainer) for hook in self.planted]
        )
        trainer.register_hooks([removal, *ema, *map(_as_hook, self._hooks)])
        return trainer

    @contextmanager
    def _on_a_cpu(self):
        """``AMPTrainer`` asserts that there is a GPU. Its autocast leaves a CPU in float32."""
        with super()._on_a_cpu(**self.settings.ddp), ExitStack() as stack:
            if self.settings.loss_scale:
                with_a_gpu = mock.Mock(wraps=torch, Tensor=torch.Tensor)
                with_a_gpu.cuda.is_available = lambda: True
                stack.enter_context(mock.patch("detectron2.engine.train_loop.torch", with_a_gpu))
            yield

    @property
    def scaler(self):
        return self.runner._trainer.grad_scaler


def _as_hook(hook):
    if not isinstance(hook, dict):
        return hook
    return mmguard.detectron2_hook(**{key: v for key, v in hook.items() if key != "type"})
