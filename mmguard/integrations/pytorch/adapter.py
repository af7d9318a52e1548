"""Run a batch through a user's ``loss_fn`` outside the loop: in a live run, or in a replay."""

from __future__ import annotations

from contextlib import contextmanager
from typing import Any, Callable, Collection, Iterator, Mapping, Sequence

import torch

from mmguard.advice import Advice
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.integrations.pytorch import batches
from mmguard.integrations.pytorch.step import LossFn, add_up, autocast_dtypes, without_autocast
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
# What other models take for padding, or for "ignore".
_PADDING = frozenset({-1, -100})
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
        other_box_format="If your boxes are no corners, tell TrainGuard their box_format.",
    )

    def __init__(self, model: torch.nn.Module, loss_fn: LossFn, box_format: str | None) -> None:
        self.model = model
        self.loss_fn = loss_fn
        # Only if its forward is torchvision's too: another may convert boxes and labels.
        self._is_torchvision = is_from(type(model).forward, "torchvision.models.detection")
        known = "xyxy" if self._is_torchvision else None
        self.box_format = batches.BoxFormatGuess(box_format or known)

    def find_label_space(self, num_classes: int | None, ignored: Collection[int]) -> LabelSpace:
        if num_classes is None and self._is_torchvision:
            for path in _CLASS_COUNTS:
                count: Any = self.model
                for name in path.split("."):
                    count = getattr(count, name, None)
                if isinstance(count, int):
                    return LabelSpace(count, f"model.{path}", ignored=frozenset(ignored))
        return LabelSpace(num_classes, "TrainGuard's num_classes", ignored=frozenset(ignored))

    def read_batch(self, batch: Any) -> Sequence[Sample]:
        ignored = frozenset() if self._is_torchvision else _PADDING
        return batches.read_batch(batch, self.box_format.is_xyxy, ignored)

    def list_samples(self, batch: Any) -> Sequence[Sample]:
        size = batches.batch_size(batch)
        plain = range(size if size <= _MAX_SAMPLES_TRIED else 0)
        return self.read_batch(batch) or [Sample(f"sample {n} of the batch") for n in plain]

    def select(self, batch: Any, indices: Sequence[int]) -> Any:
        return batches.select(batch, indices) if batches.batch_size(batch) else None

    def editable(self, batch: Any) -> Any:
        return batches.with_own_targets(batch)

    @contextmanager
    def autocast(self, float32: bool) -> Iterator[None]:
        """``loss_fn`` has its own. The first trial notes its precision; float32 turns it off."""

        def enter(stock: Callable[[Any], Any], autocast: Any) -> Any:
            if float32:
                autocast._enabled = False
            elif autocast._enabled and autocast.fast_dtype != torch.float32:
                self.precision = str(autocast.fast_dtype).rpartition(".")[2]
            return stock(autocast)

        with Patches() as patches:
            patches.wrap(torch.autocast, "__enter__", enter)
            if float32:
                with without_autocast():
                    yield
            else:
                for dtype in autocast_dtypes().values():  # around the whole step
                    self.precision = str(dtype).rpartition(".")[2]
                yield

    def losses(self, batch: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
        return add_up(self.loss_fn(batch))
