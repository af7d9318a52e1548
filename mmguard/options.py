"""The options of ``NanGuardHook`` and ``TrainGuard``, checked when they are given.

An option is one field here, with its default, its valid values and its description.
"""

from __future__ import annotations

import difflib
import inspect
import textwrap
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Callable, Collection, Iterable, Mapping, NamedTuple, TypeVar

from mmguard.findings import Code, GuardError

_Class = TypeVar("_Class", bound=type)


class UnknownOption(GuardError, TypeError):
    """Also what Python raises for an unexpected keyword argument."""


class Valid(NamedTuple):
    test: Callable[[Any], bool]
    expected: str


def at_least(least: int) -> Valid:
    def test(value: Any) -> bool:
        return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least

    return Valid(test, f"a whole number of at least {least}")


def between(low: float, high: float, expected: str) -> Valid:
    return Valid(lambda value: isinstance(value, Real) and low <= float(value) <= high, expected)


def one_of(*values: Any) -> Valid:
    return Valid(lambda value: value in values, " or ".join(map(repr, values)))


def either(one: Valid, other: Valid, expected: str = "") -> Valid:
    expected = expected or f"{one.expected}, or {other.expected}"
    return Valid(lambda value: one.test(value) or other.test(value), expected)


def _list_of(kind: type, example: str) -> Valid:
    def test(value: Any) -> bool:
        return isinstance(value, (list, tuple, set)) and all(isinstance(v, kind) for v in value)

    return Valid(test, f"a list such as {example}")


def require(owner: str, name: str, value: Any, valid: Valid) -> None:
    if not valid.test(value):
        raise GuardError(f"{owner}: {name} is {value!r}; expected {valid.expected}")


def _option(default: Any, valid: Valid, doc: str) -> Any:
    return field(default=default, metadata={"valid": valid, "doc": doc})


_FLAG = Valid(lambda value: isinstance(value, bool), "True or False")
_INFINITY = float("inf")


@dataclass(frozen=True)
class Options:
    on_fault: str = _option(
        "skip",
        one_of("skip", "raise"),
        "'skip' goes on where it can; 'raise' stops at the first fault.",
    )
    num_classes: int | None = _option(
        None,
        either(at_least(1), one_of(None)),
        "Labels must be below this. By default it is read from the model's heads.",
    )
    ignore_labels: Collection[int] = _option(
        (),
        _list_of(Integral, "[-1]"),
        "Labels outside that range which the model knows to ignore.",
    )
    max_consecutive_skips: int = _option(
        10, at_least(0), "Stop when more iterations than this are lost in a row."
    )
    max_skip_share: float = _option(
        0.25,
        between(0, 1, "from 0 to 1"),
        "Stop when more than this share of the last 100 iterations is lost.",
    )
    silence: Collection[str] = _option(
        (),
        _list_of(str, "['box-outside']"),
        "Finding codes to keep out of the log. They are still acted on and counted.",
    )
    rank_timeout: float = _option(
        300,
        between(3, _INFINITY, "3 or more seconds"),
        "The seconds after which a rank without a heartbeat is given up, and one that is alive "
        "but keeps the others waiting is named.",
    )
    checked_iterations: int | str = _option(
        10,
        either(at_least(0), one_of("all"), "a count, or 'all'"),
        "How many iterations at the start of each loop run under checked_ops, or 'all'.",
    )
    diagnose: bool = _option(True, _FLAG, "Whether to run a failed batch again, to find the cause.")
    max_incident_gb: float = _option(
        2,
        between(0, _INFINITY, "0 or more"),
        "The space that incident folders may take in the work folder; 0 for none.",
    )
    rollback: bool = _option(
        False,
        _FLAG,
        "Whether to keep snapshots in host memory, and to go back to one, at a lower learning "
        "rate, when the run collapses or diverges.",
    )
    max_rollbacks: int = _option(3, at_least(1), "Stop when it does so again after this many.")
    check_first: bool = _option(
        True,
        _FLAG,
        "Whether to check the set-up before training and in its first batches, where the "
        "framework has a config.",
    )

    @classmethod
    def parse(cls, owner: str, given: Mapping[str, Any], others: Iterable[str] = ()) -> Options:
        """Check the options given to ``owner``, whose own arguments are ``others``."""
        known = {item.name: item.metadata["valid"] for item in fields(cls)}
        for name, value in given.items():
            if name not in known:
                hint = suggest(name, [*known, *others])
                raise UnknownOption(f"{owner}: there is no option {name!r}. {hint}")
            require(owner, name, value, known[name])
        codes = [code.value for code in Code]
        for word in given.get("silence", ()):
            if word not in codes:
                hint = suggest(word, codes)
                raise GuardError(f"{owner}: {word!r} in silence is not a finding code. {hint}")
        return cls(**given)

    @property
    def silenced(self) -> set[Code]:
        return {Code(code) for code in self.silence}

    @property
    def limits(self) -> tuple[int, float]:
        return self.max_consecutive_skips, self.max_skip_share


def takes_options(cls: _Class) -> _Class:
    """Show the options in the signature and the docstring of a class that takes ``**options``."""
    init = vars(cls)["__init__"]
    signature = inspect.signature(init)
    own = [item for item in signature.parameters.values() if item.kind is not item.VAR_KEYWORD]
    added = [
        inspect.Parameter(item.name, inspect.Parameter.KEYWORD_ONLY, default=item.default)
        for item in fields(Options)
        if item.name not in signature.parameters
    ]
    init.__signature__ = signature.replace(parameters=[*own, *added])
    lines = (f"{item.name}: {item.metadata['doc']}" for item in fields(Options))
    indents: Any = dict(initial_indent=" " * 8, subsequent_indent=" " * 12)
    described = (textwrap.fill(line, 100, **indents) for line in lines)
    cls.__doc__ = "\n".join([(cls.__doc__ or "").rstrip(), *described])
    return cls


def suggest(word: str, known: list[str]) -> str:
    near = difflib.get_close_matches(word, known, n=1)
    return f"Did you mean {near[0]!r}?" if near else f"They are {', '.join(known)}."
