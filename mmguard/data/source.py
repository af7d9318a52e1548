"""One dataset, below all its wrappers, as plain values."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple, Sequence


class Form(Enum):
    COCO = "COCO JSON"
    VOC = "VOC XML"
    OTHER = "known only to its loader"


class Filters(NamedTuple):
    """What the loader is told to leave out."""

    empty: bool = False  # images without an annotation of a listed class
    image_side: float = 0
    box_side: float = 0
    indices: int | Sequence[int] | None = None


class Loading(NamedTuple):
    """How the pipeline reads a sample's files."""

    decoder: str = ""  # "cv2" or "pillow"; empty if it has a loader of its own
    mode: str = "color"  # its color_type
    point_columns: int = 0
    masks: bool = False
    local: bool = True

    @property
    def rotates(self) -> bool:
        return self.mode in ("color", "grayscale")


class Metric(NamedTuple):
    """What scores an evaluated dataset."""

    indexed: bool = False  # whether it looks each predicted label up, and so fails on a spare one
    coco: bool = False  # whether pycocotools scores against the annotation file
    masks: bool = False
    ann_file: str = ""  # if it has a setting of its own for that
    setting: str = ""
    classwise: bool = False


@dataclass(frozen=True)
class Source:
    """Paths are complete: ``data_root`` is in them.

    Attributes:
        split: "train", "val" or "test".
        setting: Its key path in the config.
        ann_file: For VOC, the list of names. The XML files are in ``xml_root``.
        classes: The list that reaches it. A string stands for a list that is none.
        things: How many of those have boxes, where the others are stuff.
        class_option: How this generation gives a class list, with ``{}`` for the list.
        class_key: The same as a key path, below ``key_path``.
        size_keys: Those of the least size of an image and of a box, where a setting has them.
        default_classes: Whether the config gives none, so that they are those of ``kind``.
        stray_classes: A setting that looks like a class list, but has no effect.
    """

    split: str
    setting: str
    kind: str
    form: Form
    ann_file: str
    classes: tuple[str, ...] | str
    image_root: str = ""
    xml_root: str = ""
    things: int = 0
    class_option: str = "metainfo=dict(classes={})"
    class_key: str = "metainfo.classes"
    size_keys: tuple[str, str] = ("filter_cfg.min_size", "filter_cfg.bbox_min_size")
    root_option: str = "data_prefix"
    default_classes: bool = False
    stray_classes: str = ""
    filters: Filters = Filters()  # noqa: RUF009
    loading: Loading = Loading()  # noqa: RUF009
    metric: Metric = Metric()  # noqa: RUF009

    @property
    def trains(self) -> bool:
        return self.split == "train"

    @property
    def key_path(self) -> str:
        """``setting`` without the number of the file, where one dataset lists several."""
        return self.setting.partition(" (")[0]

    @property
    def names(self) -> tuple[str, ...]:
        return (self.classes,) if isinstance(self.classes, str) else self.classes

    @property
    def title(self) -> str:
        return self.ann_file or self.setting
