"""A replacement is a sample that the sampler drew, and the user's own handling comes first."""

import os
import signal
import time

import pytest
import torch
from torch.utils.data import (
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from mmguard.boundary import ErrorBoundary
from mmguard.integrations.mmdet.pipeline import describe_replaceable
from mmguard.patches import Patches
from mmguard.training.dataloader import LoaderWatch, MissingBatch

pytestmark = [pytest.mark.core, pytest.mark.mmdet2, pytest.mark.torch_new]


class Numbers:
    def __init__(self, bad=(2,), error=OSError, numbers=None):
        self.bad, self.error, self.numbers = bad, error, numbers or range(20)

    def __len__(self):
        return len(self.numbers)

    def __getitem__(self, index):
        number = self.numbers[index[0] if isinstance(index, tuple) else index]
        if number in self.bad:
            raise self.error()
        return number


class InBatches(Numbers):
    def __getitems__(self, indices):
        return [self[index] for index in indices]


class Loop:
    def run(self, loader):
        return [batch if isinstance(batch, dict) else batch.tolist() for batch in loader]


def guarded(loader):
    """Return an epoch's batches and failures. As in a run, the guard has wrapped the loop."""
    watch, running = LoaderWatch(lambda _: True, describe_replaceable), Loop()
    watch.take_failures()
    with Patches(ErrorBoundary()) as patches:
        watch.start(patches)
        patches.wrap(running, "run", lambda stock, *args: stock(*args))
        return running.run(loader), watch.take_failures()


SAMPLERS = {
    "fold": lambda data: SubsetRandomSampler(range(6)),
    "shard": lambda data: DistributedSampler(data, 2, 0, shuffle=False),
    "weights": lambda data: WeightedRandomSampler([1] * 6 + [0] * 14, 6, replacement=False),
}


@pytest.mark.parametrize("kind", [Numbers, InBatches])
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", SAMPLERS)
def test_only_the_failed_sample_changes_and_no_stream_moves(name, workers, kind):
    def epoch(data, run):
        torch.manual_seed(0)
        batches = run(DataLoader(data, 2, sampler=SAMPLERS[name](data), num_workers=workers))
        return batches, torch.rand(1).item()

    healthy, chance = epoch(kind(bad=()), Loop().run)
    (batches, failures), same_chance = epoch(kind(), guarded)
    assert batches == [[sum(b) - 2] * 2 if 2 in b else b for b in healthy]
    assert len(failures) == 1 and same_chance == chance


def test_the_only_labelled_sample_of_a_batch_is_replaced_by_a_labelled_one():
    data = ConcatDataset([Numbers(numbers=range(4)), Numbers(numbers=range(4, 20))])
    batches, _ = guarded(DataLoader(data, batch_sampler=[[0, 5, 6], [2, 7, 8]]))
    assert batches == [[0, 5, 6], [0, 7, 8]]


def test_a_samplers_own_key_is_taken_from_the_same_batch_only():
    keys = [[(0, 320), (1, 320)], [(2, 640), (3, 640)], [(2, 480)]]
    batches, _ = guarded(DataLoader(Numbers(), batch_sampler=keys))
    assert batches[:2] == [[0, 1], [3, 3]] and isinstance(batches[2], MissingBatch)


def test_with_nothing_drawn_yet_the_batch_is_missing_and_says_why():
    (missing, *rest), _ = guarded(DataLoader(Numbers(), 1, sampler=[2, 3, 2]))
    assert rest == [[3], [3]]
    with pytest.raises(KeyError, match="OSError"):
        missing["inputs"]


def test_the_end_of_the_data_passes():
    assert guarded(DataLoader(Numbers(error=StopIteration), 2)) == ([[0, 1]], [])
    with pytest.raises(IndexError):
        guarded(DataLoader(Numbers(), 2, sampler=[0, 20]))
    assert guarded(DataLoader(Numbers(error=IndexError), 2))[0][1] == [3, 3]


class Skipping(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        for _ in range(len(self)):
            try:
                yield next(batches)
            except (OSError, EOFError):
                continue
            except ValueError:
                print("a note before the end")
                raise


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_that_the_users_loader_catches_is_left_to_it(workers):
    loader = Skipping(Numbers(), 2, num_workers=workers)
    assert guarded(loader) == (Loop().run(loader), [])
    for other in (ValueError, ZeroDivisionError):
        batches, failures = guarded(Skipping(Numbers(error=other), 2, num_workers=workers))
        assert batches[1] == [3, 3] and len(failures) == 1


def test_a_try_around_the_whole_run_does_not_count():
    try:
        batches, _ = guarded(DataLoader(Numbers(), 2))
    except OSError:
        batches = []
    assert len(batches) == 10


@pytest.mark.parametrize("kind", [Numbers, InBatches])
def test_what_a_signal_handler_raises_is_no_failed_sample(kind):
    def handler(number, frame):
        raise TimeoutError

    def send():
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(5)

    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            guarded(DataLoader(kind(error=send), 2))
    finally:
        signal.signal(signal.SIGUSR1, before)
