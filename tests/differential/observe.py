"""Train a composition of conventions, and note all that its user could see of the run."""

import hashlib
import logging
import random
import re
import signal
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import torch

import mmguard
from tests.differential.project import Project
from tests.support.records import Record, load, nonfinite


@dataclass
class Outcome:
    """Tensors are given as digests of their bytes.

    Attributes:
        ending: "finished", or the exception, which for ``SystemExit`` has the exit status.
        calls: How often each piece of the user's code ran, in each process.
        state: The weights, the buffers and the optimizer's state.
        files: The work folder without ``mmguard/``, with the weights in each checkpoint.
        random_numbers: The next number of each global generator.
        warnings: What mmguard logged as a warning or worse, and Python warnings from its code.
    """

    ending: str
    calls: dict
    state: dict
    files: dict
    random_numbers: tuple
    warnings: list
    has_heard_from_mmguard: bool
    is_healthy: bool


def observe(host, conventions, folder, guarded):
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)
    with _signal_handler_restored():
        project = Project(folder)
        for convention in conventions:
            convention.apply(project)
        build = import_module(f"tests.differential.hosts.{host}").build
        model, optimizer, logger, train = build(project, guarded)
        with _listening_to(logger) as log, warnings.catch_warnings(record=True) as caught:
            ending = _ending_of(train)
    weights = dict(model.named_parameters())
    state = dict(model.state_dict())
    for place, moments in optimizer.state_dict()["state"].items():
        state.update({f"optimizer.{place}.{key}": value for key, value in moments.items()})
    raised = [str(w.message) for w in caught if w.filename.startswith(mmguard.__path__[0])]
    return Outcome(
        ending=ending,
        calls=dict(project.calls()),
        state=_digests(state),
        files=_files(project.work_dir),
        random_numbers=(random.random(), np.random.rand(), torch.rand(()).item()),
        warnings=log.logged() + raised,
        has_heard_from_mmguard=bool(log.logged(logging.INFO)),
        is_healthy=ending == project.ending and bool(optimizer.state) and not nonfinite(weights),
    )


def _ending_of(train):
    try:
        train()
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        logging.getLogger(__name__).exception("The run ended here")  # shown if the test fails
        return repr(error)
    return "finished"


def _digests(tensors):
    return {name: hashlib.sha1(t.numpy().tobytes()).hexdigest() for name, t in tensors.items()}


def _files(work_dir):
    files = {}
    for path in work_dir.rglob("*"):
        name = path.relative_to(work_dir)
        if name.parts[0] != "mmguard":
            saved = load(path) if path.suffix == ".pth" else {}
            weights = saved.get("state_dict") or saved.get("model") or {}
            files[re.sub(r"\d{8}_\d{6}", "TIME", str(name))] = _digests(weights)
    return files


@contextmanager
def _signal_handler_restored():
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)


@contextmanager
def _listening_to(logger):
    log, level = Record(), logger.level
    logger.addHandler(log)
    logger.setLevel(logging.INFO)
    try:
        yield log
    finally:
        logger.removeHandler(log)
        logger.setLevel(level)
