"""What looks wrong in a batch, but may be the user's own convention. The real step decides."""

from __future__ import annotations

from collections import Counter
from typing import Callable, Collection, NamedTuple, Sequence

from mmguard.findings import Code, Finding

BOX_CODES = frozenset(
    {Code.BOX_NONFINITE, Code.BOX_INVERTED, Code.BOX_DEGENERATE, Code.BOX_OUTSIDE}
)
INSTANCE_CODES = BOX_CODES | {Code.LABEL_RANGE, Code.COUNT_MISMATCH}
_INDEX_CODES = Code.LABEL_RANGE, Code.MASK_VALUE
_ENOUGH_STEPS = 10  # that have passed with a symptom, after which it is no longer looked at


class Symptom(NamedTuple):
    """One kind of thing that looks wrong. ``value`` is the label, mask value or field, if any."""

    code: Code
    value: object = None


class Suspicion(NamedTuple):
    """A symptom in one sample. ``describe`` is given all symptoms that are blamed with it."""

    symptom: Symptom
    describe: Callable[[Collection[Symptom]], Finding]


class Experience:
    """Which symptoms one model has failed on, and which it has trained with.

    Attributes:
        may_repair: False once the model has raised an error on a batch that had lost a box.

    Args:
        is_declared: Says whether a symptom is known to be a fault before any step has shown it.
    """

    def __init__(self, is_declared: Callable[[Symptom], bool]) -> None:
        self._is_declared = is_declared
        self.may_repair = True
        self.tried_repairs: set[Symptom] = set()
        self._proved: set[Symptom] = set()
        self._passes: Counter[Symptom] = Counter()

    def is_fault(self, symptom: Symptom) -> bool:
        if symptom.code in INSTANCE_CODES and not self.may_repair:
            return False
        return symptom in self._proved or self._is_declared(symptom)

    def is_convention(self, symptom: Symptom) -> bool:
        return self._passes[symptom] >= _ENOUGH_STEPS

    def is_untried(self, symptom: Symptom) -> bool:
        """Return whether no step has passed with it yet."""
        return not self._passes[symptom]

    def note_harmless(self, symptoms: Collection[Symptom]) -> None:
        self._passes.update(set(symptoms))

    def note_harmful(self, symptoms: Collection[Symptom]) -> None:
        self._proved.update(symptoms)

    def supposing(self, symptoms: Collection[Symptom]) -> Experience:
        """Return a copy to which these symptoms are faults too."""
        return Experience(lambda symptom: symptom in symptoms or self.is_fault(symptom))

    def blame(self, suspicions: Sequence[Suspicion], refused: Collection[float]) -> list[Suspicion]:
        """Return the probable causes of a failed step, the most probable first.

        ``refused`` has the values that the operation checker found out of range, if it did.
        """
        named = [item for item in suspicions if is_among(item.symptom, refused)]
        untried = [item for item in suspicions if self.is_untried(item.symptom)]
        untried.sort(key=lambda item: item.symptom.code is not Code.INPUT_NONFINITE)
        return named or untried


def is_among(symptom: Symptom, values: Collection[float]) -> bool:
    return symptom.code in _INDEX_CODES and symptom.value in values
