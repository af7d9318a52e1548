"""The torch-only detector's loop on a device, by hand and under ``TrainGuard``."""

import logging
from contextlib import contextmanager
from pathlib import Path

import torch

from mmguard import TrainGuard
from tests.support.amp import grad_scaler
from tests.support.records import Record
from tests.support.torch_detector import Detector, detect


class Loop(Record):
    """``faults`` maps a step, counted from 1, to a function that is given the loop and the batch.

    If that returns a handle, such as a module hook's, it is removed after the step. Keep the style
    "softmax" for a NaN without the guard, as the others would ruin this process's CUDA context.

    Args:
        dtype: The name of the type to autocast to.
        scale: The first scale of a GradScaler.
        settings: For ``TrainGuard``.
    """

    def __init__(
        self, folder, device, style="softmax", adamw=False, dtype=None, scale=None, **settings
    ):
        super().__init__()
        torch.manual_seed(0)
        self.folder, self.device, self.dtype = Path(folder), device, dtype
        self.model = self.detector = Detector(style).to(device)
        if adamw:
            groups = [dict(params=[parameter]) for parameter in self.model.parameters()]
            self.optimizer = torch.optim.AdamW(groups, 1e-3)
        else:
            self.optimizer = torch.optim.SGD(self.model.parameters(), 0.005, momentum=0.9)
        self.scaler = scale and grad_scaler(device, scale)
        self.settings = {"checked_iterations": 2, **settings}
        self.results = []

    def loss_fn(self, batch):
        return detect(self.model, batch, self.dtype)

    @contextmanager
    def guard(self):
        """Give the function that takes a guarded step."""
        logger = logging.getLogger("mmguard")
        guard = TrainGuard(
            self.model, self.optimizer, self.folder, scaler=self.scaler, **self.settings
        )
        logger.addHandler(self)
        try:
            with guard:
                yield lambda batch: self.results.append(guard.step(self.loss_fn, batch))
        finally:
            logger.removeHandler(self)

    def guarded(self, data, faults=()):
        with self.guard() as step:
            for batch in self._with_faults(data, faults):
                step(batch)
        return self

    def by_hand(self, data, faults=()):
        """The loop of PyTorch's own recipes."""
        optimizer, scaler = self.optimizer, self.scaler
        window = self.settings.get("accumulation_steps", 1)
        clip = self.settings.get("max_grad_norm")
        for number, batch in enumerate(self._with_faults(data, faults), 1):
            loss = sum(self.loss_fn(batch).values()) / window
            (scaler.scale(loss) if scaler else loss).backward()
            if number % window:
                continue
            if scaler and clip:
                scaler.unscale_(optimizer)
            if clip:
                torch.nn.utils.clip_grad_norm_(self.model.parameters(), clip)
            if scaler:
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
            optimizer.zero_grad()
        return self

    def _with_faults(self, data, faults):
        for number, (images, targets) in enumerate(data, 1):
            batch = list(images), list(targets)
            handle = faults[number](self, batch) if number in faults else None
            yield batch
            if handle:
                handle.remove()

    @property
    def first_conv(self):
        return self.detector.backbone[0][0]

    @property
    def skipped(self):
        return [number for number, result in enumerate(self.results, 1) if result.skipped]

    @property
    def state(self):
        state = dict(self.detector.state_dict())
        for index, moments in self.optimizer.state_dict()["state"].items():
            state.update({f"optimizer.{index}.{key}": value for key, value in moments.items()})
        return {key: torch.as_tensor(value).cpu() for key, value in state.items()}


def without(data, *steps):
    return [batch for number, batch in enumerate(data, 1) if number not in steps]
