"""What a live run of MMDetection is like on both generations."""

from __future__ import annotations

from abc import abstractmethod
from typing import Iterator

from mmguard.findings import Position
from mmguard.integrations.mmdet.classes import find_label_space
from mmguard.integrations.mmdet.datasets import mixes_images, read_annotations
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.labels import LabelSpace
from mmguard.training.amp import Scaler
from mmguard.training.dataloader import can_watch
from mmguard.training.guard import Guard
from mmguard.training.integration import Integration


class DetectorIntegration(Integration):
    sees_gradients: bool

    def __init__(self, guard: Guard, model_config: object) -> None:
        options = self._options = guard.options
        self.label_space = LabelSpace(options.num_classes, ignored=frozenset(options.ignore_labels))
        self._boundary, self._model_config = guard.boundary, model_config
        self.follow_head()
        self._annotations: tuple[object, AnnotationIndex] | None = None  # after their dataset
        # After these, TOOD and its relatives switch their assigner.
        ends = (vars(module).get("initial_epoch") for module in self.model.modules())
        self._switching_epochs = {end + 1 for end in ends if isinstance(end, int)}

    @abstractmethod
    def loader(self) -> object:
        """Return the dataloader that trains now. A hook may have replaced the first."""

    def dataset(self) -> object:
        return getattr(self.loader(), "dataset", None)

    def follow_head(self) -> None:
        given = self._options.num_classes, self._options.ignore_labels
        with self._boundary.optional("find out the classes", "Set NanGuardHook's num_classes."):
            dataset = self.dataset()
            self.label_space = find_label_space(self.model, self._model_config, dataset, *given)

    def annotations(self) -> AnnotationIndex:
        dataset = self.dataset()
        if self._annotations is None or self._annotations[0] is not dataset:
            self._annotations = dataset, read_annotations(dataset, self.label_space)
        index = self._annotations[1]
        index.mixes_images = mixes_images(dataset)  # hooks switch Mosaic off
        return index

    def parts_off(self) -> Iterator[str]:
        if not self.sees_gradients:
            yield "the check of gradients (the optimizer keeps them to itself)"
        if not can_watch(self.loader()):
            yield "replacing samples that fail to load (the dataloader does not fetch by index)"
        if not self._options.check_first:
            yield "the check before training (check_first=False)"
        yield "experiments on the data, the model and the metric (run: mmguard check CONFIG)"

    def changes_objective(self, position: Position) -> bool:
        return position.iteration == 1 and position.epoch in self._switching_epochs


def scaler_of(owner: object) -> Scaler | None:
    """Return the scaler of an optimizer wrapper or hook, if it has one that is switched on."""
    stock = getattr(owner, "loss_scaler", None)
    if stock is None or not hasattr(stock, "is_enabled") or not stock.is_enabled():
        return None
    return Scaler(stock, fixed=getattr(owner, "_scale_update_param", None) is not None)
