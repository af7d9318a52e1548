"""Check what would become a device-side assert, before its kernel runs."""

from __future__ import annotations

from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, Callable, ContextManager

import torch

from mmguard.advice import Advice
from mmguard.boundary import ErrorBoundary
from mmguard.diagnosis.bounds import RULES, Bound, BoundKind
from mmguard.diagnosis.compiled import before_compiled_code, is_compiling
from mmguard.diagnosis.modes import (
    HAS_MODES,
    DispatchMode,
    FunctionMode,
    allow_constructors,
    is_innermost,
    sees_subscripts,
    stepping_aside,
)
from mmguard.diagnosis.nonfinite import BCE_RANGE, forward_fault
from mmguard.diagnosis.sites import Site, current_site
from mmguard.findings import Action, Code, Facts, Finding, GuardError, counted
from mmguard.patches import Patches
from mmguard.report.text import render

NAN_AS_INTEGER = (-(2**63), -(2**31))
_NOTHING: ContextManager[Any] = nullcontext()
_FIXES = {
    BoundKind.INDEX: "If these are labels or a list of classes, they belong to another dataset "
    "than the model was built for: compare them with num_classes and with the class list.",
    BoundKind.ID: "The table needs at least {needed:,} rows. Raise the setting that sizes this "
    "very module, such as the size of the vocabulary, or map the ids into range.",
    BoundKind.TARGET: "Targets count from 0, and this one needs {needed:,} classes. Raise "
    "num_classes in that head, or fix the label. Some heads count the background in num_classes.",
    BoundKind.PROBABILITY: "Give it the output of a sigmoid and targets from 0 to 1, or use "
    "binary_cross_entropy_with_logits. A mask with 255 for foreground must be divided by 255.",
}


class OpError(GuardError):
    """A kernel would have refused its input. Its ``finding`` says how, and where."""

    finding: Finding


class OpIndexError(OpError, IndexError):
    """Code that catches what a CPU raises for a bad index catches this as well."""


def checked_ops(model: torch.nn.Module | None = None) -> ContextManager[None]:
    """Within this context, raise ``GuardError`` where a GPU would hit a device-side assert.

    It checks indices (of indexing, ``index_select``, ``gather``, ``scatter`` and their kin),
    embedding ids, targets of NLL, cross-entropy and ``one_hot``, and the range of binary
    cross-entropy. The error names the value, the valid range, the module and the source line, and
    the GPU stays usable. Results are unchanged. Each check waits for the device.

    It sees calls from Python on this thread; not those inside compiled code or backward.

    Args:
        model: Names modules by their path in it. By default, the outermost module that is running.
    """
    if not HAS_MODES:
        raise GuardError(f"checked_ops needs torch 1.13 or later; this is {torch.__version__}")
    return OpChecker(model, ErrorBoundary())


class OpChecker(FunctionMode):
    """Unlike a dispatch mode, a function mode leaves torch's choice of kernels as it is.

    Args:
        boundary: Keeps its own errors from the model's code, within which it runs.
        yields_to_compiled_code: End early where compiled code begins, which would otherwise be
            compiled again for this mode.
    """

    def __init__(
        self,
        model: torch.nn.Module | None,
        boundary: ErrorBoundary | None = None,
        yields_to_compiled_code: bool = False,
    ) -> None:
        super().__init__()
        self.is_active = False
        self._model = model
        self._yields = yields_to_compiled_code
        self._boundary = boundary
        self._optional = _NOTHING
        if boundary:
            self._optional = boundary.optional("check each operation", "The step still is.")
        self._subscripts = None if sees_subscripts() else _Subscripts(self._check, self._optional)
        self._entered = ExitStack()

    def __enter__(self) -> None:
        with ExitStack() as stack:
            patches = stack.enter_context(Patches(self._boundary))
            patches.wrap(torch.overrides, "has_torch_function", _has_subclass)
            if self._yields:
                before_compiled_code(patches, self._end_early)
            super().__enter__()
            stack.push(super().__exit__)
            if self._subscripts:
                allow_constructors(patches)
                stack.enter_context(self._subscripts)
            self._entered, self.is_active = stack.pop_all(), True

    def __exit__(self, *error: Any) -> None:
        self.is_active = False
        self._entered.close()

    def _end_early(self) -> None:
        if all(is_innermost(mode) for mode in (self, self._subscripts) if mode is not None):
            self.__exit__()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, aside = kwargs or {}, _NOTHING
        with self._optional:
            aside = stepping_aside(self._subscripts) if self._subscripts else aside
        with aside:
            with self._optional:
                self._check(func, args, kwargs)
            return func(*args, **kwargs)

    def _check(self, func: Callable[..., Any], args: Any, kwargs: Any) -> None:
        if getattr(func, "__name__", "") not in RULES or is_compiling():
            return
        try:
            bounds = RULES[func.__name__](*args, **kwargs)
            checked = ((bound, bound.offenders()) for bound in bounds)
            breach = next(((bound, bad) for bound, bad in checked if bad is not None), None)
        except Exception:  # a call that torch will refuse by itself, or tensors without values
            return
        if breach is None or _cpu_accepts(func, args, kwargs):
            return
        bound, offenders = breach
        finding = _describe(func.__name__, bound, offenders, current_site(), self._model)
        kind = OpError if bound.kind is BoundKind.PROBABILITY else OpIndexError
        told = Advice().complete(replace(finding, action=Action.STOP))
        error = kind(render(told, None), finding.code.value)
        error.finding = finding
        raise error


class _Subscripts(DispatchMode):
    """Sees ``x[tensor]`` on a torch whose function modes miss it. Nothing else gets this far."""

    def __init__(self, check: Callable[..., None], optional: ContextManager[None]) -> None:
        super().__init__()
        self._check = check
        self._optional = optional

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func._schema.name in ("aten::index", "aten::index_put_"):
            key = tuple(slice(None) if index is None else index for index in args[1])
            with self._optional, torch._C.DisableTorchFunction():
                self._check(torch.Tensor.__getitem__, (args[0], key), {})
        return func(*args, **kwargs or {})


def _has_subclass(stock: Callable[[Any], bool], arguments: Any) -> bool:
    """Under any mode the stock answer is yes, and attention would leave its fused kernels."""
    plain = torch.Tensor, torch.nn.Parameter
    return any(isinstance(a, torch.Tensor) and type(a) not in plain for a in arguments)


def _cpu_accepts(func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
    """Let torch have the last word. It never looks at an index that selects nothing, for one."""

    def copy(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(copy, value))
        return value.detach().to("cpu", copy=True) if isinstance(value, torch.Tensor) else value

    try:
        func(*copy(tuple(args)), **{name: copy(value) for name, value in kwargs.items()})
    except Exception:
        return False
    return True


def _describe(
    operation: str, bound: Bound, offenders: torch.Tensor, site: Site, model: Any
) -> Finding:
    operation = "indexing" if operation.endswith("item__") else operation
    highest = offenders.max().item()
    value = offenders.min().item() if highest < bound.low else highest
    module = site.module_name(model)
    within = f" in {module}" if module else ""
    if bound.kind is BoundKind.PROBABILITY and not offenders.isfinite().all():
        return forward_fault(BCE_RANGE, *site.describe())

    size = bound.high + 1
    if bound.kind is BoundKind.INDEX:
        entries = counted(size, "entry", "entries")
        went = f"index {value} went into {bound.into}{within}, which has {entries}"
    elif bound.kind is BoundKind.ID:
        is_table = site.modules and hasattr(site.modules[0], "num_embeddings")
        table = module if is_table else f"an embedding{within}"
        went = f"id {value} went into {table}, which has {counted(size, 'row')}"
    elif bound.kind is BoundKind.TARGET:
        classes = counted(size, "class", "classes")
        went = f"target {value} went into {operation}{within}, which has {classes}"
    else:
        went = f"{value:.8g} went into the {bound.into} of {operation}{within}"
    valid = f"The valid range is {bound.low} to {bound.high}" if size > 0 else "None is valid"
    given = counted(bound.values.numel(), "value")
    fix = _FIXES[bound.kind].format(needed=int(value) + 1)
    if value in NAN_AS_INTEGER:
        fix = "That is what NaN or infinity turns into as an integer, so the fault lies before it."
    elif value < bound.low and bound.kind in (BoundKind.ID, BoundKind.TARGET):
        fix = "If that marks something to ignore, mask it out first, or give it as ignore_index."
    return Finding(
        Code.INDEX_RANGE if bound.kind in (BoundKind.INDEX, BoundKind.ID) else Code.TARGET_RANGE,
        Action.STOP,
        f"{operation}, before its kernel ran",
        (
            f"{went}.",
            f"{valid}. Out of range: {len(offenders):,} of {given}.",
            *site.describe(),
        ),
        fix,
        facts=Facts(
            operation=operation,
            module=module,
            line=site.line and site.line.location,
            value=value,
            range=[bound.low, bound.high],
        ),
    )
