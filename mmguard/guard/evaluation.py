"""Watch a validation or test loop. Nothing is skipped there, as that would falsify the metric."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Callable, Iterator, NoReturn, Sequence

import torch

from mmguard.checks import predictions
from mmguard.checks.common_cause import Progress
from mmguard.checks.numbers import check_state
from mmguard.checks.predictions import ClassList, Prediction
from mmguard.diagnose.checker import OpError
from mmguard.diagnose.history import Point
from mmguard.findings import Action, Code, Finding, GuardError, Position, as_stop, counted, trouble
from mmguard.guard.buffers import Buffers
from mmguard.guard.inquiry import Inquiry
from mmguard.guard.loading import LoadWatch
from mmguard.guard.memory import MemoryWatch
from mmguard.guard.options import Options
from mmguard.patches import Patches, around
from mmguard.report.journal import Journal
from mmguard.report.text import render

_NO_TRAINING = Progress(ever_stepped=False, rate=None, sound_checkpoint=None)
_RESTART = "Evaluate an earlier checkpoint. Training has diverged before this one."


class Evaluation:
    """Encloses the loop. The host calls ``check_weights``, then ``open`` and ``check`` per batch.

    The heads' raw outputs are looked at too, since a score threshold silently removes every NaN.
    """

    def __init__(
        self,
        inquiry: Inquiry,
        options: Options,
        classes: ClassList,
        journal: Journal,
        position: Position,
    ) -> None:
        model = self._model = inquiry.host.model
        self._inquiry = inquiry
        self._checking = ExitStack()
        self._options = options
        self._classes = classes
        self._journal = journal
        self._position = position
        self._files: Sequence[str | None] = ()
        self._peaks: list[tuple[str, torch.Tensor]] = []
        self._images = self._spoilt = 0
        self._label_told = False
        self._doubt: Finding | None = None
        self._heads = {n: m for n, m in model.named_modules() if _is_head(m)}
        self._patches = Patches(
            around(head, "forward", partial(self._watch_head, name))
            for name, head in self._heads.items()
        )

    def __enter__(self) -> None:
        self._patches.apply()

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._checking.close()
        self._patches.remove_all()
        files = tuple(filter(None, self._files))
        if error is None:
            self._conclude()
        elif isinstance(error, OpError):
            finding = replace(error.finding, action=Action.STOP, batch=files)
            finding = self._inquiry.examine(finding, _NO_TRAINING, last=True) or finding
            self._stop(self._inquiry.file(finding, self._position, _NO_TRAINING, True, True))
        elif isinstance(error, Exception) and not isinstance(error, GuardError) and self._files:
            subject = f"the loop raised {type(error).__name__}"
            hint = MemoryWatch(self._model).hint(error)
            finding = Finding(Code.STEP_ERROR, Action.NONE, subject, hint, batch=files)
            self._report(self._inquiry.examine_error(error, finding, self._position, _NO_TRAINING))

    def check_weights(self, loaded: LoadWatch | None) -> None:
        """``loaded`` is given if the weights are a checkpoint's, with no training since."""
        model = self._model
        weights = {"weights": dict([*model.named_parameters(), *model.named_buffers()])}
        subject, exempt = "weights that are not finite", Buffers(model).unbounded
        if finding := check_state(weights, subject, _RESTART, exempt):
            self._stop(finding)
        if loaded is None:
            return
        if shapes := loaded.wrong_shapes():
            self._stop(predictions.wrong_shapes(shapes))
        missing = loaded.missing()
        # A head may have parts that only training uses, which published checkpoints leave out.
        absent = {id(weight) for weight in missing.values()}
        in_heads = {id(weight) for head in self._heads.values() for weight in head.parameters()}
        refusal = predictions.not_loaded(list(missing), in_use=True)
        for module in self._model.modules():
            if any(id(weight) in absent & in_heads for weight in module.parameters(recurse=False)):
                self._patches.append(
                    around(module, "forward", lambda *_, **__: self._stop(refusal))
                )
        self._patches.apply()
        self._doubt = predictions.not_loaded(list(missing), in_use=False) if missing else None

    def open(self, batch: Any, files: Sequence[str | None]) -> None:
        self._position = self._position._replace(iteration=self._position.iteration + 1)
        self._files, self._peaks = files, []
        self._inquiry.hold(batch)
        self._inquiry.mark_random_state()
        self._checking.close()
        if checker := self._inquiry.checker():
            self._checking.enter_context(checker)

    def check(self, read_predictions: Callable[[], Sequence[Prediction]]) -> None:
        self._checking.close()
        self._inquiry.record(Point(self._position.iteration, None, None, None), passed=True)
        try:
            findings = list(self._findings(read_predictions()))
        except Exception as error:
            findings = [trouble(error, "check these predictions", "The metric is unaffected.")]
        self._files = ()
        for finding in findings:
            self._report(finding)

    def _conclude(self) -> None:
        """Say, next to the metric, what it has to be read with."""
        if self._doubt:
            self._report(self._doubt)
        if self._spoilt:
            share = f"{self._spoilt:,} of {counted(self._images, 'image')}"
            self._journal.remark(
                f"mmguard: the prediction was not finite for {share}. Such images still count in "
                "the metric, with whatever detections are left."
            )
        self._journal.relay(self._position)

    def _findings(self, batch: Sequence[Prediction]) -> Iterator[Finding]:
        self._images += len(batch)
        limit = min(self._classes.known, len(self._classes.names)) or None
        numbers = [part for prediction in batch for part in prediction.numbers]
        peaks = [peak.float().reshape(-1) for _, peak in self._peaks]
        sound = _all_finite(numbers) and not (peaks and torch.cat(peaks).isnan().any())  # host sync
        for place, prediction in enumerate(batch):
            file = self._files[place] if place < len(self._files) else None
            name, files = file or f"image {place} of the batch", [file] if file else []
            if not sound and (where := self._origin(place, prediction, len(batch))):
                self._spoilt += 1
                yield predictions.nonfinite_prediction(name, files, where)
            label = max(prediction.labels.tolist(), default=0)  # host sync
            if limit and label >= limit and not self._label_told:
                self._label_told = True
                yield predictions.unknown_label(name, files, int(label), self._classes)

    def _origin(self, place: int, prediction: Prediction, size: int) -> str | None:
        hit = [(name, peak) for name, peak in self._peaks if peak.isnan().any()]
        per_image = [(name, peak) for name, peak in hit if peak.shape == (size,)]
        if name := next((name for name, peak in per_image if peak[place].isnan()), None):
            return f"NaN came out of {name}."
        if not _all_finite(prediction.numbers):
            return "Its boxes or scores hold NaN or infinity."
        if hit and not per_image:
            doubt = ", for this image or another of its batch" if size > 1 else ""
            return f"NaN came out of {hit[0][0]}{doubt}."
        return None

    def _watch_head(self, name: str, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outputs = stock(*args, **kwargs)
        self._peaks += [(name, peak) for peak in _peaks(outputs, depth=0)]
        return outputs

    def _report(self, finding: Finding) -> None:
        if finding.action is Action.STOP:
            self._stop(finding)
        if self._options.on_fault == "raise" and finding.code.value.startswith("prediction-"):
            self._stop(as_stop(finding, "on_fault is 'raise'"))
        self._journal.report(finding, self._position)

    def _stop(self, finding: Finding) -> NoReturn:
        self._journal.report(finding, self._position)
        raise GuardError(render(finding, self._position), finding.code.value)


def _is_head(module: torch.nn.Module) -> bool:
    return any(base.__name__.endswith("Head") for base in type(module).__mro__)


def _peaks(outputs: Any, depth: int) -> Iterator[torch.Tensor]:
    """Give maxima, which are NaN if a value is. Infinities may be masks, and are let be.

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
