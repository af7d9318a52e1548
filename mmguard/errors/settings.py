"""What a log says of its run: the versions, and the settings in its config.

They are searched for as text, as a pasted config may be cut short, or be in YAML.
"""

from __future__ import annotations

import re

from mmguard.findings import listing

_PACKAGES = {
    "MMDetection3D": r"(?:MMDetection3D|mmdet3d)",
    "MMDetection": r"(?:MMDetection|mmdet)",
    "Detectron2": r"[dD]etectron2",
    "MMEngine": r"(?:MMEngine|mmengine)",
    "MMCV": r"(?:MMCV|mmcv(?:-full)?)",
    "torch": r"(?:PyTorch|\btorch)",
}
_RELEASE = r"(\d{1,2}\.\d{1,2}(?:\.\d{1,2})?(?:rc\d)?)"
_VERSION = rf"(?: Version)?(?::? +|:|==)v?{_RELEASE}"
_IN_PATH = rf"(?:_full|ection)?-{_RELEASE}[^/\\\s]{{0,60}}[/\\]"  # an egg, or an unpacked release
_NUMBER = r"(\d{1,9}\.?\d{0,20}(?:e-?\d\d?)?)"
_CLASSES = re.compile(
    r"\b(?:classes|CLASSES|class_names)['\"]? ?[=:] ?[(\[]"
    r"((?:\s*(?:'[^'\n]*'|\"[^\"\n]*\"),?)+)\s*[)\]]"
)
_BATCH_SIZES = (
    r"train_dataloader ?= ?dict\((?:(?!_dataloader).){0,500}?\bbatch_size=(\d{1,6})",
    r"(?:samples|imgs)_per_gpu['\"]? ?[=:] ?(\d{1,6})",
)
_PROCESSES = (
    r"GPU number: (\d{1,5})",
    r"World size: (\d{1,5})",
    r"--nproc[_-]per[_-]node[= ](\d{1,5})",
    r"dist_train\.sh +\S{1,300} +(\d{1,5})\b",
)
_MIXED_PRECISION = (
    r"AmpOptimWrapper|Fp16OptimizerHook|fp16 ?= ?dict\(|AMP:\s+ENABLED: [tT]rue|--amp\b"
)
_LEARNING_RATES = (
    rf"optimizer ?= ?dict\([^=]{{0,9}}(?:=[^=]{{0,40}}){{0,6}}?\blr={_NUMBER}",
    rf"BASE_LR: {_NUMBER}",
)
_BLOCKING = r"CUDA_LAUNCH_BLOCKING=1 +(?:\w+=\S+ +){0,5}(?:python|bash|torchrun|mim|\./)"
_MISMATCH = (
    r"size mismatch for ([\w.]{0,200}(?:cls|class|logits)[\w.]{0,200}): copying a param with shape "
    r"torch\.Size\(\[(\d{1,9})[^)]{0,50}\) from checkpoint, the shape in current model is "
    r"torch\.Size\(\[(\d{1,9})"
)


class Settings:
    """Whatever the text does not show is None, empty or False.

    Attributes:
        num_classes: Each value that the config has.
        class_count: The length of the first class list.
        default_names: It uses CocoDataset, and gives it no class list.
        batch_size: On each GPU.
        mismatch: A classifier that did not load: its name, and its outputs in the checkpoint and in
            the model.
        blocking: The command had CUDA_LAUNCH_BLOCKING=1.
        eval_period: The iterations between two validations of Detectron2.
        has_test_set: Detectron2's full config names a dataset to validate on.
        scales_lr: The framework scales the learning rate to the batch size.
        no_box_weight: The config gives the box loss a weight of 0.
        switch_epoch: The last epoch of TOOD's first assigner. The loss changes after it.
    """

    def __init__(self, text: str = "") -> None:
        def first(*patterns: str) -> str | None:
            matches = (re.search(pattern, text, re.DOTALL) for pattern in patterns)
            return next((match[1] for match in matches if match), None)

        def whole(*patterns: str) -> int | None:
            digits = first(*patterns)
            return int(digits) if digits else None

        def has(pattern: str) -> bool:
            return bool(re.search(pattern, text))

        versions = {name: first(one + _VERSION, one + _IN_PATH) for name, one in _PACKAGES.items()}
        used = _without_unused_variables(text)
        counts = re.findall(r"\b(?:num_classes|n_classes)['\"]? ?[=:] ?(\d{1,6})", used)
        is_coco = bool(re.search(r"['\"]CocoDataset['\"]", used))
        names, python = _CLASSES.search(text), re.search(r"\bPython:? +(\d)\.(\d{1,2})\.", text)
        total, lr = whole(r"IMS_PER_BATCH: (\d{1,6})"), first(*_LEARNING_RATES)
        self.text = text
        self.versions = {name: version for name, version in versions.items() if version}
        self.python = (int(python[1]), int(python[2])) if python else None
        self.model = _model_type(text) or first(r"META_ARCHITECTURE: ['\"]?(\w{1,50})")
        self.num_classes = tuple(dict.fromkeys(map(int, counts)))
        self.class_count = len(re.findall(r"'[^']*'|\"[^\"]*\"", names[1])) if names else None
        self.default_names = is_coco and not has(r"\bclasses ?=|metainfo")
        self.gpus = whole(*_PROCESSES) or _gpus_of_mmcv(text)
        self.batch_size = whole(*_BATCH_SIZES) or (total and total // (self.gpus or 1))
        self.optimizer = first(r"type=['\"](SGD|AdamW?)['\"]")
        self.lr = float(lr) if lr else None
        self.mixed_precision = has(_MIXED_PRECISION)
        self.loads_weights = has(r"[lL]oads? (?:checkpoint|model) (?:from|by)")
        self.mismatch = re.search(_MISMATCH, text)
        self.blocking = has(_BLOCKING)
        self.max_epochs = whole(r"max: (\d{1,6}) epochs", r"\b(?:max|total)_epochs ?= ?(\d{1,6})")
        self.max_iters = whole(r"max: (\d{1,9}) iters", r"\b(?:max_iters ?= ?|MAX_ITER: )(\d{1,9})")
        self.eval_period = whole(r"EVAL_PERIOD: (\d{1,9})")
        self.has_test_set = has(r"PROPOSAL_FILES_TRAIN: \S+\s+TEST:\s+(?:- |\(')")
        self.scales_lr = has(r"auto_scale_lr ?= ?dict\([^()]{0,50}enable=True|--auto-scale-lr")
        self.no_box_weight = has(r"loss_bbox=dict\([^()]{0,200}loss_weight=0(?:\.0*)?\s*[,)]")
        self.switch_epoch = whole(r"initial_epoch=(\d{1,6})")

    def version(self, package: str) -> tuple[int, ...]:
        """Return the major and minor numbers, or () if they are not known."""
        return tuple(map(int, re.findall(r"\d+", self.versions.get(package, ""))[:2]))

    def __str__(self) -> str:
        parts = [self.model] if self.model else []
        if self.num_classes:
            parts.append(f"num_classes {listing(self.num_classes)}")
        if self.batch_size:
            gpus = f" x {self.gpus} GPUs" if (self.gpus or 1) > 1 else ""
            parts.append(f"batch size {self.batch_size}{gpus}")
        if self.lr:
            parts.append(f"learning rate {self.lr:g}")
        if self.mixed_precision:
            parts.append("mixed precision")
        versions = [f"{name} {version}" for name, version in self.versions.items()]
        return "; ".join(", ".join(group) for group in (versions, parts) if group)


def _without_unused_variables(text: str) -> str:
    """A printed config keeps the variables of its base, though no setting refers to them."""
    for name in ("dataset_type", "num_classes"):
        if _model_type(text) and not re.search(rf"[=:] ?{name}\b", text):
            text = re.sub(rf"(?m)^{name} = [^\s,]+$", "", text)
    return text


def _gpus_of_mmcv(text: str) -> int | None:
    """Many versions print gpu_ids before the launcher sets it. Then count the visible GPUs."""
    ids = re.search(r"gpu_ids ?= ?(?:range\(0, (\d{1,5})\)|\[[\d, ]{1,200}\])", text)
    count = ids and (int(ids[1]) if ids[1] else ids[0].count(",") + 1)
    if "Distributed training: False" in text:
        return count or 1
    if "Distributed training: True" not in text or (count or 0) > 1:
        return count
    rows = re.findall(r"\bGPU (\d[\d,]{0,200}): ", text)
    return len({gpu for row in rows for gpu in row.split(",")}) or None


def _model_type(text: str) -> str | None:
    """Find the model's own type among its parts' types. MMEngine prints it last."""
    model = re.search(r"\bmodel ?= ?dict\(", text)
    if not model:
        return None
    depth = 0
    for token in re.finditer(r"[()]|\btype=['\"]([\w.]{1,50})", text[model.end() :]):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth < 0 or (depth == 0 and token[1]):
            return token[1]
    return None
