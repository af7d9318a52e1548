"""A config with the parts that are built from it, for experiments to work on."""

from __future__ import annotations

import copy
import re
from typing import Any, Callable, Iterable, Mapping, TypeVar

import torch

from mmguard.config.files import NO_FILE, ConfigFile
from mmguard.config.tree import changed, differences, value_at
from mmguard.diagnosis.sites import error_site
from mmguard.errors import advice_for
from mmguard.findings import Code, Finding, Position, Severity, one_line, quote
from mmguard.integrations.mmdet import sources
from mmguard.integrations.mmdet.datasets import copy_of
from mmguard.report.problems import problem
from mmguard.training.oom import is_out_of_memory

_Part = TypeVar("_Part")
_NEEDS_NETWORK = re.compile(r"it would download|huggingface\.co|[Oo]ffline mode")
_NEEDS_GPU = re.compile(r"(?i)\bcuda\b|\bgpus?\b|\bcpu\b.*not (found|supported)|not.* (on|for) cpu")


class Skipped(Exception):
    """An experiment cannot tell anything here. Its text says why, and follows "as"."""


class Failure(Exception):
    """The run would raise here.

    Attributes:
        text: The error's message.
        scope: The key path of the part that failed.
        depth: How far it came. A change that gets further is a step towards the fix.
    """

    def __init__(self, found: Finding, text: str, scope: str, depth: tuple[int, ...] = ()) -> None:
        super().__init__(text)
        self.problem, self.text, self.scope, self.depth = found, text, scope, depth


def failure(
    error: Exception, code: Code, subject: str, scope: str, model: Any = None, **more: Any
) -> Exception:
    """Return what to raise for an error of the user's set-up, or for one of this machine."""
    if isinstance(error, (Skipped, Failure)) and not _NEEDS_NETWORK.search(str(error)):
        return error
    if _NEEDS_NETWORK.search(str(error)):
        return Skipped("it would download weights")
    if "process group has not been initialized" in str(error):
        return Skipped("it needs a launcher")
    if scope == "model" and (is_out_of_memory(error) or _NEEDS_GPU.search(str(error))):
        return Skipped(f"it does not run on this CPU ({one_line(error)})")
    site, depth = error_site(error), more.pop("depth", ())
    is_inner = site.modules and type(site.modules[0]) is not type(model)  # it may be a copy
    module = site.module_name(model) if model and is_inner else ""
    lines = [quote(error), f"In the module {module}." * bool(module), *site.describe()]
    fix = advice_for(error)
    scope = f"{scope}.{module}" if module else scope
    found = problem(Severity.ERROR, code, subject, *lines, fix=fix, **more)
    return Failure(found, " ".join([quote(error), str(site.line or "")]), scope, depth)


class Rehearsal:
    """Builds each part once, when it is first needed.

    Attributes:
        setup: The generation's module of that name.
        config: In plain dicts.
        checkpoint: Weights that the user means to test.
        steps: What was done and measured, a sentence each.
        original: The user's own config, if this is a trial of a change to it.
        load_weights: Gives the model of a trial the weights that this one has been given.
        is_live: Whether the parts are a runner's. They are given, and only read.
    """

    is_live = False

    def __init__(
        self,
        setup: Any,
        config: Mapping[str, Any],
        file: ConfigFile = NO_FILE,
        checkpoint: str | None = None,
        gpus: int | None = None,
    ) -> None:
        self.setup, self.config, self.file = setup, config, file
        self.checkpoint, self.gpus = checkpoint, gpus
        self.steps: list[str] = []
        self.original: Rehearsal | None = None
        self.progress: Callable[[str, int, int], None] = lambda *_: None
        self.load_weights: Experiment = lambda _: ()
        self._parts: dict[Any, Any] = {}

    def changed(self, changes: Mapping[str, Any]) -> Rehearsal:
        """Return a trial. It shares the parts that the changes leave alone."""
        config = changed(self.config, changes)
        trial = Rehearsal(self.setup, config, self.file, self.checkpoint, self.gpus)
        trial.original = self.original or self
        return trial

    @property
    def model(self) -> Mapping[str, Any]:
        """The model's settings."""
        settings = self.config.get("model")
        return settings if isinstance(settings, Mapping) else {}

    @property
    def splits(self) -> dict[str, tuple[str, Any]]:
        """Each split's key path in the config, and its dataset's settings."""
        return {
            split: (self.key_of(split), part)
            for split, part in self.setup.dialect.datasets(self.config).items()
        }

    def key_of(self, split: str) -> str:
        return str(self.setup.dialect.dataset_key.format(split))

    def once(self, name: Any, make: Callable[[], _Part]) -> _Part:
        """Keep the result of ``make``, or the reason that there is none."""
        if name not in self._parts:
            try:
                self._parts[name] = make()
            except (Skipped, Failure) as error:
                self._parts[name] = error
        part = self._parts[name]
        if isinstance(part, Exception):
            raise part
        return part

    def give(self, name: Any, part: Any) -> None:
        """Supply a part, or with a ``Skipped`` the reason to do without."""
        self._parts[name] = part

    def dataset(self, split: str) -> Any:
        return self.once(("dataset", split), lambda: self._build_dataset(split))

    def has_dataset(self, split: str) -> bool:
        """Return whether it has been built, here or for the original."""
        built = (self.original or self)._parts.get(("dataset", split))
        return built is not None and not isinstance(built, Exception)

    def adapter(self) -> Any:
        """The model, on a CPU. The weights' experiment loads into it whatever the run would."""
        return self.once("adapter", self._build_adapter)

    def own_adapter(self) -> Any:
        """Stop sharing the original's model, for a trial that loads weights."""
        if self.original and self.adapter() is self.original._parts.get("adapter"):
            self.give("adapter", self._new_adapter())
        return self.adapter()

    def scorer(self, split: str) -> Any:
        return self.once(("scorer", split), lambda: self._build_scorer(split))

    def _shares(self, *keys: str) -> Rehearsal | None:
        """Return the original, if it has the same settings at these key paths."""
        other = self.original
        pairs = ((value_at(other.config, k), value_at(self.config, k)) for k in keys if other)
        return None if any(any(differences(*pair, "setting")) for pair in pairs) else other

    def _build_dataset(self, split: str) -> Any:
        if split not in self.splits:
            raise Skipped(f"there is no {split} dataset")
        key, settings = self.splits[split]
        self.progress(f"Building the {split} dataset", 0, 0)
        try:
            return self._with_other_pipelines(split) or self.setup.build_dataset(settings, split)
        except Exception as error:
            subject, where = "the dataset cannot be built", dict(settings=(key,), splits=(split,))
            raise failure(error, Code.BUILD_ERROR, subject, key, **where) from error

    def _with_other_pipelines(self, split: str) -> Any:
        """Spare a trial the reading of the annotations, where it can do without."""
        if not (self.original and self.has_dataset(split)):
            return None
        key, settings = self.splits[split]
        leaves = dict(sources.leaves(settings, key))
        for path in differences(self.original.splits[split][1], settings, key):
            if not path.startswith(tuple(f"{leaf}.pipeline" for leaf in leaves)):
                return None
        pipelines = (leaf.get("pipeline", []) for leaf in leaves.values())

        def renew(part: Any, is_leaf: bool) -> None:
            if is_leaf:
                part.pipeline = type(part.pipeline)(self.setup.as_settings(next(pipelines)))

        return copy_of(self.original.dataset(split), renew)

    def _build_adapter(self) -> Any:
        original = self._shares("model", "data_preprocessor", *self.setup.dialect.weight_keys)
        if original:
            return original.adapter()
        self.give("adapter", self._new_adapter())
        if self.original:
            list(self.original.load_weights(self))
        return self.adapter()

    def _new_adapter(self) -> Any:
        self.progress("Building the model", 0, 0)
        torch.manual_seed(20_171)  # not 0, which the user's own checkpoint may have begun with
        try:
            return self.setup.build_adapter(self.setup.as_settings(self.config), Position(1, 1, 1))
        except Exception as error:
            subject = "the model cannot be built"
            raise failure(error, Code.BUILD_ERROR, subject, "model", settings=("model",)) from error

    def _build_scorer(self, split: str) -> Any:
        key, dataset = self.setup.dialect.metric_key.format(split), self.dataset(split)
        original = self._shares(key)
        if original and not isinstance(
            original._parts.get(("scorer", split), Skipped()), Exception
        ):
            scorer = copy.copy(original.scorer(split))
            scorer.use(dataset)
            return scorer
        try:
            return self.setup.Scorer.build(self.config, split, dataset)
        except Exception as error:
            subject, where = "the evaluator cannot be built", dict(settings=(key,), splits=(split,))
            raise failure(error, Code.METRIC_ERROR, subject, key, **where) from error


Experiment = Callable[[Rehearsal], Iterable[Finding]]
