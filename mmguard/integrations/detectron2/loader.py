"""Reach the mapper and the annotations inside Detectron2's train loader."""

from __future__ import annotations

import copy
import math
import traceback
from typing import Any, Callable, Iterator, Sequence

import torch
from detectron2.data import common
from detectron2.data.transforms import Augmentation, AugmentationList, Transform, TransformList
from detectron2.structures import BoxMode
from torch.utils.data import DataLoader, Dataset, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter

from mmguard.advice import FIX_THE_SAMPLE
from mmguard.findings import Finding
from mmguard.integrations.detectron2.batches import file_of
from mmguard.integrations.held import defined_in, held, unpickled
from mmguard.integrations.load_failure import load_failure
from mmguard.patches import Patches
from mmguard.targets.annotation_index import Annotation, AnnotationIndex
from mmguard.targets.labels import LabelSpace
from mmguard.training.dataloader import (
    LoaderWatch,
    MissingBatch,
    TolerantDataset,
    read_past_failures,
)

_CORNERS = BoxMode.XYXY_ABS


class MapperWatch(LoaderWatch):
    """The stock loader is iterable, but below that it fetches by index."""

    def __init__(self, train_loader: Callable[[], object]) -> None:
        super().__init__(lambda loader: loader is torch_loader(train_loader()), _describe_failure)
        self.take_failures()  # a batch that is grouped by aspect ratio takes several fetches

    def tolerant_dataset(self, loader: DataLoader) -> object:
        if _samples_by_index(loader.dataset):
            return _TolerantStream(loader.dataset)
        return super().tolerant_dataset(loader)

    def missing_batch(self, failures: Sequence[Finding]) -> MissingBatch:
        """It may stand for one sample, which is yet to be grouped by its size."""
        missing = MissingBatch(failures)
        missing.update(width=1, height=0)
        return missing


def as_missing(batch: object) -> object:
    """Return the batch, or a ``MissingBatch`` if one stands for any of its samples."""
    samples = batch if isinstance(batch, list) else ()
    failures = [f for s in samples if isinstance(s, MissingBatch) for f in s.failures]
    return MissingBatch(failures) if failures else batch


def torch_loader(loader: object) -> DataLoader | None:
    return next((part for part in _layers(loader) if isinstance(part, DataLoader)), None)


def began_unwatched(iterator: object, loader: Any) -> bool:
    """Without aspect ratio grouping, a trainer starts its dataloader before it has any hook."""
    if not isinstance(iterator, _BaseDataLoaderIter) or loader is not torch_loader(loader):
        return False
    is_its_own = iterator._dataset is loader.dataset
    return is_its_own and _samples_by_index(loader.dataset) and not loader.persistent_workers


def restarted(iterator: Any, loader: Any) -> Any:
    """Return an iterator that gives the same batches under the guard, if nothing has loaded yet."""
    if not began_unwatched(iterator, loader) or iterator._num_yielded or loader.num_workers:
        return iterator

    def with_the_same_seed(
        stock: Callable[..., None], new: _BaseDataLoaderIter, *args: object
    ) -> None:
        stock(new, *args)
        new._base_seed = iterator._base_seed

    with Patches() as patches:
        patches.set(loader, "generator", torch.Generator())  # to draw the unused seed from
        patches.wrap(_BaseDataLoaderIter, "__init__", with_the_same_seed)
        return iter(loader)


def read_annotations(loader: object, space: LabelSpace) -> AnnotationIndex:
    return AnnotationIndex.read(_annotations(torch_loader(loader)), space)


class _TolerantStream(IterableDataset):
    def __init__(self, dataset: common.ToIterableDataset) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[object]:
        twin = copy.copy(self.dataset)
        twin.dataset = TolerantDataset(twin.dataset, _describe_failure)
        return read_past_failures(twin)


def _samples_by_index(dataset: object) -> bool:
    stock = getattr(common, "ToIterableDataset", None)
    return stock is not None and getattr(type(dataset), "__iter__", None) is stock.__iter__


def _layers(part: object) -> Iterator[object]:
    while part is not None:
        yield part
        part = getattr(part, "dataset", getattr(part, "_dataset", None))


def _records(part: object) -> Iterator[dict[str, Any]]:
    """Go down through stock datasets only, and call none of them."""
    while type(part) is not list:
        origins = {defined_in(part, "__getitem__"), defined_in(part, "__iter__")}
        if not origins <= {"", common.__name__, Dataset.__module__} or part is None:
            raise LookupError("the dataset reads its records in its own way")
        if held(part, "_addr") is not None:
            return unpickled(vars(part)["_lst"], vars(part)["_addr"])
        inner = (held(part, name) for name in ("dataset", "_dataset", "_lst"))
        part = next((item for item in inner if item is not None), None)
    return iter(part)


def _annotations(loader: object) -> Iterator[Annotation]:
    for record in _records(held(loader, "dataset")):
        objects = [item for item in record.get("annotations", ()) if not item.get("iscrowd")]
        if any(len(item["bbox"]) != 4 for item in objects):
            raise ValueError("rotated boxes")
        yield Annotation(
            file_of(record) or "",
            (record.get("width") or math.inf, record.get("height") or math.inf),
            [BoxMode.convert(list(item["bbox"]), item["bbox_mode"], _CORNERS) for item in objects],
            [item["category_id"] for item in objects],
            record.get("sem_seg_file_name") and str(record["sem_seg_file_name"]),
        )


def _describe_failure(error: Exception, index: object) -> Finding:
    """All of it comes from the traceback, so that healthy samples pay nothing."""
    file = name = shape = None
    is_reading = False
    for frame, _ in traceback.walk_tb(error.__traceback__):
        variables, owner = frame.f_locals, frame.f_locals.get("self")
        files = (file_of(value) for value in variables.values() if isinstance(value, dict))
        found = next(filter(None, files), None)
        if found and not file:
            name = frame.f_code.co_name if owner is None else type(owner).__name__
        if isinstance(owner, (Augmentation, Transform)):
            is_list = isinstance(owner, (AugmentationList, TransformList))
            name = name if is_list else type(owner).__name__
            shape = getattr(variables.get("image", variables.get("img")), "shape", shape)
        file = found or file
        is_reading |= frame.f_code.co_name in ("read_image", "check_image_size")
    notes = []
    if isinstance(error, FileNotFoundError):
        fix = "Restore the file or remove its record. If many fail, check the dataset's image root."
    elif type(error).__name__ == "SizeMismatchError":
        fix = "Correct the record's width and height. If they are swapped, EXIF rotates the image."
    elif is_reading:
        fix = "The file could not be read as an image. Replace it or remove its record."
    elif 0 in (shape or ()):
        notes.append(f"The image that it was given is empty: its shape is {tuple(shape or ())}.")
        fix = "Change the earlier crop so that it keeps at least one pixel."
    else:
        fix = FIX_THE_SAMPLE
    failure = load_failure(error, index, file, name, fix, *notes)
    return failure.with_facts(transform=None) if is_reading else failure
