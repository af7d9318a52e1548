"""Watch a validation or test loop. Nothing is skipped there, as that would falsify the metric."""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, Callable, ContextManager, Iterator, Mapping, Sequence

import torch

from mmguard.boundary import is_own
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.checker import OpError
from mmguard.diagnosis.compiled import has_compiled_method
from mmguard.diagnosis.diagnoser import Diagnoser
from mmguard.diagnosis.history import HistoryPoint
from mmguard.diagnosis.nonfinite import check_state
from mmguard.diagnosis.recorder import IncidentRecorder
from mmguard.distributed.heartbeat import EVALUATING
from mmguard.findings import Action, Code, Finding, GuardError, Location, Position, counted, quote
from mmguard.targets.labels import LabelSpace
from mmguard.training import predictions
from mmguard.training.buffers import Buffers
from mmguard.training.guard import Guard
from mmguard.training.memory import MemoryMonitor
from mmguard.training.policy import Policy
from mmguard.training.predictions import ClassList, Prediction
from mmguard.training.reporter import Reporter
from mmguard.training.weight_loading import LoadTracker

WATCHING = "check all of an evaluation", "The metric is unaffected."
_RESTART = "Evaluate an earlier checkpoint. Training diverged before this one was saved."


class Evaluation:
    """``run`` encloses the loop. Within it, the integration calls ``check_weights``, and for each
    batch ``before_batch``, ``predict`` and ``after_batch``.

    Args:
        heads: Their raw outputs are looked at too, as a score threshold silently removes NaN.
    """

    def __init__(
        self,
        guard: Guard,
        adapter: ModelAdapter,
        heads: Mapping[str, torch.nn.Module],
        classes: ClassList,
        position: Position,
    ) -> None:
        log = guard.reporter.log.for_another_loop()
        options, boundary = guard.options, guard.boundary
        space = LabelSpace(names=tuple(classes.names))
        self.patches = guard.patches.scope()
        self._guard = guard
        self._model = adapter.model
        self._excluded = guard.run.integration.excluded_buffers if guard.run else ()
        self._heads = heads
        self._classes = classes
        self._policy = Policy(options.on_fault)
        self._reporter = Reporter(log, position)
        self._diagnoser = Diagnoser(adapter, options, log, boundary)
        self._recorder = IncidentRecorder(self._diagnoser, space)
        self._position = position
        self._files: Sequence[str | None] = ()
        self._peaks: list[tuple[str, torch.Tensor]] = []
        self._images = self._nonfinite_images = 0
        self._label_told = False
        self._doubts: list[Finding] = []
        self._spoiled: Finding | None = None
        self._lacks_most: Finding | None = None
        guard.start_evaluation(adapter, position.loop)

    def run(self, loop: Callable[[], Any]) -> Any:
        training = self._guard.run
        self._guard.reporter.position = self._position
        with training.status.phase(EVALUATING) if training else nullcontext():
            try:
                with self.patches:
                    with self._optional():
                        self._watch_heads()
                    result = loop()
            except Exception as error:
                if not is_own(error):
                    with self._optional():
                        self._describe(error)
                raise
        with self._optional():
            self._conclude()
        return result

    def check_weights(self, loaded: LoadTracker | None) -> None:
        """``loaded`` is given if the weights are a checkpoint's, with no training since."""
        with self._optional():
            model = self._model
            weights = {"weights": dict([*model.named_parameters(), *model.named_buffers()])}
            subject, exempt = (
                "weights that are not finite",
                Buffers(model, self._excluded).users_own(),
            )
            # This stops the run only once NaN comes out: prediction may not use those weights.
            self._spoiled = check_state(weights, subject, _RESTART, exempt)
            if loaded:
                self._check_loaded(loaded)

    def before_batch(self, batch: Any, read_files: Callable[[Any], Sequence[str | None]]) -> None:
        self._position = self._position._replace(iteration=self._position.iteration + 1)
        self._reporter.position, self._files, self._peaks = self._position, (), []
        with self._optional():
            self._files = read_files(batch)
            self._diagnoser.before_step(self._position, batch)
            self._diagnoser.before_forward(batch)

    def predict(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call the model, in the first batches under the operation checker."""
        checker = None
        with self._optional():
            checker = self._diagnoser.new_checker()
        with checker or nullcontext():
            return stock(*args, **kwargs)

    def after_batch(self, read_predictions: Callable[[], Sequence[Prediction]]) -> None:
        with self._optional():
            point = HistoryPoint(self._position.iteration, None, None, None)
            self._diagnoser.end_step(point, passed=True)
            for finding in self._findings(read_predictions()):
                if self._spoiled and finding.code is Code.PREDICTION_NONFINITE:
                    self._reporter.stop(self._spoiled)
                stop = self._policy.stop_for(finding)
                if stop:
                    self._reporter.stop(stop)
                self._reporter.report(finding)
        self._files = ()

    def note_good_score(self) -> None:
        """A model cannot score without most of its weights, so they were loaded another way."""
        self._doubts = [doubt for doubt in self._doubts if doubt is not self._lacks_most]

    def _watch_heads(self) -> None:
        """Leave out those within compiled code, which would be compiled again for the watch."""
        compiled = (name for name, m in self._model.named_modules() if has_compiled_method(m))
        prefixes = tuple(f"{name}." if name else "" for name in compiled)
        for name, head in self._heads.items():
            if not name.startswith(prefixes):
                self.patches.wrap(head, "forward", self._head_watcher(name))

    def _check_loaded(self, loaded: LoadTracker) -> None:
        """Stop when a head predicts with a layer that is still random. The rest is only a doubt."""
        shapes, missing = loaded.wrong_shapes(), list(loaded.missing())
        if shapes:
            self._doubts.append(predictions.wrong_shapes(shapes, in_use=False))
        if missing:
            self._doubts.append(predictions.not_loaded(missing, in_use=False))
            if len(missing) > loaded.total / 2:
                self._lacks_most = self._doubts[-1]
        if not self._doubts:
            return
        in_heads = {layer for head in self._heads.values() for layer in head.modules()}
        for name, layer in self._model.named_modules():
            if layer in in_heads and loaded.is_still_random(layer):
                if f"{name}.weight" in shapes:
                    self._refuse(layer, loaded, predictions.wrong_shapes(shapes, in_use=True))
                else:
                    self._refuse(layer, loaded, predictions.not_loaded(missing, in_use=True))

    def _refuse(self, layer: torch.nn.Module, loaded: LoadTracker, finding: Finding) -> None:
        def forward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            with self._optional():
                if loaded.is_still_random(layer):  # a later hook may load it
                    self._reporter.stop(finding)
            return stock(*args, **kwargs)

        self.patches.wrap(layer, "forward", forward)

    def _describe(self, error: Exception) -> None:
        """Stop with the diagnosis of a bad index. Add the batch's files to any other error."""
        files = tuple(filter(None, self._files))
        try:
            if isinstance(error, OpError):
                finding = replace(error.finding, action=Action.STOP).at(batch=files)
                finding = self._diagnoser.examine(finding, last=True) or finding
                self._reporter.stop(self._recorder.reserve(finding, last=True, weights=True))
            elif self._files and not isinstance(error, GuardError):
                subject = f"the loop raised {type(error).__name__}"
                hint = MemoryMonitor(self._model).hint(error)
                details = (quote(error), *hint)
                finding = Finding(
                    Code.STEP_ERROR, Action.NONE, subject, details, location=Location(batch=files)
                )
                self._reporter.report(self._recorder.reserve_error(error, finding))
        finally:
            self._recorder.flush()

    def _conclude(self) -> None:
        """Say, next to the metric, what it has to be read with."""
        log = self._reporter.log
        if self._spoiled:
            details = (*self._spoiled.details, "No NaN was seen in the predictions.")
            self._doubts.append(replace(self._spoiled, action=Action.NONE, details=details))
        for doubt in self._doubts:
            self._reporter.report(doubt)
        if self._nonfinite_images:
            share = f"{self._nonfinite_images:,} of {counted(self._images, 'image')}"
            log.warn(
                f"mmguard: the prediction was not finite for {share}. Such images still count in "
                "the metric, with whatever detections are left."
            )
        log.relay(self._position)

    def _optional(self) -> ContextManager[None]:
        return self._guard.boundary.optional(*WATCHING)

    def _findings(self, batch: Sequence[Prediction]) -> Iterator[Finding]:
        self._images += len(batch)
        limit = min(self._classes.known, len(self._classes.names)) or None
        numbers = [part for prediction in batch for part in prediction.numbers]
        peaks = [peak.float().reshape(-1) for _, peak in self._peaks]
        valid = _all_finite(numbers) and not (peaks and torch.cat(peaks).isnan().any())  # host sync
        for index, prediction in enumerate(batch):
            file = self._files[index] if index < len(self._files) else None
            name, files = file or f"image {index} of the batch", [file] if file else []
            where = None if valid else self._origin(index, prediction, len(batch))
            if where:
                self._nonfinite_images += 1
                yield predictions.nonfinite_prediction(name, files, where)
            label = max(prediction.labels.tolist(), default=0)  # host sync
            if limit and label >= limit and not self._label_told:
                self._label_told = True
                yield predictions.unknown_label(name, files, int(label), self._classes)

    def _origin(self, index: int, prediction: Prediction, size: int) -> str | None:
        hit = [(name, peak) for name, peak in self._peaks if peak.isnan().any()]
        per_image = [(name, peak) for name, peak in hit if peak.shape == (size,)]
        name = next((name for name, peak in per_image if peak[index].isnan()), None)
        if name:
            return f"NaN came out of {name}."
        if not _all_finite(prediction.numbers):
            return "Its boxes or scores hold NaN or infinity."
        if hit and not per_image:
            doubt = ", for this image or another of its batch" if size > 1 else ""
            return f"NaN came out of {hit[0][0]}{doubt}."
        return None

    def _head_watcher(self, name: str) -> Callable[..., Any]:
        def forward(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            outputs = stock(*args, **kwargs)
            with self._optional():
                self._peaks += [(name, peak) for peak in _peaks(outputs, depth=0)]
            return outputs

        return forward


def _peaks(outputs: Any, depth: int) -> Iterator[torch.Tensor]:
    """Return maxima, which are NaN if a value is. Infinities may be masks, and are let be.

    A list of feature maps gives one for each image. Elsewhere the first axis may be anything.
    """
    if isinstance(outputs, (list, tuple)):
        for item in outputs:
            yield from _peaks(item, depth + isinstance(outputs, list))
    elif isinstance(outputs, torch.Tensor) and _is_plain(outputs):
        values = outputs.detach()
        yield values.amax((1, 2, 3)) if depth and values.dim() == 4 else values.max()


def _is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.layout == torch.strided and tensor.numel() > 0


def _all_finite(tensors: Sequence[torch.Tensor]) -> bool:
    flat = [tensor.float().reshape(-1) for tensor in tensors]
    return not flat or bool(torch.cat(flat).isfinite().all())  # host sync
