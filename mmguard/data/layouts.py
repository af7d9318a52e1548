"""Recognise data as labelling tools leave it: in another format, or in other folders."""

from __future__ import annotations

import re
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Sequence

from mmguard.data.source import Form, Source
from mmguard.findings import Code, Finding, Fix, Severity, listing
from mmguard.report.problems import problem

_HEAD, _FILES = 4096, 50  # bytes of a file, and files of a folder
_CONVERT = "Convert them to COCO with tools/dataset_converters/{}2coco.py of MMYOLO."
_YOLO = rb"\A\W*\d+( +[01](\.\d+)?){4,}\s"
# How a format begins, and what to do if a dataset of another form is given it.
_FORMATS = {
    Form.COCO.value: (rb'(?s)\A\W*\{.*"(images|categories)"\s*:', "Use CocoDataset."),
    "YOLO text": (_YOLO, _CONVERT.format("yolo")),
    "labelme JSON": (rb'(?s)\A\W*\{.*"shapes"\s*:\s*\[', _CONVERT.format("labelme")),
    Form.VOC.value: (rb"<annotation[\s>]", "Use XMLDataset, with a list of names as ann_file."),
}


def other_format(source: Source) -> Finding | None:
    """For an ``ann_file`` that could not be read. It may be a folder with a file for each image."""
    path = Path(source.ann_file)
    with suppress(OSError):
        is_folder = path.is_dir()
        for file in filter(Path.is_file, islice(path.iterdir(), _FILES) if is_folder else [path]):
            with file.open("rb") as stream:
                head = stream.read(_HEAD)
            name = next((n for n, (start, _) in _FORMATS.items() if re.search(start, head)), "")
            if name == source.form.value:
                return None
            if name:
                return problem(
                    Severity.ERROR,
                    Code.FILE_UNREADABLE,
                    f"{source.ann_file} holds annotations in {name}",
                    f"{source.kind} reads only {source.form.value}.",
                    fix=_FORMATS[name][1],
                    settings=(source.setting,),
                    files=(source.ann_file,),
                )
    return None


def other_folders(source: Source, stems: Sequence[str]) -> Finding | None:
    """Look beside the folders of a VOC dataset for the files that are not in them."""
    wanted = {"ann_subdir": (Path(source.xml_root), "xml")}
    if source.loading.decoder:
        wanted["img_subdir"] = Path(source.image_root), "jpg"
    root, found = Path(source.xml_root).parent, {}
    with suppress(OSError, ValueError):
        for key, (folder, ending) in wanted.items():
            names = [f"{stem}.{ending}" for stem in stems[:_FILES]]
            places = [folder, *sorted(islice(root.iterdir(), _FILES)), root]
            place = next((p for p in places if any((p / n).is_file() for n in names)), folder)
            if place != folder:
                found[key] = place
    if not found:
        return None
    changes = {f"{source.key_path}.{k}": str(place.relative_to(root)) for k, place in found.items()}
    return problem(
        Severity.ERROR,
        Code.FILE_UNREADABLE,
        f"the dataset's files are in {listing(dict.fromkeys(found.values()))}",
        f"The loader looks in {listing(wanted[key][0] for key in found)}.",
        fix=f"Set {listing(found)}.",
        fixes=[Fix(changes=changes)],
        settings=(source.setting,),
    )
