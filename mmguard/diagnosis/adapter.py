"""What a diagnosis needs of a model: in a live run, in a dry run, or rebuilt for a replay."""

from __future__ import annotations

from abc import abstractmethod
from contextlib import nullcontext
from typing import Any, ContextManager, Mapping, Sequence

import torch
from typing_extensions import Protocol

from mmguard.advice import Advice
from mmguard.diagnosis.stock_code import SPARSE_KERNELS, has_layers_from, is_fault_for
from mmguard.old_torch.before_1_10 import AUTOCASTS_TO_BFLOAT16
from mmguard.targets.annotation_index import AnnotationIndex
from mmguard.targets.samples import Sample
from mmguard.targets.suspicions import Symptom

_OWN_KERNELS = rf"mmcv\.ops\.|{SPARSE_KERNELS}"


class ModelAdapter(Protocol):
    """Reads a framework's batches, and runs one through its model outside the training loop.

    Attributes:
        name: Stored in an incident, for a replay to find the integration by.
        packages: The packages whose versions an incident records.
        model: Without wrappers such as DDP.
        training: Whether a batch goes to ``losses``, or else to ``predict``.
        precision: The type that autocast computes in, or None for float32.
        can_rerun: False where one rank cannot run or copy the model by itself.
        replay_needs: What a user must give a replay, if the model cannot be rebuilt without it.
        takes_raw_pixels: Whether its weights expect images that are not divided by their std.
    """

    name: str
    packages: Sequence[str] = ()
    advice: Advice = Advice()
    model: torch.nn.Module
    training: bool = True
    precision: str | None = None
    can_rerun: bool = True
    replay_needs: str | None = None
    takes_raw_pixels: bool = False

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    @abstractmethod
    def read_batch(self, batch: object) -> Sequence[Sample]:
        """Return a view of each sample to check. Raises TypeError for an unknown layout."""

    def is_declared_fault(self, symptom: Symptom) -> bool:
        """Return whether this is known to be a fault for the model, before any step shows it."""
        return is_fault_for(self.model, symptom)

    def list_samples(self, batch: object) -> Sequence[Sample]:
        """Return the samples that ``select`` can choose from."""
        try:
            return self.read_batch(batch)
        except TypeError:
            return ()

    @abstractmethod
    def select(self, batch: object, indices: Sequence[int]) -> object:
        """Return a batch of these samples, or None if its layout does not allow that."""

    def editable(self, batch: object) -> object:
        """Return the batch, or a copy where dropping an instance would change the dataset."""
        return batch

    def annotations(self) -> AnnotationIndex:
        """Read the dataset's annotations. This may be slow, and is called only after a fault."""
        return AnnotationIndex()

    def isolated(self) -> ContextManager[object]:
        """Enclose a trial, to keep it from all that lies outside ``model``."""
        return nullcontext()

    @abstractmethod
    def autocast(self, precision: str | None = None) -> ContextManager[object]:
        """Enclose a trial's forward pass, in the run's precision or in the one given."""

    def may_use_bfloat16(self) -> bool:
        """Return False if the framework, the GPU or a kernel of the model's there lacks it."""
        device = self.device
        if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
            return False
        return AUTOCASTS_TO_BFLOAT16 and not has_layers_from(self.model, _OWN_KERNELS)

    @abstractmethod
    def losses(self, batch: object) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """Return the total and its terms."""

    def predict(self, batch: object) -> Any:
        return self.model(batch)

    def config(self) -> object:
        """Return what a replay can rebuild the model from, if there is such a thing."""
        return None

    def last_checkpoint(self) -> str | None:
        return None


def device_of(model: torch.nn.Module) -> torch.device:
    return next((weight.device for weight in model.parameters()), torch.device("cpu"))
