"""Which experiments ``mmguard check`` runs, in which order, and what keeps one from running."""

from __future__ import annotations

from functools import partial
from typing import Collection, Iterator

from mmguard.check.data_stage import DataStage
from mmguard.check.project import Rehearsal, Skipped
from mmguard.check.rules.assigners import check_assignment
from mmguard.check.rules.augmentation import check_augmentation
from mmguard.check.rules.boxes import at_priors
from mmguard.check.rules.ceiling import check_ceiling
from mmguard.check.rules.checkpoints import check_weights, configured_inits
from mmguard.check.rules.dry_run import check_later_pipeline, dry_run
from mmguard.check.rules.network_input import check_input_scale, check_splits_agree
from mmguard.check.rules.stepping import check_building, check_schedule
from mmguard.check.rules.target_reading import check_image_targets
from mmguard.check.runner import Job
from mmguard.findings import Code, Finding, Severity

# Errors that leave the data and the model usable.
_APART = {Code.HOOK_OPTION, Code.METRIC_FILE}
_OF_THE_METRIC = {Code.METRIC_FILE, Code.METRIC_ERROR}


def run_experiments(job: Job, data: DataStage) -> None:
    rehearsal, review = job.rehearsal, job.review
    errors = [item for item in job.errors("", *rehearsal.splits) if item.code not in _APART]
    blocked = {split for item in errors for split in item.location.splits or data.splits}
    splits = [split for split in data.splits if split not in blocked]
    if job.quick and not _loads_weights(rehearsal):
        rehearsal.give("adapter", Skipped("--quick builds no model without weights to load"))
    elif not job.perform("the model", _build_model):
        rehearsal.give("adapter", Skipped("the model was not built"))
    job.perform("the weights", check_weights)
    rehearsal.load_weights = check_weights
    if "train" in splits and not rehearsal.checkpoint:
        job.perform("the schedule", partial(check_schedule, samples=data.training_samples))
    if job.quick:
        rehearsal.steps.append("With --quick, no image was opened and no batch was run.")
        return
    for split in list(splits):
        before = job.errors(split)
        job.perform(f"the {split} masks and labels", partial(check_image_targets, split=split))
        if job.errors(split) != before:
            splits.remove(split)
    known = {file for item in review.problems for file in item.location.files}
    for split in data.splits:
        if split not in splits:
            review.skip(f"a {split} batch", "the errors come first")
        elif split == "train":
            _train(job, known)
        else:
            _evaluate(job, split, known, splits)
    review.problems = at_priors(review.problems, rehearsal.once("priors", int))


def _train(job: Job, known: Collection[str]) -> None:
    runs = job.perform("a train batch", partial(dry_run, split="train", known=known))
    job.perform("the optimizer and the hooks", check_building)
    job.perform("the augmentation", check_augmentation)
    job.perform("the network's input", partial(check_input_scale, split="train"))
    if runs:
        job.perform("the last epochs' pipeline", check_later_pipeline)
        job.perform("which boxes reach the loss", check_assignment)
    else:
        job.review.skip("which boxes reach the loss", "no train batch has run")


def _evaluate(job: Job, split: str, known: Collection[str], usable: list[str]) -> None:
    review = job.review
    # The experiment settles a doubt about a metric that reads another file.
    doubts = [
        p for p in review.problems if p.code is Code.METRIC_FILE and split in p.location.splits
    ]
    runs = job.perform(f"a {split} batch", partial(dry_run, split=split, known=known))
    if all(item.severity is not Severity.ERROR for item in doubts):
        review.problems = [item for item in review.problems if item not in doubts]
        is_scored = job.perform(f"the best {split} score", partial(check_ceiling, split=split))
        if runs and not any(item.code in _OF_THE_METRIC for item in job.errors(split)):
            job.perform(
                f"the {split} metric", partial(dry_run, split=split, known=known, scores=True)
            )
        if not (is_scored or any(item.code in _OF_THE_METRIC for item in job.errors(split))):
            review.add(doubts)
    if "train" in usable:
        job.perform(f"{split} against train", partial(check_splits_agree, split=split))
    elif split == usable[0]:
        job.perform("the network's input", partial(check_input_scale, split=split))


def _build_model(rehearsal: Rehearsal) -> Iterator[Finding]:
    rehearsal.adapter()
    yield from ()


def _loads_weights(rehearsal: Rehearsal) -> bool:
    start = rehearsal.setup.starting_weights(rehearsal.config)
    files = [item.file for item in (start, *configured_inits(rehearsal.model)) if item]
    return bool(rehearsal.checkpoint) or any("://" not in file for file in files)
