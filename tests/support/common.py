"""What runs of both generations share: their records, their comparison, and planted faults."""

import json
import logging
from importlib.util import find_spec

import torch

V2 = bool(find_spec("mmcv") and find_spec("mmcv.runner"))
if V2:
    from mmcv.runner import Hook
else:
    from mmengine.hooks import Hook

# Most runs have six iterations. This way they have both kinds: checked by operation, and not.
GUARD = dict(type="NanGuardHook", checked_iterations=2)
SGD = dict(type="SGD", lr=0.005, momentum=0.9, weight_decay=1e-4)
ADAMW = dict(type="AdamW", lr=1e-3, weight_decay=0.05)


def image(root, number):
    return str(root / f"JPEGImages/train_{number:03}.jpg")


class Record(logging.Handler):
    """A run's log and findings. Subclasses give ``folder`` and ``state``."""

    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append(record)

    def logged(self, least=logging.WARNING):
        messages = (r.getMessage() for r in self.records if r.levelno >= least)
        return [message for message in messages if message.startswith("mmguard")]

    @property
    def journal(self):
        return read_journal(self.folder / "mmguard/findings.jsonl")

    @property
    def findings(self):
        return [record for record in self.journal if record["kind"] == "finding"]

    @property
    def codes(self):
        return [finding["code"] for finding in self.findings]

    @property
    def counters(self):
        return [record for record in self.journal if record["kind"] == "summary"][-1]["counters"]

    @property
    def incidents(self):
        return sorted(self.folder.glob("mmguard/*incident_*"))

    @property
    def poisoned(self):
        return nonfinite(self.state)


def read_journal(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()] if path.exists() else []


def nonfinite(tensors):
    return [name for name, tensor in tensors.items() if not torch.isfinite(tensor).all()]


def differences(one, other):
    """Name the tensors that are not the same in two runs, bit for bit."""
    one, other = one.state, other.state
    assert one.keys() == other.keys()
    return [key for key in one if one[key].numpy().tobytes() != other[key].numpy().tobytes()]


def harm(unguarded):
    """Train, and give the error or the tensors that ended non-finite."""
    try:
        return unguarded.train().poisoned
    except (IndexError, RuntimeError, ValueError) as error:
        return str(error)


def load(checkpoint):
    return torch.load(checkpoint, map_location="cpu", weights_only=False)


class At(Hook):
    """Calls ``fault(runner, batch)`` before some iterations, counted from 1.

    If that returns a handle, such as a module hook's, it is removed after the iteration.
    """

    def __init__(self, iterations, fault):
        self.iterations = [iterations] if isinstance(iterations, int) else iterations
        self.fault = fault
        self.handle = None

    def before_train_iter(self, runner, batch_idx=None, data_batch=None):
        if runner.iter + 1 in self.iterations:
            self.handle = self.fault(runner, runner.data_batch if V2 else data_batch)

    def after_train_iter(self, runner, *args, **kwargs):
        if self.handle is not None:
            self.handle.remove()
            self.handle = None
