"""What a run's own first batches show at no cost: its inputs, targets, assigners and steps."""

from __future__ import annotations

from functools import partial
from typing import Any, Iterator, Sequence

import torch

from mmguard.boundary import ignoring_errors
from mmguard.check.assigner_watch import AssignerWatch, by_stage
from mmguard.check.input_watch import InputWatch
from mmguard.check.live.split_watch import SplitWatch
from mmguard.check.live.start import LiveCheck
from mmguard.check.live.step_watch import StepWatch
from mmguard.check.rules.assignment import judge_matches
from mmguard.check.rules.boxes import at_priors
from mmguard.check.rules.image_targets import check_mask_files, values_of
from mmguard.check.rules.input_scale import judge_inputs
from mmguard.check.target_reading import SeenTarget, describe_target, has_stock_parts
from mmguard.diagnosis.compiled import before_compiled_code, has_compiled_method
from mmguard.findings import Finding
from mmguard.integrations.mmdet.datasets import parts_of
from mmguard.patches import Patches
from mmguard.targets.image_targets import WHITE, is_jpeg
from mmguard.targets.samples import Sample
from mmguard.training.guard import Guard

_MOST_BATCHES = 10  # in which the model is watched
_READ_BATCHES = 20  # whose targets and gradients are read, which needs no device
_ENOUGH_MASKS = 200  # without a foreground, to say that there is none


class FirstBatches:
    """Call ``before_batch`` and ``after_batch`` until that returns False.

    Attributes:
        splits: Is left with what the training batches were like, for the first validation.
    """

    def __init__(self, check: LiveCheck, guard: Guard, trains: bool) -> None:
        self.check, self._adapter = check, check.project.adapter()
        model = self._adapter.model
        optional = partial(guard.boundary.optional, "watch the inputs", "They are still checked.")
        self.splits = SplitWatch(check.project, optional)
        self._inputs: InputWatch | None = InputWatch(model, optional)
        self._assigners = AssignerWatch(model if trains else torch.nn.Module(), optional)
        self._steps = StepWatch(check.project, guard) if trains else None
        self._patches = guard.patches.scope()
        self._trains, self._batches, self._watches_model = trains, 0, True
        checked = guard.options.checked_iterations
        self._least = min(checked, _MOST_BATCHES) if isinstance(checked, int) else _MOST_BATCHES
        self._began_well: set[str] = set()  # stages that may assign by the predictions
        self._masks: list[SeenTarget] = []

    def before_batch(self, batch: Any) -> None:
        """Compiled code would be compiled again for a watch, so it ends where that begins."""
        self.close()
        if self._trains:
            self._see(self._read(batch))
        if not self._can_watch_model():
            return
        before_compiled_code(self._patches, self.close)
        if self._steps and self._batches:  # the first batch may still make parameters
            self._steps.watch(self._patches)
        if self._watches_model:
            self._assigners.start(self._patches)
            self.splits.watch(self._patches, "train")
            if self._inputs:
                self._inputs.start(self._patches)

    def after_batch(self, is_last: bool) -> bool:
        self.close()
        self._batches += 1
        if self._watches_model:
            self._judge_inputs()
            self._judge_assigners(is_last)
        if self._steps and (self._batches == _READ_BATCHES or is_last):
            steps, self._steps = self._steps, None
            self.check.report(steps.judge(self._batches))
        wants_masks = 0 < len(self._masks) < _ENOUGH_MASKS and self._has_no_foreground()
        if (self._batches < _READ_BATCHES or wants_masks) and not is_last:
            return True
        self.check.report([*self.check.doubtful, *self._judge_masks()])
        return False

    def watch_validation(self, patches: Patches) -> None:
        if self._can_watch_model():
            self.splits.watch(patches, "val")

    def see_validation(self, batch: Any) -> None:
        self.splits.see_validation(self._read(batch))

    def close(self) -> None:
        self._patches.close()

    def _read(self, batch: Any) -> Sequence[Sample]:
        with ignoring_errors():  # an unknown layout, which the batch check reports
            return list(self._adapter.read_batch(batch))
        return ()

    def _see(self, samples: Sequence[Sample]) -> None:
        self.check.see(samples)
        self.splits.see_training(samples)
        for sample in samples:
            mask = sample.semantic_mask
            if mask and mask.values.dtype.kind in "iu":
                seen = describe_target(mask.file or sample.name, mask.values, False)
                self._masks.append(seen._replace(is_jpeg=is_jpeg(mask.file)))

    def _has_no_foreground(self) -> bool:
        return values_of(self._masks) <= {0, WHITE}

    def _judge_masks(self) -> Iterator[Finding]:
        head = self._masks and self.check.project.label_space("train").pixels
        if not head:
            return
        dataset = self.check.project.dataset("train")
        is_stock = has_stock_parts(dataset)  # code of the user's may clean a JPEG
        lost_zero = any(getattr(part, "reduce_zero_label", False) for part in parts_of(dataset))
        masks = [
            mask._replace(is_jpeg=is_stock and mask.is_jpeg, lost_zero=lost_zero)
            for mask in self._masks
        ]
        yield from check_mask_files(masks, head, trains=True)

    def _judge_assigners(self, is_last: bool) -> None:
        """Past the iterations that are checked anyway, it goes on only while there is a doubt."""
        matches = self._assigners.matches()
        if self._batches == 1:
            stages = (item for item in by_stage(matches) if (item.iou == 1).all())
            self._began_well = {item.name for item in stages if not item.lost.any()}
        is_fine = all(item.lost.mean() < 0.25 or "roi" in item.name for item in by_stage(matches))
        least = self._least if is_fine and not self._inputs else _MOST_BATCHES
        if self._batches < least and not is_last:
            return
        self._watches_model = False
        priors = max((item.priors for item in matches), default=0)
        # What such an assigner loses once the weights have moved is no fault of the set-up.
        moved = (item for item in by_stage(matches) if item.name in self._began_well)
        is_setup = all(item.share_lost() < 0.5 for item in moved)
        lost = judge_matches(self.check.project, matches) if matches and is_setup else ()
        self.check.report([*at_priors(self.check.crowded, priors), *lost])

    def _judge_inputs(self) -> None:
        watch, project = self._inputs, self.check.project
        images = watch.images() if watch else []
        if len(images) == 1:  # which may be an odd one
            return
        self._inputs = None
        if watch and images:
            self.check.report(judge_inputs(project, images, watch.gains()))

    def _can_watch_model(self) -> bool:
        modules = list(self._adapter.model.modules())
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        is_compiled = is_scripted or any(map(has_compiled_method, modules))
        return bool(self._adapter.can_rerun) and not is_compiled
