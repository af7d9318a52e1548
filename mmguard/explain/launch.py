"""Write the commands for MMDetection's scripts. Their paths hold wherever those are run."""

from __future__ import annotations

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Mapping, Sequence

from mmguard.config.read import ABSENT, read_config
from mmguard.config.tree import value_at
from mmguard.explain.folder import own_config
from mmguard.explain.run import Run
from mmguard.explain.start import Start
from mmguard.report.text import shell_word

HOOK = "NanGuardHook"
# What the scripts set, and so may differ between two dumps of one config.
_SET_BY_SCRIPTS = {"resume", "resume_from", "auto_resume", "load_from", "work_dir", "launcher"}


class Launcher:
    """Starts a run as it was started before.

    Attributes:
        config_file: The dump of its config. None if the folder no longer has that.
        generation: 3 or 2 for MMDetection, and 0 for anything else.
    """

    def __init__(self, folder: Path, run: Run) -> None:
        self.run, self.folder = run, Path(os.path.abspath(folder))
        self.config_file, self.config = _find_config(self.folder, run.last)
        self.generation = 0
        if "train_dataloader" in self.config:
            self.generation = 3
        elif "data" in self.config:
            self.generation = 2

    def check(self, checkpoint: Path | None = None) -> str:
        weights = f" --checkpoint {path_word(checkpoint)}" if checkpoint else ""
        return f"mmguard check {path_word(self.config_file)}{weights}"

    def test(self, checkpoint: Path) -> str:
        words = [path_word(self.config_file), path_word(checkpoint)]
        if self.generation == 3:
            return self._command("test.py", [*words, "--work-dir", path_word(self.folder)], 1)
        metric = value_at(self.config, "evaluation.metric")
        metric = "bbox" if metric is ABSENT or not metric else metric
        metrics = metric if isinstance(metric, (list, tuple)) else [metric]
        return self._command("test.py", [*words, "--eval", *map(shell_word, metrics)], 1)

    def train(self, config: Path | None, work_dir: Path, resume: Path | None) -> str:
        words = [path_word(config), "--work-dir", path_word(work_dir)]
        if resume:
            words += ["--resume" if self.generation == 3 else "--resume-from", path_word(resume)]
        return self._command("train.py", words, self.run.last.ranks)

    def _command(self, script: str, words: Sequence[str], ranks: int) -> str:
        """tools/dist_train.sh would split a path at its spaces."""
        path = shell_word(self._tools() / script)
        has_hook = HOOK in repr([self.config.get("custom_hooks"), self.config.get("default_hooks")])
        python = "MMGUARD=1 python" if self.run.last.is_guarded and not has_hook else "python"
        if ranks == 1:
            return " ".join([python, path, *words])
        launcher = f"{python} -m torch.distributed.launch --nproc_per_node={ranks}"
        return " ".join([launcher, path, *words, "--launcher pytorch"])

    def _tools(self) -> Path:
        """A checkout has them in tools/, and an installed MMDetection within its package."""
        package = None if Path("tools/train.py").is_file() else find_spec("mmdet")
        if package and package.origin and self.config.get("default_scope", "mmdet") == "mmdet":
            root = Path(package.origin).parent
            is_same_generation = (root / "registry.py").exists() == (self.generation == 3)
            is_in_checkout = any((p / "tools/train.py").is_file() for p in self.folder.parents)
            has_tools = (root / ".mim/tools/train.py").is_file()
            if is_same_generation and has_tools and not is_in_checkout:
                return root / ".mim/tools"
        return Path("tools")


def path_word(path: Path | None) -> str:
    if path is None:
        return "CONFIG"
    whole = Path(os.path.abspath(path))
    is_short = Path("tools/train.py").is_file() and Path.cwd() in whole.parents
    return shell_word(whole.relative_to(Path.cwd()) if is_short else whole)


def _find_config(folder: Path, start: Start) -> tuple[Path | None, Mapping[str, Any]]:
    """A later start may have overwritten the folder's copy. MMEngine also keeps one for each."""
    own = own_config(start)
    if not own:
        return None, {}
    own = Path(os.path.abspath(own))
    configs = {path: read_config(path) for path in [*sorted(folder.glob("*.py")), own]}
    dumps = {path: one for path, one in configs.items() if "model" in one and "_base_" not in one}
    for path, dump in dumps.items():
        keys = {*dump, *start.config} - _SET_BY_SCRIPTS
        if all(dump.get(key) == start.config.get(key) for key in keys):
            return path, dump
    if own in dumps:
        return own, dumps[own]
    return dumps.popitem() if len(dumps) == 1 and not start.config else (None, start.config)
