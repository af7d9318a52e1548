"""Run a batch through a Detectron2 model outside its loop: live, or in a replay."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Collection, ContextManager, Mapping, Sequence

import torch
from detectron2.config import CfgNode
from detectron2.data import MetadataCatalog
from detectron2.utils.events import EventStorage

from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.stock_code import is_from
from mmguard.integrations.detectron2 import batches
from mmguard.integrations.detectron2.advice import advice_for, setting
from mmguard.targets.labels import HeadRange, LabelSpace
from mmguard.targets.samples import Sample
from mmguard.training.amp import autocast_to


class Detectron2Adapter(ModelAdapter):
    """``iteration`` is what the model reads from the event storage in a trial."""

    name = "detectron2"
    packages = ("detectron2", "torchvision")

    def __init__(
        self,
        model: torch.nn.Module,
        config: CfgNode | None,
        num_classes: int | None,
        ignore_labels: Collection[int],
        names: Sequence[str] | None = None,
    ) -> None:
        self.model = model
        self.iteration = 0
        self._config = config
        self._has_given_count = num_classes is not None
        self._is_rgb = setting(config, "INPUT.FORMAT") == "RGB"
        count, path, key = _count_classes(model)
        key = key if count and setting(config, key) == count else ""
        source = "detectron2_hook's num_classes" if num_classes else key or path
        self.label_space = LabelSpace(
            num_classes or count,
            source,
            tuple(_class_names(config) if names is None else names),
            frozenset(ignore_labels),
            pixels=_mask_values(model, config, frozenset(ignore_labels)),
            resize=f"Set {source} to {{count}}, which does not count the background",
        )
        self.advice = advice_for(config, key)
        std = getattr(model, "pixel_std", None)
        self.takes_raw_pixels = isinstance(std, torch.Tensor) and bool((std == 1).all())
        if config is None:
            self.replay_needs = "the LazyConfig file that has its model"

    def follow_head(self) -> None:
        count, path, _ = _count_classes(self.model)
        if not self._has_given_count and count != self.label_space.num_classes:
            self.label_space = replace(self.label_space, num_classes=count, source=path)

    def read_batch(self, batch: object) -> Sequence[Sample]:
        return batches.read_batch(batch, self._is_rgb)

    def select(self, batch: Any, indices: Sequence[int]) -> object:
        return [batch[index] for index in indices] if batches.is_batch(batch) else None

    def editable(self, batch: Any) -> object:
        return [dict(record) for record in batch] if batches.is_batch(batch) else batch

    def isolated(self) -> EventStorage:
        """The heads write their statistics to the innermost storage, and need one."""
        return EventStorage(self.iteration)

    def autocast(self, precision: str | None = None) -> ContextManager[object]:
        return autocast_to(precision or self.precision, self.device)

    def may_use_bfloat16(self) -> bool:
        """No setting asks for it."""
        return False

    def losses(self, batch: object) -> tuple[torch.Tensor, Mapping[str, Any]]:
        terms = loss_terms(self.model(batch))
        if not terms:
            raise TypeError("the model gave neither a loss nor a dict of losses")
        return sum(terms.values()), terms

    def config(self) -> str | None:
        return self._config and self._config.dump()


def loss_terms(outputs: object) -> dict[str, Any]:
    """Return what the trainers add up, or nothing if these are no losses."""
    terms = outputs if isinstance(outputs, Mapping) else {"total_loss": outputs}
    are_losses = all(isinstance(t, torch.Tensor) and t.numel() == 1 for t in terms.values())
    return dict(terms) if are_losses else {}


def _count_classes(model: torch.nn.Module) -> tuple[int | None, str, str]:
    """Return the count, its attribute and its setting.

    Only where stock code takes the labels to the head. Other code may map them on the way.
    """
    heads = getattr(model, "roi_heads", None)
    owner, path, key = model, "model", "RETINANET"
    if heads is not None:
        owner, path, key = heads, "model.roi_heads", "ROI_HEADS"
    labelling = getattr(type(owner), "label_and_sample_proposals", None)
    labelling = labelling or getattr(type(owner), "label_anchors", None)
    is_stock = is_from(type(model).forward, "detectron2.") and is_from(labelling, "detectron2.")
    count = getattr(owner, "num_classes", None) if is_stock else None
    return count, f"{path}.num_classes", f"MODEL.{key}.NUM_CLASSES"


def _mask_values(
    model: torch.nn.Module, config: CfgNode | None, ignored: frozenset[int]
) -> HeadRange | None:
    head, key = getattr(model, "sem_seg_head", None), "MODEL.SEM_SEG_HEAD.NUM_CLASSES"
    count = getattr(getattr(head, "predictor", None), "out_channels", None)
    if not isinstance(count, int):
        return None
    source = key if setting(config, key) == count else "model.sem_seg_head.predictor.out_channels"
    return HeadRange(count, source, (), getattr(head, "ignore_value", None), ignored)


def _class_names(config: CfgNode | None) -> Sequence[str]:
    known = [name for name in setting(config, "DATASETS.TRAIN") or () if name in MetadataCatalog]
    return MetadataCatalog.get(known[0]).get("thing_classes", ()) if known else ()
