"""What the stages of one ``mmguard check`` share, and how it runs an experiment."""

from __future__ import annotations

import inspect
from contextlib import suppress
from typing import Any, Iterator, Sequence

from mmguard.check.project import Experiment, Failure, Rehearsal, Skipped
from mmguard.check.result import Review
from mmguard.check.search.clues import Clues
from mmguard.check.search.suspects import suspects
from mmguard.check.search.trials import Trials, untried
from mmguard.findings import Finding, Fix, GuardError, Severity, quote
from mmguard.integrations.mmdet.classes import class_names, configured_hook
from mmguard.integrations.mmdet.datasets import leaves_of


class Job:
    """``quick`` opens no image and no batch. Without ``rules``, nothing is tried."""

    def __init__(
        self, rehearsal: Rehearsal, review: Review, quick: bool, rules: Experiment | None = None
    ) -> None:
        self.rehearsal, self.review, self.quick = rehearsal, review, quick
        self.trials = rules and Trials(rehearsal, rules, _suspects)

    @property
    def label_options(self) -> tuple[int | None, Any]:
        """The hook's ``num_classes`` and ``ignore_labels``."""
        hook = configured_hook(self.rehearsal.config)
        return hook.get("num_classes"), hook.get("ignore_labels", ())

    def errors(self, *splits: str) -> list[Finding]:
        """Return those of these splits. "" stands for the config as a whole."""
        errors = (item for item in self.review.problems if item.severity is Severity.ERROR)
        return [item for item in errors if set(item.location.splits or [""]) & set(splits)]

    def perform(self, title: str, experiment: Experiment) -> bool:
        """Add what it finds, with the fixes tried. Return whether it ran to its end."""
        problems: list[Finding] = []
        try:
            for item in experiment(self.rehearsal):
                problems.append(item)
            return True
        except Failure as failure:
            self.review.add(
                [self.trials.explain(failure, experiment) if self.trials else untried(failure)]
            )
        except Skipped as reason:
            self.review.skip(title, str(reason))
        except GuardError:
            raise
        except Exception as error:  # what the user's code holds is not always what mmguard expects
            self.review.skip(title, f"it raised {quote(error)}")
        finally:
            self.review.add(self.confirmed(problems, experiment))
        return False

    def confirmed(self, problems: Sequence[Finding], check: Experiment) -> list[Finding]:
        trials = self.trials
        return [
            trials.confirm(p, problems, check)
            if trials and p.config_fixes and not p.is_tested
            else p
            for p in problems
        ]


def _suspects(rehearsal: Rehearsal, failure: Failure) -> Iterator[Fix]:
    setup, splits = rehearsal.setup, rehearsal.splits
    split = next(iter(failure.problem.location.splits or splits))
    root, classes = failure.scope.partition(".")[0].partition("[")[0], 0
    with suppress(Failure, Skipped):
        classes = len(class_names(leaves_of(rehearsal.dataset(split))[0]))
    parts = [failure.scope.partition("[")[0] if root == "data" else root]
    parts += ["total_epochs"] * (root == "runner")
    if failure.problem.location.splits and failure.depth:
        parts += [*setup.dialect.loader_keys(split), *["model"] * (failure.depth[0] > 0)]
    return suspects(
        Clues(
            failure.text,
            failure.scope,
            list(dict.fromkeys(parts)),
            rehearsal.config,
            rehearsal.file.authored,
            splits[split][0] if failure.problem.location.splits else "none",
            [key for name, (key, _) in splits.items() if name != split],
            setup.dialect.batch_setting(rehearsal.config, split) if failure.depth else None,
            classes,
            setup.registered_names(),
            lambda node: _arguments(setup.registered_class(node)),
            lambda node: "get_indexes" in dir(setup.registered_class(node)),
        )
    )


def _arguments(kind: Any) -> list[str]:
    """Return those of its constructor, and of the ones that it hands ``**kwargs`` on to."""
    names: list[str] = []
    for base in getattr(kind, "__mro__", ())[:-1]:
        if "__init__" in vars(base):
            parameters = inspect.signature(base.__init__).parameters.values()
            names += [item.name for item in parameters if item.kind is not item.VAR_KEYWORD]
            if all(item.kind is not item.VAR_KEYWORD for item in parameters):
                break
    return [name for name in names if name not in ("self", "args")]
