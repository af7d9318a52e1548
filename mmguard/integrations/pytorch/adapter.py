"""Run a batch through a user's ``loss_fn`` outside the loop: in a live run, or in a replay."""

from __future__ import annotations

from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence

import torch

from mmguard.advice import Advice
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.stock_code import is_from
from mmguard.findings import Code
from mmguard.integrations.pytorch import batches
from mmguard.integrations.pytorch.losses import add_up
from mmguard.integrations.pytorch.step import LossFn
from mmguard.old_torch import before_1_10
from mmguard.old_torch.before_2_4 import autocast_dtypes
from mmguard.patches import Patches
from mmguard.targets.labels import LabelSpace
from mmguard.targets.samples import Sample
from mmguard.targets.suspicions import BOX_CODES, Symptom

# Where torchvision's detectors keep their class count, which includes the background.
_CLASS_COUNTS = (
    "roi_heads.box_predictor.cls_score.out_features",
    "head.classification_head.num_classes",
    "head.classification_head.num_columns",
)
_MAX_SAMPLES_TRIED = 64


class PyTorchAdapter(ModelAdapter):
    name = "pytorch"
    packages = ("torchvision",)
    replay_needs = "a Python file of yours that defines model and loss_fn"
    advice = Advice(
        guard="TrainGuard",
        clip_gradients="give TrainGuard a max_grad_norm",
        restart="start again from the weights of {checkpoint}, without its optimizer state.",
        filter_boxes="remove such boxes after the augmentations, as SanitizeBoundingBoxes does",
        add_classes="build the model with num_classes={count}, as the background counts as class 0",
        other_box_format="If your boxes are not x1, y1, x2, y2, give TrainGuard their box_format.",
    )

    def __init__(
        self,
        model: torch.nn.Module,
        loss_fn: LossFn,
        box_format: str | None,
        num_classes: int | None,
        ignore_labels: Collection[int],
    ) -> None:
        self.model = model
        self.loss_fn = loss_fn
        self._given_space = LabelSpace(
            num_classes, "TrainGuard's num_classes", ignored=frozenset(ignore_labels)
        )
        self._declared = batches.Declared(box_format, num_classes is not None)
        self._is_torchvisions = is_from(model.forward, "torchvision.models.detection")
        self.label_space = self._given_space
        self.follow_head()

    def follow_head(self) -> None:
        """Read the class count of a torchvision detector, whose head the user may replace."""
        if self._declared.has_num_classes or not self._is_torchvisions:
            return
        for path in _CLASS_COUNTS:
            count: Any = self.model
            for name in path.split("."):
                count = getattr(count, name, None)
            if isinstance(count, int):
                ignored = self._given_space.ignored
                self.label_space = LabelSpace(count, f"model.{path}", ignored=ignored)

    def is_declared_fault(self, symptom: Symptom) -> bool:
        """``loss_fn`` may convert anything, and may change the frame of the coordinates."""
        is_of_a_box = symptom.code in BOX_CODES and symptom.code is not Code.BOX_OUTSIDE
        return is_of_a_box and self._declared.box_format is not None

    def read_batch(self, batch: object) -> Sequence[Sample]:
        return batches.read_batch(batch, self._declared)

    def list_samples(self, batch: object) -> Sequence[Sample]:
        size = batches.batch_size(batch)
        plain = range(size if size <= _MAX_SAMPLES_TRIED else 0)
        return self.read_batch(batch) or [Sample(f"sample {n} of the batch") for n in plain]

    def select(self, batch: object, indices: Sequence[int]) -> object:
        return batches.select(batch, indices) if batches.batch_size(batch) else None

    def editable(self, batch: object) -> object:
        return batches.with_own_targets(batch)

    @contextmanager
    def autocast(self, precision: str | None = None) -> Iterator[None]:
        """``loss_fn`` has its own. The first trial notes its precision, and others override it."""

        def enter(stock: Callable[[Any], Any], autocast: Any) -> object:
            dtype = getattr(autocast, "fast_dtype", torch.float16)
            if precision == "float32":
                autocast._enabled = False
            elif autocast._enabled and dtype != torch.float32:
                if precision:
                    autocast.fast_dtype = getattr(torch, precision)
                else:
                    self.precision = str(dtype).rpartition(".")[2]
            return stock(autocast)

        around_the_step = autocast_dtypes()
        with Patches() as patches, ExitStack() as stack:
            patches.wrap(before_1_10.Autocast, "__enter__", enter)
            for device, dtype in around_the_step.items():
                stack.enter_context(before_1_10.autocast(device, dtype=dtype))
            yield

    def losses(self, batch: object) -> tuple[torch.Tensor, Mapping[str, Any]]:
        return add_up(self.loss_fn(batch))
