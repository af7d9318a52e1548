"""How a safe op reports bad input without waiting for the device.

An op raises an alarm whose count is still a tensor. Inside a guarded step, the guard reads it
together with the loss. Otherwise it is read at once on a CPU; on a GPU it is copied in the
background and read by a later op, once it has arrived.
"""

from __future__ import annotations

import warnings
from collections import deque
from typing import Iterable, NamedTuple

import torch

from mmguard.findings import Code, GuardError


class Alarm(NamedTuple):
    """``values`` holds the number of bad inputs, then whatever else ``message`` formats."""

    code: Code
    source: str
    message: str
    values: torch.Tensor

    def read(self) -> str | None:
        """Return the message if there was bad input. Raises for a target that is out of range."""
        values = self.values.tolist()  # host sync, unless it was copied
        if not values[0]:
            return None
        text = self.message.format(*values)
        if self.code is not Code.OP_NONFINITE:
            raise GuardError(f"mmguard [{self.code.value}] {text}", self.code.value)
        return text


def read_alarms(alarms: Iterable[Alarm]) -> list[str]:
    """Return the first message of each op that had bad input, in the order of the calls."""
    messages: dict[str, str] = {}
    for alarm in alarms:
        message = alarm.read()
        if message:
            messages.setdefault(alarm.source, message)
    return list(messages.values())


class AlarmListener:
    """While entered, takes the alarms that would otherwise become warnings."""

    def __init__(self) -> None:
        self.alarms: list[Alarm] = []

    def __enter__(self) -> None:
        _listeners.append(self)

    def __exit__(self, *error: object) -> None:
        _listeners.remove(self)
        self.alarms = []


_listeners: list[AlarmListener] = []
_in_flight: deque[tuple[torch.cuda.Event, Alarm]] = deque()
_owed: dict[torch.device, torch.Tensor] = {}


def nonfinite(source: str, bad: torch.Tensor, noun: str) -> torch.Tensor:
    """Report the inputs that the boolean ``bad`` marks, and return their number."""
    count = bad.sum(dtype=torch.float32)
    message = f"{source} was given NaN or infinity in {{:,.0f}} of {bad.numel():,} {noun}."
    _raise_alarm(Alarm(Code.OP_NONFINITE, source, message, count[None]))
    return count


def out_of_range(source: str, bad: torch.Tensor, values: torch.Tensor, rule: str) -> torch.Tensor:
    """Report the targets that ``bad`` marks as an error, and return their number."""
    wrong = values.detach().float().expand_as(bad).masked_fill(~bad, -float("inf")).max()
    count = bad.sum(dtype=torch.float32)
    message = f"{source} was given {{1:g}} as a target ({{0:,.0f}} are out of range). {rule}"
    _raise_alarm(Alarm(Code.TARGET_RANGE, source, message, torch.stack([count, wrong])))
    return count


def owe(count: torch.Tensor) -> None:
    """Have the next safe loss turn NaN if ``count`` is not 0.

    An assigner finds no positives among boxes that are NaN, so the loss would look healthy.
    """
    if not _listeners:
        earlier = _owed.get(count.device)
        _owed[count.device] = count if earlier is None else earlier + count


def mark(loss: torch.Tensor, count: torch.Tensor | None = None) -> torch.Tensor:
    """Make a loss's value NaN if there was bad input. Its gradient stays as it is."""
    owed = _owed.pop(loss.device, None) if _owed else None
    if owed is not None:
        count = owed if count is None else count + owed
    return loss if count is None else loss + count.masked_fill(count > 0, float("nan"))


def nan_where(condition: torch.Tensor) -> torch.Tensor:
    return torch.zeros_like(condition, dtype=torch.float32).masked_fill_(condition, float("nan"))


def _raise_alarm(alarm: Alarm) -> None:
    device = alarm.values.device.type
    if _listeners:
        _listeners[-1].alarms.append(alarm)
    elif device == "cuda":
        while _in_flight and _in_flight[0][0].query():
            _warn(_in_flight.popleft()[1])
        copy, arrived = alarm.values.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record(torch.cuda.current_stream(alarm.values.device))
        _in_flight.append((arrived, alarm._replace(values=copy)))
    elif device != "meta":
        _warn(alarm)


def _warn(alarm: Alarm) -> None:
    if alarm.read():
        # Without the count, so that Python shows it once and not in every iteration.
        warnings.warn(
            f"mmguard [{alarm.code.value}] {alarm.source} was given NaN or infinity, so the loss "
            "is NaN. The model may have diverged. NanGuardHook would skip such batches and name "
            "the cause.",
            RuntimeWarning,
            stacklevel=1,
        )
