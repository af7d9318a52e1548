"""Whatever a signal handler raises passes every boundary."""

import functools
import os
import signal
import time

import pytest

from mmguard.boundary import ErrorBoundary, ignoring_errors, is_from_signal, shielded
from mmguard.patches import Patches
from mmguard.signals import is_in_a_handler

pytestmark = [pytest.mark.core, pytest.mark.torch_new]


class Preempted(Exception):
    pass


def plain(number, frame):
    raise Preempted


def restoring(*arguments):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    raise Preempted


class Job:
    def method(self, number, frame):
        del number, frame
        raise Preempted

    def __call__(self, number, frame):
        del number, frame
        raise Preempted


def with_a_job(job, number, frame):
    del number, frame
    raise Preempted


HANDLERS = [plain, restoring, Job().method, Job(), functools.partial(with_a_job, "job")]


@pytest.fixture
def interrupt(request):
    before = signal.signal(signal.SIGUSR1, getattr(request, "param", plain))

    def send(*_):
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(5)

    yield send
    signal.signal(signal.SIGUSR1, before)


class Part:
    def __init__(self, boundary):
        self._boundary = boundary

    @shielded
    def call(self, function):
        function()

    def work(self, first=1, second=2):
        return first + second


@pytest.mark.parametrize("interrupt", HANDLERS, indirect=True)
@pytest.mark.parametrize("place", ["optional", "any", "essential", "ignored", "method", "wrapper"])
def test_it_passes_and_the_guard_stays_on(interrupt, place):
    said = []
    boundary = ErrorBoundary(said.append)
    part = Part(boundary)
    blocks = {
        "optional": boundary.optional("do it", ""),
        "any": boundary.optional("do it", "", any_error=True),
        "essential": boundary.essential(),
        "ignored": ignoring_errors(),
    }
    with pytest.raises(Preempted), Patches(boundary) as patches:
        if place == "method":
            part.call(interrupt)
        elif place == "wrapper":
            patches.wrap(part, "work", interrupt)
            part.work()
        else:
            with blocks[place]:
                interrupt()
    assert not said and not boundary.is_off


def test_an_error_that_was_made_from_it_passes_too(interrupt):
    def build():
        try:
            interrupt()
        except Exception as error:
            raise ValueError("cannot build") from error

    with pytest.raises(ValueError), ignoring_errors():
        build()


def test_the_same_class_without_a_signal_is_an_ordinary_error(interrupt):
    def fail():
        raise Preempted

    def is_recognised():
        try:
            fail()
        except Preempted as error:
            return is_from_signal(error)

    assert not is_recognised()
    try:
        interrupt()
    except Preempted as error:
        assert is_from_signal(error)
        assert not is_recognised()  # as when the user trains on from here


def test_code_can_tell_that_a_handler_called_it(interrupt):
    seen = []

    def handler(number, frame):
        seen.append(is_in_a_handler())
        signal.signal(number, signal.SIG_IGN)
        seen.append(is_in_a_handler(read_locals=True))
        raise Preempted

    signal.signal(signal.SIGUSR1, handler)
    with pytest.raises(Preempted):
        interrupt()
    assert seen == [True, True] and not is_in_a_handler(read_locals=True)


def test_arguments_that_a_wrapper_does_not_expect_cost_only_that_call():
    said, seen = [], []
    boundary = ErrorBoundary(said.append)
    part = Part(boundary)
    with Patches(boundary) as patches:
        patches.wrap(part, "work", lambda stock, value: seen.append(value) or stock(value))
        assert [part.work(second=5), part.work(3, 4), part.work(7)] == [6, 7, 9]
    assert seen == [7] and len(said) == 1 and not boundary.is_off
