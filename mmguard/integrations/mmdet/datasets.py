"""Read a dataset's annotations, through its wrappers, without loading an image."""

from __future__ import annotations

import copy
import os
from typing import Any, Callable, Iterator

from mmguard.integrations.held import held
from mmguard.integrations.mmdet.held_records import held_annotations, is_stock_wrapper
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.annotation_index import Annotation, AnnotationIndex
from mmguard.targets.labels import LabelSpace


def read_annotations(dataset: object, space: LabelSpace) -> AnnotationIndex:
    """Build the index without calling the dataset."""
    return AnnotationIndex.read(_annotations(dataset), space)


def leaves_of(dataset: object) -> list[Any]:
    return [part for part in _unwrap(dataset) if not _parts(part)]


def copy_of(dataset: Any, edit: Callable[[Any, bool], None]) -> Any:
    """Copy it and its wrappers, but not their annotations. ``edit`` is told which are leaves."""
    twin, parts = copy.copy(dataset), [copy_of(part, edit) for part in _parts(dataset)]
    if _is_a_dataset(held(dataset, "dataset")):
        twin.dataset = parts[0]
    elif parts:
        twin.datasets = parts
    edit(twin, not parts)
    return twin


def parts_of(dataset: object) -> list[Any]:
    """Return the dataset with all its wrappers, and every transform in their pipelines."""
    parts = list(_unwrap(dataset))
    pipelines = (held(part, "pipeline") for part in parts)
    return parts + [step for item in pipelines if item is not None for step in _transforms(item)]


def mixes_images(dataset: object) -> bool:
    return any(map(_mixes_images, _unwrap(dataset)))


def read_record(dataset: Any, index: int) -> tuple[Any, list[Any], list[int]]:
    """Return a sample's record, and the boxes and labels that are not marked as ignored."""
    if hasattr(dataset, "get_data_info"):
        record = dataset.get_data_info(index)
        kept = [item for item in record["instances"] if not item.get("ignore_flag")]
        return record, [item["bbox"] for item in kept], [item["bbox_label"] for item in kept]
    info, truth = dataset.data_infos[index], dataset.get_ann_info(index)
    record = {**info, "img_info": info, "img_prefix": dataset.img_prefix}
    return record, truth["bboxes"].tolist(), truth["labels"].tolist()


def mask_file_of(dataset: Any, index: int) -> tuple[str | None, str | None]:
    """Return a sample's image and its semantic mask, as far as its record names them."""
    if hasattr(dataset, "get_data_info"):
        record = dataset.get_data_info(index)
        return file_of(record), record.get("seg_map_path")
    if not (getattr(dataset, "seg_prefix", None) and hasattr(dataset, "data_infos")):
        return None, None
    image = file_of(dict(img_info=dataset.data_infos[index], img_prefix=dataset.img_prefix))
    mask = dataset.get_ann_info(index).get("seg_map")
    return image, mask and os.path.join(dataset.seg_prefix, mask)


def _parts(dataset: object) -> list[object]:
    inner, several = held(dataset, "dataset"), held(dataset, "datasets")
    if _is_a_dataset(inner):
        return [inner]
    return list(several) if isinstance(several, (list, tuple)) else []


def _is_a_dataset(value: object) -> bool:
    return hasattr(type(value), "__getitem__") and not isinstance(value, (str, dict))


def _unwrap(dataset: object) -> Iterator[object]:
    yield dataset
    for part in _parts(dataset):
        yield from _unwrap(part)


def _annotations(dataset: object) -> Iterator[Annotation]:
    if not all(is_stock_wrapper(part) for part in _unwrap(dataset) if _parts(part)):
        raise LookupError("a wrapper may change the records")
    for leaf in {id(leaf): leaf for leaf in leaves_of(dataset)}.values():
        yield from held_annotations(leaf)


def _mixes_images(dataset: object) -> bool:
    pipeline = held(dataset, "pipeline")
    switched_off = held(dataset, "_skip_type_keys") or ()
    return any(
        {"get_indexes", "get_indices"} & set(dir(type(transform)))  # the second in MMSegmentation
        and type(transform).__name__ not in switched_off
        for transform in _transforms(pipeline)
    )


def _transforms(node: object) -> Iterator[object]:
    yield node
    children = node if isinstance(node, (list, tuple)) else held(node, "transforms")
    if isinstance(children, (list, tuple)):
        for child in children:
            yield from _transforms(child)
    elif children:
        yield from _transforms(children)
