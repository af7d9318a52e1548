"""Does the run end as it was planned, and keep the checkpoint that was meant?"""

from __future__ import annotations

from typing import Iterator

from mmguard.config.dialects import COCO_METRICS, Config
from mmguard.config.rules.base import Settings, rule
from mmguard.config.tree import type_name, value_at, walk
from mmguard.findings import Code, Finding, Fix, Severity
from mmguard.report.problems import problem

_ENDLESS = "InfiniteSampler", "MultiSourceSampler", "GroupMultiSourceSampler"


def whole_passes(config: Config) -> dict[str, Config]:
    """Return the dataloaders that a stock loop reads to their end, by split."""
    found: dict[str, Config] = {}
    for split, kind in ("train", "EpochBasedTrainLoop"), ("val", "ValLoop"), ("test", "TestLoop"):
        loop, loader = config.get(f"{split}_cfg"), config.get(f"{split}_dataloader")
        if isinstance(loop, dict) and isinstance(loader, dict):
            is_implied = "type" not in loop and loop.get("by_epoch", split != "train") is True
            if (is_implied or type_name(loop) == kind) and isinstance(loader.get("sampler"), dict):
                found[split] = loader
    return found


def endless_epoch(split: str, sampler: Config, evidence: str) -> Finding:
    key, trains = f"{split}_dataloader.sampler", split == "train"
    return problem(
        Severity.ERROR if split != "test" else Severity.WARNING,
        Code.EPOCH_ENDLESS,
        f"the first {'epoch' if trains else f'pass over the {split} set'} never ends",
        f"{type_name(sampler)} {evidence}, and the loop waits for its end.",
        "No checkpoint is saved by epoch, and validation never starts." if trains else "",
        fix="Use DefaultSampler" + (", or train with IterBasedTrainLoop." if trains else "."),
        fixes=[Fix(changes={key: dict(type="DefaultSampler", shuffle=trains)})],
        splits=(split,),
        settings=(key,),
    )


@rule(Code.EPOCH_ENDLESS)
def endless_samplers(settings: Settings) -> Iterator[Finding]:
    """A loop that counts epochs, or an evaluation, has a sampler that never ends, such as
    `InfiniteSampler`. `mmguard check` finds a sampler of your own by drawing past its length.
    """
    for split, loader in whole_passes(settings.config).items():
        batcher = type_name(loader.get("batch_sampler") or {})  # another may stop by itself
        if type_name(loader["sampler"]) in _ENDLESS and batcher in ("", "AspectRatioBatchSampler"):
            yield endless_epoch(split, loader["sampler"], "draws for ever")


@rule(Code.SAVE_BEST)
def best_checkpoint(settings: Settings) -> Iterator[Finding]:
    """`save_best='auto'` takes the metric's first key. On 3.x with `classwise=True`, that is the AP
    of the first class, and not the mAP.
    """
    path = "default_hooks.checkpoint.save_best"
    metric = next((node for _, node in walk(settings.config.get("val_evaluator"))), {})
    kinds = metric.get("metric", "bbox")
    kind = kinds if isinstance(kinds, str) else next(iter(kinds), "")
    is_classwise = type_name(metric) in COCO_METRICS and metric.get("classwise") is True
    if value_at(settings.config, path) == "auto" and is_classwise and kind in ("bbox", "segm"):
        key = f"{metric.get('prefix') or 'coco'}/{kind}_mAP"
        yield problem(
            Severity.WARNING,
            Code.SAVE_BEST,
            "save_best='auto' keeps the best checkpoint for the first class only",
            "It takes the metric's first key. With classwise=True, that is one class's AP.",
            fix=f"Set save_best={key!r}.",
            fixes=[Fix(changes={path: key})],
            settings=(path,),
        )
