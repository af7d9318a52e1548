"""Run a batch through a user's ``loss_fn`` outside the loop: in a live run, or in a replay."""

from __future__ import annotations

import copy
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, Collection, Iterator, Mapping, NoReturn, Sequence

import torch

from mmguard.advice import Advice
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.compiled import run_eagerly
from mmguard.diagnosis.isolation import replaying, without_ranks
from mmguard.integrations.pytorch import batches
from mmguard.integrations.pytorch.step import LossFn, add_up, autocast_dtypes
from mmguard.integrations.pytorch.target_format import STRICT_PARTS, TargetFormat
from mmguard.patches import Patches
from mmguard.targets.labels import LabelSpace
from mmguard.targets.samples import Sample
from mmguard.training.custom_step import is_from

# Where torchvision's detectors keep their class count, which includes the background.
_CLASS_COUNTS = (
    "roi_heads.box_predictor.cls_score.out_features",
    "head.classification_head.num_classes",
    "head.classification_head.num_columns",
)
_MAX_SAMPLES_TRIED = 64
_AUTOCAST: Any = getattr(torch, "autocast", torch.cuda.amp.autocast)  # the first from torch 1.10


class _ReachedModel(BaseException):
    """Carries the model's inputs out of ``loss_fn``, past any ``except Exception`` in it."""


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
        other_box_format="If your boxes are no corners, tell TrainGuard their box_format.",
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
        # Only if its forward is torchvision's too: another may convert boxes and labels.
        self._is_assumed = is_from(model.forward, "torchvision.models.detection")
        self.format = TargetFormat(box_format, strict=STRICT_PARTS if self._is_assumed else ())
        self.label_space = self._find_label_space()

    def reconsider(self, batch: Any) -> bool:
        """``loss_fn`` may change the batch on its way, so look at what the model is given.

        The user may also have replaced the model's head.
        """
        if self._is_assumed:
            self._is_assumed, self.format.strict = False, ()
            self.label_space = self._given_space  # should the look fail
            self.format.strict = batches.unchanged_parts(batch, self._inputs_of_the_model(batch))
        self.label_space = self._find_label_space()
        return True

    def read_batch(self, batch: Any) -> Sequence[Sample]:
        return batches.read_batch(batch, self.format)

    def list_samples(self, batch: Any) -> Sequence[Sample]:
        size = batches.batch_size(batch)
        plain = range(size if size <= _MAX_SAMPLES_TRIED else 0)
        return self.read_batch(batch) or [Sample(f"sample {n} of the batch") for n in plain]

    def select(self, batch: Any, indices: Sequence[int]) -> Any:
        return batches.select(batch, indices) if batches.batch_size(batch) else None

    def editable(self, batch: Any) -> Any:
        return batches.with_own_targets(batch)

    @contextmanager
    def autocast(self, precision: str | None = None) -> Iterator[None]:
        """``loss_fn`` has its own. The first trial notes its precision, and others override it."""

        def enter(stock: Callable[[Any], Any], autocast: Any) -> Any:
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
            patches.wrap(_AUTOCAST, "__enter__", enter)
            for device, dtype in around_the_step.items():
                has_devices = hasattr(torch, "autocast")
                stack.enter_context(_AUTOCAST(device, dtype) if has_devices else _AUTOCAST())
            yield

    def losses(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        return add_up(self.loss_fn(batch))

    def _find_label_space(self) -> LabelSpace:
        given = self._given_space
        if given.num_classes is None and "labels" in self.format.strict:
            for path in _CLASS_COUNTS:
                count: Any = self.model
                for name in path.split("."):
                    count = getattr(count, name, None)
                if isinstance(count, int):
                    return LabelSpace(count, f"model.{path}", ignored=given.ignored)
        return given

    def _inputs_of_the_model(self, batch: Any) -> Any:
        """Run ``loss_fn`` on a copy of the batch, as far as its call of the model."""

        def forward(images: Any, targets: Any = None) -> NoReturn:
            raise _ReachedModel((images, targets))

        with Patches() as patches, self.isolated(), replaying(None, self.device):
            without_ranks(patches)
            run_eagerly(patches)
            patches.set(self.model, "forward", forward)
            try:
                self.loss_fn(copy.deepcopy(batch))
            except _ReachedModel as reached:
                return reached.args[0]
        return None
