"""Read the annotations that a stock dataset holds, without calling the dataset."""

from __future__ import annotations

import inspect
import math
import os
from types import SimpleNamespace
from typing import Any, Iterator, Mapping

from mmguard.integrations.held import defined_in, held, listed, unpickled
from mmguard.integrations.mmdet.pipeline import file_of
from mmguard.targets.annotation_index import Annotation

_BASE_3X = "mmengine.dataset.base_dataset"
_BASE_2X, _XML_2X, _COCO_2X = (f"mmdet.datasets.{name}" for name in ("custom", "xml_style", "coco"))
_WRAPPERS = ("", "mmengine.dataset.dataset_wrapper", "torch.utils.data.dataset")
_WRAPPERS_OF = ("mmdet", "mmdet3d", "mmseg")
# The plain settings that the parsers of 2.x read.
_SETTINGS_2X = (
    *("data_infos", "img_prefix", "ann_subdir", "CLASSES", "cat2label", "cat_ids"),
    *("min_size", "test_mode", "seg_suffix"),
)


def held_annotations(dataset: object) -> Iterator[Annotation]:
    """Raises ``LookupError`` if the dataset has its own way to read records."""
    if _are_from(dataset, ["__getitem__", "get_data_info"], _BASE_3X) and _are_from(
        dataset, ["prepare_data"], _BASE_3X, "mmyolo.datasets.yolov5_coco"
    ):
        return map(_annotation_3x, _records_3x(dataset))
    if _are_from(dataset, ["__getitem__", "prepare_train_img", "pre_pipeline"], _BASE_2X):
        return _annotations_2x(dataset)
    raise LookupError("the dataset reads its records in its own way")


def is_stock_wrapper(dataset: object) -> bool:
    """Return whether it hands on the records of its parts as they are."""
    modules = (*_WRAPPERS, *(f"{package}.datasets.dataset_wrappers" for package in _WRAPPERS_OF))
    return _are_from(dataset, ["__getitem__", "get_data_info", "get_ann_info"], *modules)


def size_of(record: Mapping[str, Any]) -> tuple[float, float]:
    return record.get("width") or math.inf, record.get("height") or math.inf


def _are_from(dataset: object, methods: list[str], *modules: str) -> bool:
    return all(defined_in(dataset, method) in modules for method in methods)


def _records_3x(dataset: object) -> Iterator[Mapping[str, Any]]:
    if held(dataset, "serialize_data"):
        return unpickled(vars(dataset)["data_bytes"], vars(dataset)["data_address"])
    return iter(listed(held(dataset, "data_list")))


def _annotation_3x(record: Mapping[str, Any]) -> Annotation:
    instances = [item for item in record.get("instances", ()) if not item.get("ignore_flag")]
    return Annotation(
        file_of(record) or "",
        size_of(record),
        [item["bbox"] for item in instances],
        [item["bbox_label"] for item in instances],
        record.get("seg_map_path"),
    )


def _annotations_2x(dataset: object) -> Iterator[Annotation]:
    """2.x holds no parsed boxes. Its stock parser is given the plain settings, not the dataset."""
    settings = SimpleNamespace(**{name: held(dataset, name) for name in _SETTINGS_2X})
    is_coco = _has_stock_coco_index(dataset)
    if not (is_coco or _are_from(dataset, ["get_ann_info"], _BASE_2X, _XML_2X)):
        raise LookupError("the dataset reads its annotations in its own way")
    parse = inspect.getattr_static(dataset, "_parse_ann_info" if is_coco else "get_ann_info")
    mask_folder = held(dataset, "seg_prefix")
    for index, info in enumerate(listed(settings.data_infos)):
        if is_coco:
            truth = parse(settings, info, vars(dataset)["coco"].imgToAnns.get(info["id"], []))
        else:
            truth = parse(settings, index)
        mask = truth.get("seg_map")
        yield Annotation(
            file_of(dict(img_info=info, img_prefix=settings.img_prefix)) or "",
            size_of(info),
            truth["bboxes"].tolist(),
            truth["labels"].tolist(),
            os.path.join(mask_folder, mask) if mask_folder and mask else None,
        )


def _has_stock_coco_index(dataset: object) -> bool:
    index_class = type(held(dataset, "coco"))
    return (
        _are_from(dataset, ["get_ann_info"], _COCO_2X)
        and _are_from(dataset, ["_parse_ann_info"], _COCO_2X, "mmdet.datasets.cityscapes")
        and index_class.__module__.startswith(("mmdet.", "pycocotools."))
    )
