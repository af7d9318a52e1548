"""How much memory will the metric hold by the end of a validation?"""

from __future__ import annotations

from typing import Iterator

from mmguard.check.project import Project
from mmguard.check.rules.dry_run import run_batch
from mmguard.check.rules.metric import metric_runs
from mmguard.check.runner import Needs, check
from mmguard.findings import Code, Finding, Severity, counted
from mmguard.report.problems import problem

_MUCH = 8e9  # bytes


@check(
    "the {} metric's memory",
    Needs.SAMPLES,
    Code.METRIC_MEMORY,
    splits=["val", "test"],
    after=[metric_runs],
)
def metric_memory(project: Project, split: str) -> Iterator[Finding]:
    """A metric of your own would keep more than 8 GB in its `results` by the end of a validation.
    The figure is projected from the model's predictions for one batch, on MMDetection 3.x. An
    untrained model may predict more or fewer objects than a trained one.
    """
    if project.errors(split) or not project.config.get(project.metric_key(split)):
        return
    key, images = project.metric_key(split), len(project.dataset(split))
    for name, size in project.scorer(split).kept.items():
        each = size / len(run_batch(project, split).given.indices)
        if each * images > _MUCH:
            yield problem(
                Severity.WARNING,
                Code.METRIC_MEMORY,
                f"{name} would keep about {each * images / 1e9:.0f} GB until the validation ends",
                f"It kept {each / 1e6:.1f} MB for each image of one batch, and the {split} set "
                f"has {counted(images, 'image')}.",
                fix="In process(), keep only the numbers that the metric needs. Encode masks as "
                "RLE, as CocoMetric does.",
                splits=(split,),
                settings=(key,),
            )
