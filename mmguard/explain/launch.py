"""Write the commands for MMDetection's scripts. Their paths hold wherever those are run."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping, Sequence

from mmguard.config.read import ABSENT, read_config
from mmguard.config.tree import value_at
from mmguard.explain.folder import own_config
from mmguard.explain.run import Run
from mmguard.explain.start import Start
from mmguard.findings import Finding, Fix
from mmguard.report.text import shell_word

HOOK = "NanGuardHook"
RUN_CHECK = "To look for the cause, run this in the folder that you train from"
# What the scripts set, and so may differ between two dumps of one config.
_SET_BY_SCRIPTS = {"resume", "resume_from", "auto_resume", "load_from", "work_dir", "launcher"}
_RESUME_SWITCH = re.compile(rb"""['"]--resume['"],[^)]*store_true""")
_SCOPES_WITH_RESUME_SWITCH = "mmseg", "mmrotate"  # for where the script is not at hand


class Launcher:
    """Starts a run as it was started before.

    Attributes:
        config_file: The dump of its config. None if the folder no longer has that.
        generation: 3 or 2 for MMDetection, and 0 for anything else.
    """

    def __init__(self, folder: Path, run: Run) -> None:
        self.run, self.folder = run, Path(os.path.abspath(folder))
        self.config_file, self.config = find_config(self.folder, run.last)
        self.generation = 0
        if "train_dataloader" in self.config:
            self.generation = 3
        elif "data" in self.config:
            self.generation = 2

    @property
    def resume_takes_a_file(self) -> bool:
        """Whether ``train`` can name a checkpoint. If not, the config's ``load_from`` must."""
        script = self._tools() / "train.py"
        if script.is_file():
            return not _RESUME_SWITCH.search(script.read_bytes())
        return self.config.get("default_scope") not in _SCOPES_WITH_RESUME_SWITCH

    def check(self, checkpoint: str = "") -> str:
        """``checkpoint`` is a word for the shell."""
        words = ["mmguard check", path_word(self.config_file)]
        if checkpoint:
            words += ["--checkpoint", checkpoint]
        if self.run.last.ranks > 1:
            words += ["--gpus", str(self.run.last.ranks)]
        return " ".join(words)

    def with_check(self, error: Finding) -> Finding:
        """Put this run's files into the ``mmguard check`` that the catalogue advises."""
        line, weights = self.run.last.config_line, self.config.get("load_from")
        if not (self.generation and (self.config_file or line)):
            return error
        advice = RUN_CHECK
        if not self.config_file:
            advice += f". CONFIG is your config, or its copy from line {line:,} of the log"
        checkpoint = shell_word(weights) if isinstance(weights, str) else "FILE"
        fixes = list(error.fixes)
        for index, fix in enumerate(fixes):
            if fix.advice.startswith("Run `mmguard check CONFIG"):
                command = self.check(checkpoint if "--checkpoint" in fix.advice else "")
                fixes[index] = Fix(f"{advice}:\n{command}")
        return replace(error, fixes=tuple(fixes))

    def test(self, checkpoint: Path) -> str:
        script = shell_word(self._tools() / "test.py")
        words = [script, path_word(self.config_file), path_word(checkpoint)]
        if self.generation == 3:
            return self._python([*words, "--work-dir", path_word(self.folder)], loads=True)
        metric = value_at(self.config, "evaluation.metric")
        metric = "bbox" if metric is ABSENT or not metric else metric
        metrics = metric if isinstance(metric, (list, tuple)) else [metric]
        return self._python([*words, "--eval", *map(shell_word, metrics)], loads=True)

    def train(self, config: Path | None, work_dir: Path, resume: Path | None, loads: bool) -> str:
        """tools/dist_train.sh would split a path at its spaces."""
        start = self.run.last
        words = [shell_word(self._tools() / "train.py"), path_word(config)]
        words += ["--work-dir", path_word(work_dir)]
        if resume:
            words.append("--resume" if self.generation == 3 else "--resume-from")
            words += [path_word(resume)] if self.resume_takes_a_file else []
        had_launcher = self.config.get("launcher", "none") != "none"
        if start.ranks > 1 or had_launcher or "Distributed training: True" in start.settings.text:
            # Without --use_env, torch 2 adds --local-rank, which many scripts do not know.
            launch = f"-m torch.distributed.launch --use_env --nproc_per_node={start.ranks}"
            words = [launch, *words, "--launcher pytorch"]
        return self._python(words, loads)

    def _python(self, words: Sequence[str], loads: bool) -> str:
        """``loads``: the script loads a checkpoint of the run, which is more than weights."""
        start, switches = self.run.last, []
        has_hook = HOOK in repr([self.config.get("custom_hooks"), self.config.get("default_hooks")])
        if start.is_guarded and not has_hook:
            switches.append("MMGUARD=1")
        if loads and start.settings.version("torch") >= (2, 6):
            switches.append("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1")
        if sys.platform == "win32":
            switches = [f'set "{switch}" &&' for switch in switches]
        return " ".join([*switches, "python", *words])

    def _tools(self) -> Path:
        """A checkout has them in tools/, and an installed toolbox within its package."""
        scope = str(self.config.get("default_scope", "mmdet"))
        has_own = any((p / "tools/train.py").is_file() for p in (Path(), *self.folder.parents))
        package = find_spec(scope) if scope.isidentifier() and not has_own else None
        if package and package.origin:
            root = Path(package.origin).parent
            is_same_generation = any(root.glob("registry*")) == (self.generation == 3)
            if is_same_generation and (root / ".mim/tools/train.py").is_file():
                return root / ".mim/tools"
        return Path("tools")


def path_word(path: Path | None) -> str:
    if path is None:
        return "CONFIG"
    whole = Path(os.path.abspath(path))
    is_short = Path("tools/train.py").is_file() and Path.cwd() in whole.parents
    return shell_word(whole.relative_to(Path.cwd()) if is_short else whole)


def find_config(folder: Path, start: Start) -> tuple[Path | None, Mapping[str, Any]]:
    """A later start may have overwritten the folder's copy. MMEngine also keeps one for each."""
    own = own_config(start)
    if not own:
        return None, {}
    files = [*sorted(folder.glob("*.py")), own]
    configs = {path: read_config(path) for path in files if os.access(path, os.R_OK)}
    dumps = {path: one for path, one in configs.items() if "model" in one and "_base_" not in one}
    for path, dump in dumps.items():
        keys = {*dump, *start.config} - _SET_BY_SCRIPTS
        if all(dump.get(key) == start.config.get(key) for key in keys):
            return path, dump
    if own in dumps:
        return own, dumps[own]
    return dumps.popitem() if len(dumps) == 1 and not start.config else (None, start.config)
