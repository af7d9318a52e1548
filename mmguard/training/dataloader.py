"""Make a torch DataLoader go on without the samples that fail to load.

Only the code that fetches a batch gets the tolerant dataset. ``loader.dataset`` and
``get_worker_info().dataset`` stay the user's own object, and the iterator stays torch's.
"""

from __future__ import annotations

import bisect
import operator
import pickle
import weakref
from collections import deque
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any, Callable, Iterable, Iterator, NamedTuple, Optional, Sequence

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from mmguard.advice import FIX_THE_SAMPLE
from mmguard.boundary import ignoring_errors, is_from_signal
from mmguard.findings import Action, Code, Finding, advise
from mmguard.patches import Patches
from mmguard.report.text import render
from mmguard.training.caught import is_caught

# Takes an error and the sample's index. None says that no sample is at fault. Workers unpickle it.
DescribeFailure = Callable[[Exception, Any], Optional[Finding]]

_TRIES = 10
_REMEMBERED = 1024


class MissingBatch(dict):
    """Stands for a batch of which some sample could be neither loaded nor replaced."""

    def __init__(self, failures: Sequence[Finding] = ()) -> None:
        super().__init__()
        self.failures = failures

    def __missing__(self, key: object) -> None:
        """Tell the cause to a hook or a wrapper that reads the batch before the step."""
        causes = "; ".join(f"{failure.subject}: {failure.details[0]}" for failure in self.failures)
        raise KeyError(f"{key!r}, as this batch could not be loaded. {causes}")


def fails_on_all(failures: Sequence[Finding]) -> Finding | None:
    """Recognise a transform that raises the same for whichever sample it is given."""
    kinds = {(failure.facts.transform, *failure.details[:2]) for failure in failures}
    transform = failures[0].facts.transform if failures else None
    if (
        len(failures) < _TRIES
        or len(kinds) > 1
        or not transform
        or transform.startswith("LoadImage")
    ):
        return None
    first = failures[0]
    cause = "No batch has loaded yet, so the mistake is probably in the set-up, not in a file."
    fix = (
        "Correct that transform, or what comes before it."
        if first.advice == FIX_THE_SAMPLE
        else first.advice
    )
    subject = f"{transform}, which fails on every sample that was tried"
    return Finding(
        first.code, Action.STOP, subject, (*first.details, cause), advise(fix), facts=first.facts
    )


class LoaderWatch:
    """Collects the failures of whichever loader trains, also after it was replaced by another.

    Args:
        trains: Says whether a loader is the one that the run trains on now.
    """

    def __init__(self, trains: Callable[[Any], bool], describe: DescribeFailure) -> None:
        self.trains = trains
        self._describe = describe
        self._failures: list[Finding] = []
        self._has_begun = False
        self._source: Any = None
        self._first_failures: list[Finding] | None = []  # None once a batch has loaded

    def start(self, patches: Patches) -> None:
        """Watch until ``patches`` closes. Workers that are already running cannot be reached."""
        patches.wrap(DataLoader, "_get_iterator", self._get_iterator)
        patches.set(_Active, "watch", self)

    def reaches(self, loader: Any) -> bool:
        """Return whether this loader's latest batch came through the tolerant dataset."""
        return self._source is not None and self._source() is loader

    def take_failures(self) -> list[Finding]:
        """Return the samples that were replaced since the last call."""
        failures, self._failures, self._has_begun = self._failures, [], True
        return failures

    def receive(self, loader: weakref.ref[Any], batch: Any, failures: Sequence[Finding]) -> Any:
        """Return the batch, or what stands for it if it is missing."""
        self._source = loader
        if not self._has_begun:  # a resumed run first reads past the batches that it has trained on
            self._failures = []
        if batch is not None or not failures:
            self._failures += failures
            self._first_failures = None
            return batch
        if self._first_failures is not None:
            self._first_failures = [*self._first_failures[-_TRIES:], *failures]
        stop = fails_on_all(self._first_failures or ())
        return self.missing_batch([stop] if stop else failures)

    def tolerant_dataset(self, loader: Any) -> Any:
        """Return what fetches in place of the loader's dataset, or None if nothing can."""
        if isinstance(loader.dataset, TolerantDataset) or not can_watch(loader):
            return None
        return TolerantDataset(loader.dataset, self._describe)

    def missing_batch(self, failures: Sequence[Finding]) -> MissingBatch:
        return MissingBatch(failures)

    def _get_iterator(self, stock: Callable[[Any], Any], loader: Any) -> Any:
        dataset = self.tolerant_dataset(loader)
        if dataset is None or not self.trains(loader):
            return stock(loader)
        with Patches() as patches:
            patches.set(loader, "dataset", dataset)
            patches.set(loader, "collate_fn", partial(_collate, loader.collate_fn))
            patches.set(loader, "worker_init_fn", partial(_init_worker, loader.worker_init_fn))
            iterator = stock(loader)
        # Weakly, as the iterator ends its workers when it is freed.
        iterator._next_data = partial(_next_data, weakref.ref(iterator), weakref.ref(loader))
        return iterator


def can_watch(loader: Any) -> bool:
    """Only a loader that fetches batches by their samples' indices can fetch another."""
    by_index = isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)
    return by_index and loader.batch_sampler is not None


class _Active:
    """Persistent workers outlive a run, so their iterator asks here who is watching now."""

    watch: LoaderWatch | None = None


class _Fetched(NamedTuple):
    """Samples or a batch on the way from a worker, with the failures met in loading them."""

    data: Any  # None if nothing could be loaded
    failures: Sequence[Finding]
    error: ExceptionWrapper | None = None  # what a stock worker would have sent


class _Failed(NamedTuple):
    """Stands for a sample until the rest of its batch has loaded."""

    dataset: TolerantDataset
    key: Any
    failure: Finding
    error: ExceptionWrapper | None


def _next_data(iterator: weakref.ref[Any], loader: weakref.ref[Any]) -> Any:
    live: Any = iterator()
    batch = type(live)._next_data(live)
    batch, failures, error = batch if isinstance(batch, _Fetched) else (batch, (), None)
    if error and is_caught(error.exc_type):
        error.reraise()
    if _Active.watch:
        return _Active.watch.receive(loader, batch, failures)
    if failures:  # no guard would report it, so fail as the stock loader does
        raise RuntimeError(render(replace(failures[0], action=Action.STOP), None))
    return batch


def _init_worker(stock: Callable[[int], None] | None, worker: int) -> None:
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)  # its own __setattr__ refuses
    if stock is not None:
        stock(worker)


def _collate(stock: Callable[[Any], Any], samples: Any) -> Any:
    if type(samples) is list:
        failed = next((sample for sample in samples if isinstance(sample, _Failed)), None)
        samples = failed.dataset.complete(samples) if failed else samples
    if not isinstance(samples, _Fetched):
        return stock(samples)
    if samples.data is None:
        return samples._replace(failures=[replace(f, action=Action.SKIP) for f in samples.failures])
    return samples._replace(data=stock(samples.data))


def read_past_failures(samples: Iterable[Any]) -> Iterator[Any]:
    """Hold a stream's failed sample back until a later one has loaded, which can replace it."""
    waiting: list[Any] = []
    for sample in samples:
        waiting.append(sample)
        if not isinstance(sample, _Failed) or len(waiting) == _TRIES:
            while waiting:
                yield waiting.pop(0)
    yield from waiting


class TolerantDataset:
    """Loads a sample that the sampler has already drawn, in place of one that raises.

    The batch keeps its size, which heads with per-sample collectives depend on.
    """

    def __init__(self, dataset: Any, describe: DescribeFailure) -> None:
        self.dataset = dataset
        self._describe = describe
        self._drawn: deque[Any] = deque(maxlen=_REMEMBERED)  # the latest keys that loaded

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        """While its iterator starts, a loader's own code finds this as ``self.dataset``."""
        if name == "__getitems__" and self.dataset.__getitems__:  # torch asks whether it is there
            return self._load_batch
        if name.startswith("__") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, key: Any) -> Any:
        try:
            sample = self.dataset[key]
        except Exception as error:
            return self._failed(error, key)
        self._drawn.append(key)
        return sample

    def complete(self, samples: list[Any]) -> _Fetched:
        """Replace the samples that failed."""
        return self._replace(samples, lambda key: self.dataset[key])

    def _load_batch(self, keys: Sequence[Any]) -> Any:
        load = self.dataset.__getitems__

        def tried(key: Any) -> Any:
            load([key])
            return key

        try:
            samples = load(keys)
        except Exception as error:
            self._failed(error, keys[0])  # raises what must pass
            results = [self._attempt(tried, key) for key in keys]
            if not any(isinstance(result, _Failed) for result in results):  # no one is at fault
                raise
        else:
            self._drawn.extend(keys)
            return samples
        self._drawn.extend(result for result in results if not isinstance(result, _Failed))
        fetched = self._replace(results, tried)
        return fetched._replace(data=fetched.data and load(fetched.data))

    def _replace(self, results: list[Any], load: Callable[[Any], Any]) -> _Fetched:
        failed = {place: item for place, item in enumerate(results) if isinstance(item, _Failed)}
        failures, results = [item.failure for item in failed.values()], list(results)
        for turn, (place, item) in enumerate(failed.items()):
            keys = self._candidates(item.key, in_batch=len(results) - len(failed))
            for key in islice(cycle(keys), turn, turn + min(len(keys), _TRIES)):
                results[place] = self._attempt(load, key)
                if not isinstance(results[place], _Failed):
                    break
                failures.append(results[place].failure)
        is_whole = not any(isinstance(result, _Failed) for result in results)
        return _Fetched(results if is_whole else None, failures, failed[min(failed)].error)

    def _candidates(self, key: Any, in_batch: int) -> list[Any]:
        """Those of the same batch come first: they share its fold, shard and aspect ratio.

        They are of the same part of a concatenation, so that labelled never turns into unlabelled.
        """
        drawn, index = list(self._drawn)[::-1], _as_index(key)
        ends = getattr(self.dataset, "cumulative_sizes", None) or []
        if index is None:  # a sampler's own key, which may hold the size of its batch's images
            return [] if ends else drawn[:in_batch]
        # The oldest first, as Detectron2 groups the latest into the same batch.
        earlier = drawn[in_batch : in_batch + 64][::-1]
        part = bisect.bisect_right(ends, index)
        indices = ((other, _as_index(other)) for other in drawn[:in_batch] + earlier)
        return [k for k, i in indices if i is not None and bisect.bisect_right(ends, i) == part]

    def _attempt(self, load: Callable[[Any], Any], key: Any) -> Any:
        try:
            return load(key)
        except Exception as error:
            return self._failed(error, key)

    def _failed(self, error: Exception, key: Any) -> _Failed:
        """Describe the error that is being handled, or raise it if it must pass."""
        if is_from_signal(error) or self._is_control_flow(error, key):
            raise error
        worker = get_worker_info()
        if worker is None and is_caught(type(error)):
            raise error
        detail = f"The dataset raised {error!r}"
        failure: Finding | None
        failure = Finding(Code.PIPELINE_ERROR, Action.REPLACE, f"sample {key}", (detail,))
        with ignoring_errors():
            failure = self._describe(error, key)
        if failure is None:
            raise error
        return _Failed(self, key, failure, _for_the_main_process(worker.id) if worker else None)

    def _is_control_flow(self, error: Exception, key: Any) -> bool:
        """Python's own ways to say that the data has ended."""
        index = _as_index(key)
        if isinstance(error, IndexError) and index is not None and hasattr(self.dataset, "__len__"):
            return index >= len(self.dataset)
        return isinstance(error, StopIteration)


def _as_index(key: Any) -> int | None:
    try:
        return operator.index(key)
    except TypeError:
        return None


def _for_the_main_process(worker: int) -> ExceptionWrapper | None:
    error = ExceptionWrapper(where=f"in DataLoader worker process {worker}")
    with ignoring_errors():  # a batch that cannot be pickled would never arrive
        pickle.dumps(error)
        return error
    return None
