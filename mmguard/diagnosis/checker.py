"""Check what would become a device-side assert, before its kernel runs."""

from __future__ import annotations

import re
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Callable, ContextManager

import torch

from mmguard.advice import Advice
from mmguard.boundary import ErrorBoundary, ignoring_errors
from mmguard.diagnosis.bounds import RULES, Bound, BoundKind
from mmguard.diagnosis.calls import Args, Keywords, showing_calls
from mmguard.diagnosis.compiled import before_compiled_code
from mmguard.diagnosis.nonfinite import BCE_RANGE, check_error, forward_fault
from mmguard.diagnosis.sites import Site, current_site
from mmguard.findings import Action, Code, Facts, Finding, GuardError, advise, counted
from mmguard.old_torch.before_2_4 import is_compiling
from mmguard.patches import Patches
from mmguard.report.text import render
from mmguard.targets.labels import CAST_FROM_NAN, is_cast_from_nan

_KERNEL_SUFFIX = re.compile(r"_forward$|(?<=nll_loss)(2d|_nd)$|(?<=entropy)_loss$")
_MOST_VALUES = 1000
_FIXES = {
    BoundKind.INDEX: "If these indices are labels, the model was probably built for another "
    "dataset. Compare them with num_classes and with the class list.",
    BoundKind.ID: "The table needs at least {needed:,} rows. Raise the setting that gives this "
    "module its size, such as the vocabulary size, or map the ids into the valid range.",
    BoundKind.TARGET: "Targets count from 0, so this one needs {needed:,} classes. Raise "
    "num_classes in that head, or fix the label. Some heads count the background in num_classes.",
    BoundKind.PROBABILITY: "Give it the output of a sigmoid and targets from 0 to 1, or use "
    "binary_cross_entropy_with_logits. A mask with 255 for foreground must be divided by 255.",
    BoundKind.IMAGE: "Each RoI begins with the index of its image in the batch. Check the order "
    "of the RoI's columns, and that the features are from the same images.",
}


class OpError(GuardError):
    """A kernel would have refused the ``values``. The ``finding`` says how, and where."""

    finding: Finding
    values: list[float]


class OpIndexError(OpError, IndexError):
    """It is also an ``IndexError``, which is what a CPU raises for a bad index."""


def fault_behind(error: Exception) -> Finding | None:
    """Return the fault that an error of the model shows. It is None for a bug."""
    return error.finding if isinstance(error, OpError) else check_error(error)


def checked_ops(model: torch.nn.Module | None = None) -> ContextManager[None]:
    """Within this context, raise ``GuardError`` where a GPU would hit a device-side assert.

    It checks indices (of indexing, ``index_select``, ``gather``, ``scatter`` and similar),
    embedding ids, targets of NLL, cross-entropy and ``one_hot``, and the range of binary
    cross-entropy; also the labels of mmcv's focal losses, and the boxes of RoI pooling layers.
    The error names the value, the valid range, the module and the source line, and the GPU stays
    usable. Results are unchanged. Each check waits for the device.

    It sees calls from Python on this thread; not those inside compiled code or backward.

    Args:
        model: Names modules by their path in it. By default, the outermost module that is running.
    """
    return OpChecker(model, ErrorBoundary())


class OpChecker:
    """Applies the rules of ``bounds`` while it is entered.

    Args:
        boundary: Keeps the checker's own errors from reaching the model's code.
        yields_to_compiled_code: End early where compiled code begins, which would otherwise be
            compiled again for the checker.
        on_a_cpu: Check less, for speed: torch's own operations raise there by themselves.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        boundary: ErrorBoundary | None = None,
        yields_to_compiled_code: bool = False,
        on_a_cpu: bool = False,
    ) -> None:
        self.is_active = False
        self._model = model
        self._yields = yields_to_compiled_code
        self._boundary = boundary
        self._optional: ContextManager[object] = nullcontext()
        if boundary:
            self._optional = boundary.optional("check each operation", "The step is still guarded.")
        self._on_a_cpu = on_a_cpu
        self._mode: object = None
        self._entered = ExitStack()

    def __enter__(self) -> None:
        with self._optional, ExitStack() as stack:
            if self._yields:
                before_compiled_code(stack.enter_context(Patches(self._boundary)), self._end_early)
            self._mode = stack.enter_context(showing_calls(self._inspect, not self._on_a_cpu))
            self._entered, self.is_active = stack.pop_all(), True

    def __exit__(self, *error: object) -> None:
        self.is_active = False
        self._entered.close()

    def _end_early(self) -> None:
        """It cannot leave if another mode has been entered since."""
        if self._mode is None or torch.overrides._get_current_function_mode() is self._mode:
            self.__exit__()

    def _inspect(
        self, name: str, func: Callable[..., object], args: Args, kwargs: Keywords
    ) -> None:
        with self._optional:
            if not (is_compiling() or torch._C._get_tracing_state()):
                self._check(name, func, args, kwargs)

    def _check(self, name: str, func: Callable[..., object], args: Args, kwargs: Keywords) -> None:
        breach = None
        # A rule raises for a call that torch will refuse by itself, or for tensors without values.
        with ignoring_errors(), torch._C.DisableTorchFunction():  # a subclass may lack these ops
            checked = ((bound, bound.offenders()) for bound in RULES[name](*args, **kwargs))
            breach = next(((bound, bad) for bound, bad in checked if bad is not None), None)
        if breach is None or (breach[0].is_enforced and _cpu_accepts(func, args, kwargs)):
            return
        bound, offenders = breach
        operation = "indexing" if name.endswith("item__") else _KERNEL_SUFFIX.sub("", name)
        finding = _describe(operation, bound, offenders, current_site(), self._model)
        is_index = bound.kind not in (BoundKind.PROBABILITY, BoundKind.COORDINATE)
        told = Advice().complete(replace(finding, action=Action.STOP))
        error = (OpIndexError if is_index else OpError)(render(told, None), str(finding.code))
        error.finding = finding
        error.values = offenders.unique()[:_MOST_VALUES].tolist() if is_index else []
        raise error


def _cpu_accepts(func: Callable[..., object], args: Args, kwargs: Keywords) -> bool:
    """Ask torch itself. For example, it accepts any index if the result is empty."""

    def copy(value: object) -> object:
        if type(value) is list or type(value) is tuple:
            return type(value)(map(copy, value))
        if not isinstance(value, torch.Tensor):
            return value
        value = value.detach().to("cpu", copy=True)
        is_half = value.dtype in (torch.float16, torch.bfloat16)  # which few CPU kernels take
        return value.float() if is_half else value

    with ignoring_errors():
        func(*map(copy, args), **{name: copy(value) for name, value in kwargs.items()})
        return True
    return False


def _describe(
    operation: str, bound: Bound, offenders: torch.Tensor, site: Site, model: torch.nn.Module | None
) -> Finding:
    highest = offenders.max().item()
    value = offenders.min().item() if highest < bound.low else highest
    module = site.module_name(model)
    within = f" in {module}" if module else ""
    if bound.kind is BoundKind.PROBABILITY and not offenders.isfinite().all():
        return forward_fault(BCE_RANGE, *site.describe())
    if bound.kind is BoundKind.COORDINATE:
        found = f"A box that reached {operation}{within} was NaN or infinite."
        return forward_fault(found, *site.describe())

    size = bound.high + 1
    if bound.kind is BoundKind.INDEX:
        entries = counted(size, "entry", "entries")
        went = f"index {value} went into {bound.into}{within}, which has {entries}"
    elif bound.kind is BoundKind.IMAGE:
        images = counted(size, "image")
        went = f"a box of image {value} went into {operation}{within}, whose batch has {images}"
    elif bound.kind is BoundKind.ID:
        is_table = site.modules and hasattr(site.modules[0], "num_embeddings")
        table = module if is_table else f"an embedding{within}"
        went = f"id {value} went into {table}, which has {counted(size, 'row')}"
    elif bound.kind is BoundKind.TARGET:
        classes = counted(size - bound.has_background, "class", "classes")
        went = f"target {value} went into {operation}{within}, which has {classes}"
    else:
        went = f"{value:.8g} went into the {bound.into} of {operation}{within}"
    valid = f"The valid range is {bound.low} to {bound.high}" if size > 0 else "No value is valid"
    given = counted(bound.values.numel(), "value")
    fix = _FIXES[bound.kind].format(needed=int(value) + 1)
    if is_cast_from_nan(value):
        fix = CAST_FROM_NAN
    elif value < bound.low and bound.kind in (BoundKind.ID, BoundKind.TARGET):
        fix = "If this value means 'ignore', mask it out first, or pass it as ignore_index."
    is_target = bound.kind in (BoundKind.TARGET, BoundKind.PROBABILITY)
    return Finding(
        Code.TARGET_RANGE if is_target else Code.INDEX_RANGE,
        Action.STOP,
        f"{operation}, before its kernel ran",
        (
            f"{went}.",
            f"{valid}. Out of range: {len(offenders):,} of {given}.",
            *site.describe(),
        ),
        advise(fix),
        facts=Facts(
            operation=operation,
            module=module,
            line=site.line and site.line.location,
            value=value,
            range=[bound.low, bound.high],
        ),
    )
