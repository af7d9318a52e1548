"""What a traceback does not show: a module's inputs, a signature, or the line behind a backward."""

from __future__ import annotations

import inspect
import os
import re
import traceback
from contextlib import suppress
from typing import Any, Iterator

import torch

from mmguard.diagnosis.accounts import graph_of
from mmguard.diagnosis.sites import SourceLine
from mmguard.diagnosis.stock_code import OUR_FOLDER, is_users_own
from mmguard.findings import listing

_BAD_CALL = re.compile(r"(\w+)\(\) (missing \d+ required|takes .*positional|got (an unexp|multi))")
_IN_PLACE = re.compile(r"[-+*/]= |\w_\(|\] = |inplace")
_ENTRY = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_SIZES = re.compile(r"(in|out|feat)_(channels|features)|num_features|embed_dims")
_NOT_MODEL_CODE = os.path.dirname(torch.__file__) + os.sep, OUR_FOLDER


def describe_call(error: Exception) -> Iterator[str]:
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    kind, name = badly_called(error)
    if kind:
        yield from _signatures(kind, name)
    entered = [frame.f_locals for frame in frames if frame.f_code.co_name == "_call_impl"]
    if entered[1:]:  # the first is the whole model
        yield _inputs(entered[-1])


def _inputs(variables: dict[str, Any]) -> str:
    """``variables`` are those of torch's call of a module, which ``forward`` cannot reassign."""
    module, given = variables["self"], variables.get("args", variables.get("input", ()))
    named = (f"{key}={_outline(value)}" for key, value in variables.get("kwargs", {}).items())
    sizes = [f"{k}={v}" for k, v in vars(module).items() if _SIZES.fullmatch(k)]
    built = f", built with {listing(sizes, 4)}," if sizes else ""
    inputs = ", ".join([*map(_outline, given), *named]) or "nothing"
    return f"{type(module).__name__}{built} was given {inputs}."


def _outline(value: object) -> str:
    if isinstance(value, torch.Tensor):
        kind = "" if value.dtype is torch.float32 else f"{str(value.dtype).partition('.')[2]} "
        return f"a {kind}tensor {tuple(value.shape)}"
    if isinstance(value, (list, tuple)):
        return f"[{listing(map(_outline, value), 5)}]"
    return repr(value) if isinstance(value, (int, float, type(None))) else type(value).__name__


def badly_called(error: Exception) -> tuple[type | None, str]:
    """Return the user's class and its method, if that did not take its arguments.

    The function was never entered, so look for its object among the caller's variables.
    """
    call = _BAD_CALL.search(str(error)) if isinstance(error, TypeError) else None
    if not call or call[1] == "__init__":
        return None, ""
    name, (caller, _) = call[1], list(traceback.walk_tb(error.__traceback__))[-1]
    owner = caller.f_locals.get("self")
    parts = owner.children() if isinstance(owner, torch.nn.Module) and name != "forward" else ()
    kinds = {type(item) for item in (*caller.f_locals.values(), *parts) if is_users_own(item)}
    kinds = {kind for kind in kinds if inspect.isfunction(getattr(kind, name, None))}
    kinds = {kind for kind in kinds if getattr(kind, name).__code__ is not caller.f_code}
    return kinds.pop() if len(kinds) == 1 else None, name


def _signatures(kind: type, name: str) -> Iterator[str]:
    bases = [base for base in kind.__mro__ if name in vars(base)]
    for base, role in zip(bases, ("", ", which it overrides,")):
        if base is not torch.nn.Module:
            parameters = inspect.signature(getattr(base, name)).parameters.values()
            bare = (str(item.replace(annotation=item.empty)) for item in parameters)
            yield f"{base.__name__}.{name}{role} takes ({', '.join(bare)})."


def describe_overwritten(loss: torch.Tensor, model: torch.nn.Module) -> Iterator[str]:
    """Say where a value that backward needs was changed. Compute ``loss`` in anomaly mode."""
    nodes = list(graph_of([loss]))
    spoiled = next(filter(_has_lost_a_value, nodes), None)
    if spoiled is None:
        return
    yield f"Backward needs a value of {_place(spoiled, model)}"
    makers = {spoiled, *(earlier for earlier, _ in spoiled.next_functions)} - {None}
    for node in nodes:
        follows = node is not spoiled and any(n in makers for n, _ in node.next_functions[:1])
        if follows and any(_IN_PLACE.search(str(line)) for line in _lines(node)[:1]):
            yield f"It is probably changed by {_place(node, model)}"
            return


def _has_lost_a_value(node: object) -> bool:
    try:
        for name in dir(node):
            if name.startswith("_saved_"):
                getattr(node, name)
    except RuntimeError as error:
        return "inplace" in str(error)
    return False


def _lines(node: Any) -> list[SourceLine]:
    """Return the call stack that anomaly mode has recorded, from the innermost line."""
    entries = filter(None, map(_ENTRY.search, reversed(node.metadata.get("traceback_", ()))))
    lines = (SourceLine(entry[1], int(entry[2]), entry[3]) for entry in entries)
    return [line for line in lines if line.function != "format_stack"]


def _place(node: Any, model: torch.nn.Module) -> str:
    line = next((line for line in _lines(node) if not line.file.startswith(_NOT_MODEL_CODE)), None)
    if line is None:
        return f"{node.name()}."
    for name, module in model.named_modules():
        with suppress(AttributeError, OSError, TypeError):
            function = getattr(module, line.function)
            source, first = inspect.getsourcelines(function)
            is_within = first <= line.number < first + len(source)
            if is_within and inspect.getsourcefile(function) == line.file:
                return f"{name or 'the model'} ({type(module).__name__}), at {line}"
    return str(line)
