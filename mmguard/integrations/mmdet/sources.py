"""Find the datasets in a config, and describe them without building them."""

from __future__ import annotations

import os
from typing import Any, Callable, Iterator, Mapping

from mmguard.config.tree import type_name, walk
from mmguard.data.source import Form, Loading

_FORMS = {"CocoDataset": Form.COCO, "XMLDataset": Form.VOC}
# All that decides what a dataset loads, in either generation.
_LOADING = {"__init__", "load_data_list", "parse_data_info", "_parse_instance_info", "filter_data"}
_LOADING |= {"load_annotations", "get_ann_info", "_parse_ann_info", "_filter_imgs", "ANN_ID_UNIQUE"}
_STOCK = {"mmengine", "mmcv", "mmdet", "mmdet3d", "mmyolo", "mmrotate"}
_ALIKE = {"VOCDataset", "BatchShapePolicyDataset"}  # stock classes that add only other things


def leaves(settings: object, path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Return each dataset below the wrappers, in the order in which the built ones come."""
    if isinstance(settings, (list, tuple)):
        for index, part in enumerate(settings):
            yield from leaves(part, f"{path}[{index}]")
    elif not isinstance(settings, Mapping):
        return
    elif settings.get("dataset") or settings.get("datasets"):
        key = "dataset" if settings.get("dataset") else "datasets"
        yield from leaves(settings[key], f"{path}.{key}")
    elif isinstance(settings.get("ann_file"), (list, tuple)):  # 2.x concatenates these
        for index, file in enumerate(settings["ann_file"]):
            root = settings.get("img_prefix")
            root = root[index % len(root)] if root and isinstance(root, (list, tuple)) else root
            yield f"{path} (file {index + 1})", {**settings, "ann_file": file, "img_prefix": root}
    else:
        yield path, dict(settings)


def form_of(kind: object, ann_file: str, loading: Loading) -> Form:
    """A file is read directly only if the class is known to read it in the stock way."""
    if not (ann_file and loading.local):
        return Form.OTHER
    for base in getattr(kind, "__mro__", ()):
        if is_stock(base) and base.__name__ in _FORMS:
            return _FORMS[base.__name__]
        if _LOADING & set(vars(base)) and not (is_stock(base) and base.__name__ in _ALIKE):
            break
    return Form.OTHER


def is_stock(code: object) -> bool:
    """Return whether a class or a function ships with MMDetection or a relative."""
    return (getattr(code, "__module__", None) or "").partition(".")[0] in _STOCK


def under(settings: Mapping[str, Any], path: object) -> str:
    return os.path.join(str(settings.get("data_root") or ""), str(path or ""))


def ann_file_of(settings: Mapping[str, Any]) -> str:
    return under(settings, settings["ann_file"]) if settings.get("ann_file") else ""


def voc_roots(root: str, settings: Mapping[str, Any]) -> dict[str, str]:
    return {
        "image_root": os.path.join(root, settings.get("img_subdir", "JPEGImages")),
        "xml_root": os.path.join(root, settings.get("ann_subdir", "Annotations")),
    }


def loading_of(settings: Mapping[str, Any]) -> Loading:
    nodes = [node for _, node in walk(settings)]
    steps = {type_name(node): node for node in reversed(nodes)}
    stores = (node.get("backend_args") or node.get("file_client_args") or {} for node in nodes)
    image = steps.get("LoadImageFromFile", {})
    decoder = image.get("imdecode_backend", "cv2") if image else ""
    return Loading(
        decoder if decoder in ("cv2", "pillow") else "",
        image.get("color_type", "color"),
        steps["LoadPointsFromFile"].get("load_dim", 6) if "LoadPointsFromFile" in steps else 0,
        bool(steps.get("LoadAnnotations", {}).get("with_mask")),
        "://" not in ann_file_of(settings)
        and all(store.get("backend", "local") in ("local", "disk") for store in stores),
    )


def live_pipeline(dataset: object) -> list[dict[str, Any]]:
    """Return a built dataset's transforms as far as ``loading_of`` reads them."""
    keys = "with_mask", "backend_args", "file_client_args"
    return [
        {"type": type(step), **{key: getattr(step, key, None) for key in keys}}
        for step in getattr(getattr(dataset, "pipeline", None), "transforms", ())
    ]


def as_names(classes: Any, read: Callable[[str], list[str]]) -> tuple[str, ...] | str:
    """A string is the name of a file to ``read``, or else a mistake."""
    if isinstance(classes, str):
        return tuple(read(classes)) if os.path.isfile(classes) else classes
    return tuple(map(str, () if classes is None else classes))


def stray_classes(settings: Mapping[str, Any], config: Mapping[str, Any]) -> str:
    """Name a class list that the user has written where the dataset does not look."""
    for key in ("classes", "CLASSES", "metainfo", "METAINFO"):
        if settings.get(key):
            keys = list(settings[key]) if isinstance(settings[key], Mapping) else ()
            return f"Its {key}" + (f", with the key {keys[0]!r}," if keys else "")
    found = (key for key in ("metainfo", "classes", "class_name", "CLASSES") if config.get(key))
    return next((f"The config's variable {key}" for key in found), "")
