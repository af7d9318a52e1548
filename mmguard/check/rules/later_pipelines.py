"""Measure the pipelines that hooks switch to, in the same way as the first one."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Iterator

from mmguard.check.project import Project
from mmguard.check.rules.augmentation import augmentation
from mmguard.check.rules.input_scale import input_scale
from mmguard.check.rules.splits_agree import image_scales, same_colours, same_object_size
from mmguard.check.runner import Needs, check
from mmguard.config.tree import entries, type_name, value_at, walk
from mmguard.findings import Code, Finding, Fix

# Each with the split that it is called for.
_MEASURES = {
    augmentation: "train",
    input_scale: "train",
    same_colours: "val",
    same_object_size: "val",
}
_SIZES = "scale", "img_scale", "crop_size", "size"
_SKIPPED_BY_YOLOX = "Mosaic", "RandomAffine", "MixUp"


@check("the pipelines that hooks switch to", Needs.SAMPLES, splits=["train"], after=[*_MEASURES])
def switched_pipelines(project: Project, split: str) -> Iterator[Finding]:
    """What the first pipeline already has is not said again."""
    own = f"{project.key_of(split)}.pipeline"
    known = {item.code for item in (project.original or project).findings}
    for hook, path, changes in list(_switches(project)):
        later = project.changed(changes)
        later.cache.update({key: value for key, value in project.cache.items() if "val" in key[1]})
        for measure, judged in _MEASURES.items():
            is_open = measure.code not in known and project.can_use(judged)
            for found in measure.function(later, judged) if is_open else ():
                fixes = [
                    fix._replace(changes={k.replace(own, path): v for k, v in fix.changes.items()})
                    for fix in found.config_fixes
                    if all(key.startswith(own) for key in fix.changes)
                ]
                if found.code is Code.OBJECT_SCALE:
                    fixes = list(_sizes_of_validation(project, path))
                subject = f"once {hook} has switched the pipeline, {found.subject}"
                found = replace(found, subject=subject).with_config_fixes(fixes)
                yield found.at(splits=(split,), settings=(path,))


def _switches(project: Project) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Return each hook's name, its pipeline's key path, and the change that it makes."""
    dataset = project.key_of("train")
    if not isinstance(value_at(project.config, f"{dataset}.pipeline"), list):
        return
    for path, hook in walk(project.config.get("custom_hooks"), "custom_hooks"):
        key = next((key for key in ("switch_pipeline", "new_train_pipeline") if hook.get(key)), "")
        if key:
            yield type_name(hook), f"{path}.{key}", {f"{dataset}.pipeline": hook[key]}
        elif type_name(hook) == "YOLOXModeSwitchHook":
            skipped = list(hook.get("skip_type_keys", _SKIPPED_BY_YOLOX))
            if type_name(project.splits["train"]) == "MultiImageMixDataset":
                yield type_name(hook), f"{dataset}.pipeline", {f"{dataset}.skip_type_keys": skipped}


def _sizes_of_validation(project: Project, path: str) -> Iterator[Fix]:
    steps = entries(value_at(project.config, path), path)
    keys = [place for place, key, value in steps if key in _SIZES and isinstance(value, tuple)]
    for size in image_scales(project.config, project.key_of("val")).values() if keys else ():
        yield Fix("Give that pipeline the image size of the others.", dict.fromkeys(keys, size))
