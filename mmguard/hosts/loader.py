"""Make a torch DataLoader go on without the samples whose pipeline raises.

Only the loader's iterators get the tolerant data set. ``loader.dataset`` stays the user's own
object, for the hooks that inspect it or switch its pipeline.
"""

from __future__ import annotations

import bisect
import operator
import random
from dataclasses import replace
from typing import Any, Callable, NamedTuple, Sequence

from torch.utils.data import DataLoader

from mmguard.checks.pipeline import describe_failure
from mmguard.findings import Action, Finding
from mmguard.patches import Patch

_TRIES = 10
# MMEngine's error after it has itself tried 1,000 samples: no fault of any one of them.
_NOTHING_VALID = "Cannot find valid image after"


class _Troubled(NamedTuple):
    """A sample or a batch on its way from a worker, with the failures met in making it."""

    data: Any  # None if nothing could be loaded
    failures: Sequence[Finding]


class LoaderWatch:
    """Watches the iterators that ``loader`` makes from now on.

    Attributes:
        failures: The samples that failed in making the latest batch. If no replacement could be
            loaded either, that batch is an empty dict.
        watching: Whether the loader has made an iterator since.
    """

    def __init__(self, loader: DataLoader) -> None:
        self.loader = loader
        self.failures: Sequence[Finding] = ()
        self.watching = False
        self._stock = loader._get_iterator
        self._patch = Patch(loader, "_get_iterator", self._get_iterator)
        self._patch.apply()

    def close(self) -> None:
        self._patch.remove()

    def _get_iterator(self) -> _Iterator:
        loader = self.loader
        dataset, collate = _TolerantDataset(loader.dataset), _Collate(loader.collate_fn)
        with Patch(loader, "dataset", dataset), Patch(loader, "collate_fn", collate):
            iterator = self._stock()
        self.watching = True
        return _Iterator(iterator, self)


class _Proxy:
    def __init__(self, inner: Any) -> None:
        self._inner = inner

    def __getattr__(self, name: str) -> Any:
        if name == "_inner" or name.startswith("__"):  # unpickling asks before __init__ has run
            raise AttributeError(name)
        return getattr(self._inner, name)

    def __len__(self) -> int:
        return len(self._inner)


class _Iterator(_Proxy):
    def __init__(self, inner: Any, watch: LoaderWatch) -> None:
        super().__init__(inner)
        self._watch = watch

    def __iter__(self) -> _Iterator:
        return self

    def __next__(self) -> Any:
        batch = next(self._inner)
        batch, self._watch.failures = batch if isinstance(batch, _Troubled) else (batch, ())
        return {} if batch is None else batch


class _TolerantDataset(_Proxy):
    """Loads another sample in place of one that raises, as MMEngine does when one is filtered out.

    The batch keeps its size, which heads with per-sample collectives depend on.
    """

    def __getitem__(self, index: Any) -> Any:
        failures: list[Finding] = []
        for _ in range(_TRIES):
            try:
                sample = self._inner[index]
            except Exception as error:
                if _NOTHING_VALID in str(error):
                    raise
                failures.append(describe_failure(error, index))
                if not hasattr(index, "__index__"):  # a sampler's own kind of key
                    break
                index = self._another(operator.index(index))
            else:
                return _Troubled(sample, failures) if failures else sample
        return _Troubled(None, failures)

    def _another(self, index: int) -> int:
        """Draw from the same part of a concatenation: labelled must not turn into unlabelled."""
        ends = getattr(self._inner, "cumulative_sizes", None) or [len(self._inner)]
        part = bisect.bisect_right(ends, index)
        start, end = ends[part - 1] if part else 0, ends[min(part, len(ends) - 1)]
        if end - start < 2:
            start, end = 0, ends[-1]
        # A generator of its own, so that the run's random streams do not move.
        chance = vars(self).setdefault("_chance", random.Random(index))
        other = chance.randrange(start, max(end - 1, start + 1))
        return min(other + (other >= index), end - 1)


class _Collate:
    def __init__(self, collate: Callable[[list[Any]], Any]) -> None:
        self._collate = collate

    def __call__(self, samples: list[Any]) -> Any:
        troubled = [sample for sample in samples if isinstance(sample, _Troubled)]
        if not troubled:
            return self._collate(samples)
        failures = [failure for sample in troubled for failure in sample.failures]
        if any(sample.data is None for sample in troubled):
            return _Troubled(None, [replace(failure, action=Action.SKIP) for failure in failures])
        loaded = [sample.data if isinstance(sample, _Troubled) else sample for sample in samples]
        return _Troubled(self._collate(loaded), failures)
