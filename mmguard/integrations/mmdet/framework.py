"""What ``mmguard check`` needs of a framework, and the values that they exchange.

``mmengine/setup.py`` and ``mmcv1/setup.py`` implement ``Framework``.
"""

from __future__ import annotations

from typing import (
    TYPE_CHECKING,
    Any,
    Callable,
    Collection,
    ContextManager,
    Iterator,
    Mapping,
    NamedTuple,
    Sequence,
)

import torch
from typing_extensions import Protocol

from mmguard.config.dialects import Config, Dialect
from mmguard.config.tree import keys_of, walk
from mmguard.data.source import Metric, Source
from mmguard.findings import Position, counted
from mmguard.integrations import installed_generation
from mmguard.integrations.mmdet.adapter import DetectorAdapter
from mmguard.integrations.mmdet.scoring import BaseScorer
from mmguard.patches import Patches
from mmguard.targets.samples import Sample

if TYPE_CHECKING:
    from mmguard.integrations.mmdet.hook_checks import AnyRunner

_OF_TORCH = ".pth", ".pt", ".ckpt", ".tar", ".bin"  # for any other, a backbone has a reader


class Skipped(Exception):
    """A check cannot tell anything here. Its text gives the reason, and follows "because"."""


class Weights(NamedTuple):
    """A file that the run loads.

    Attributes:
        exact: False for fine-tuning, where a head may differ.
        part: The module that it is loaded into, by an ``init_cfg``; empty for the whole model.
        prefix: That of the keys to take.
    """

    file: str
    setting: str
    exact: bool
    part: str = ""
    prefix: str = ""

    @property
    def is_init(self) -> bool:
        return self.setting.startswith("model.")

    @property
    def is_of_torch(self) -> bool:
        return self.file.endswith(_OF_TORCH)


class Curve(NamedTuple):
    """A run's learning rate. Each of ``points`` is an iteration, from 0, and the rate from there.

    Attributes:
        full: The optimizer's own rate, before any scheduler.
        known: How many of the iterations were stepped through.
        epochs: 0 for an iteration-based run.
    """

    points: Sequence[tuple[int, float]]
    full: float
    iterations: int
    known: int
    epochs: int

    @property
    def peak(self) -> tuple[int, float]:
        top = max(lr for _, lr in self.points)
        return next(point for point in self.points if not point[1] < top * (1 - 1e-6))

    def when(self, iteration: int) -> str:
        epoch = iteration * self.epochs // self.iterations + 1
        return f"iteration {iteration + 1:,}" + (f" (epoch {epoch})" if self.epochs else "")

    def __str__(self) -> str:
        (step, peak), last = self.peak, self.points[-1][1]
        end = f"ends at {last:.3g} after {counted(self.iterations, 'iteration')}"
        if self.known < self.iterations:
            end = f"is {last:.3g} at {self.when(self.known - 1)}, where the simulation stopped"
        return f"The learning rate peaks at {peak:.3g} at {self.when(step)}, and {end}."


class ScratchRun(NamedTuple):
    """A real runner that has not started yet. ``hooks`` is its own list."""

    train: Callable[[], object]
    loader: object
    hooks: list[object]
    optimizers: Sequence[torch.optim.Optimizer]


class Framework(Protocol):
    """A config is in plain dicts. Datasets, samples, batches and runners are the framework's."""

    @property
    def dialect(self) -> Dialect: ...

    @property
    def config_class(self) -> type[Any]: ...

    @property
    def scorer_class(self) -> type[BaseScorer]: ...

    # Configs
    def isolated(self) -> ContextManager[object]:
        """Enclose a check, and put the framework's global state back afterwards."""

    def read_config(self, file: str) -> Any: ...
    def merge_options(self, config: Any, options: Sequence[str]) -> Any: ...
    def activate(self, config: Any) -> Any: ...
    def as_settings(self, value: object) -> Any: ...
    def registered_names(self) -> list[str]: ...
    def registered_class(self, settings: Config) -> Any: ...

    # Data
    def dataset_class(self, settings: Config) -> Any: ...
    def describe(self, split: str, key_path: str, kind: object, settings: Config) -> Source: ...
    def metrics(self, config: Config, split: str) -> Iterator[Metric]: ...
    def build_dataset(self, settings: object, split: str) -> Any: ...
    def unfiltered(self, dataset: Any) -> Any: ...
    def collate(self, config: Config, split: str, samples: Sequence[Any]) -> Any: ...
    def read_batch(self, batch: object) -> list[Sample]: ...
    def metainfo(self, sample: Any) -> Mapping[str, Any]: ...
    def as_test_batch(self, batch: Any) -> Any: ...
    def box_tensors(self, batch: Any) -> list[torch.Tensor]: ...

    # The model, its weights and its schedule
    def build_adapter(
        self, config: Any, position: Position, files: Collection[str] = ()
    ) -> DetectorAdapter: ...
    def starting_weights(self, config: Config) -> Weights | None: ...
    def download_url(self, source: str) -> str: ...
    def read_cached(self, url: str) -> Any: ...
    def load_weights(self, model: torch.nn.Module, content: Mapping[str, Any]) -> None: ...
    def evaluation_step(self, model: torch.nn.Module, split: str, batch: Any) -> Any: ...
    def run_length(self, config: Config) -> tuple[str, int] | None: ...
    def configured_curve(self, config: Config, epoch_length: int, batch: int) -> Curve | None: ...
    def scratch_run(
        self, settings: Config, model: torch.nn.Module, datasets: Config, patches: Patches
    ) -> ScratchRun: ...

    # A runner that is about to start. These only read.
    def live_config(self, runner: AnyRunner) -> Config: ...
    def live_file(self, runner: AnyRunner) -> str | None: ...
    def live_length(self, runner: AnyRunner) -> tuple[str, int]: ...
    def live_curve(self, runner: AnyRunner) -> Curve | None: ...
    def live_settings(self, dataset: object) -> dict[str, Any]: ...
    def live_validation(self, runner: AnyRunner) -> Iterator[tuple[Any, Metric]]: ...
    def live_metric_images(self, runner: AnyRunner) -> Mapping[Any, Any] | None: ...


def installed_framework() -> Framework:
    if installed_generation() == "mmengine":
        from mmguard.integrations.mmengine import setup as mmengine_setup

        return mmengine_setup
    from mmguard.integrations.mmcv1 import setup as mmcv1_setup

    return mmcv1_setup


def configured_inits(model: Config) -> Iterator[Weights]:
    """Return the pretrained weights that the parts of a model name."""
    for path, node in walk(model, "model"):
        part = ".".join(map(str, keys_of(path)[1:]))
        if str(node.get("pretrained")).endswith(_OF_TORCH) or "://" in str(node.get("pretrained")):
            target = f"{part}.backbone".lstrip(".") if "backbone" in node else part
            yield Weights(node["pretrained"], f"{path}.pretrained", False, target)
        for key, start in walk(node.get("init_cfg"), f"{path}.init_cfg"):
            if isinstance(start.get("checkpoint"), str):
                yield Weights(start["checkpoint"], key, False, part, start.get("prefix") or "")
        if isinstance(node.get("teacher_ckpt"), str):
            yield Weights(node["teacher_ckpt"], f"{path}.teacher_ckpt", False, "teacher_model")
