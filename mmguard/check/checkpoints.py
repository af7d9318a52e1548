"""Read a checkpoint without downloading it, and see which of its tensors fit a module."""

from __future__ import annotations

import io
import os
import re
import weakref
from collections import Counter
from contextlib import contextmanager, redirect_stderr, suppress
from pathlib import Path
from typing import Any, Callable, Collection, Iterator, Mapping, NoReturn

import torch

from mmguard.diagnosis.incident import read_with
from mmguard.findings import GuardError, listing, one_line, quote
from mmguard.integrations.mmdet.framework import Framework, Skipped, Weights
from mmguard.patches import Patches

_DOWNLOADS = "http://", "https://", "torchvision://", "open-mmlab://", "openmmlab://", "mmcls://"


def without_downloads() -> Patches:
    def refuse(url: str, *args: Any, **kwargs: Any) -> NoReturn:
        raise Skipped(f"it would download {url}")

    return Patches().set(torch.hub, "download_url_to_file", refuse)


def is_on_this_machine(framework: Framework, file: str) -> bool:
    if "://" not in file:
        return os.path.exists(os.path.expanduser(file))
    with suppress(Skipped, GuardError):
        return bool(read_weights(framework, Weights(file, "", False)))
    return False


def read_weights(framework: Framework, weights: Weights) -> Mapping[str, Any]:
    """Use the run's own loader. Raises ``Skipped`` for a file that has not been downloaded yet."""
    file = weights.file
    if "://" in file:
        cache = os.path.join(torch.hub.get_dir(), "checkpoints")  # which a loader would make
        if not (file.startswith(_DOWNLOADS) and os.path.isdir(cache)):
            raise Skipped("it is not on this machine")
        try:
            with without_downloads(), redirect_stderr(io.StringIO()):
                content = framework.read_cached(file)
        except Exception as error:
            raise Skipped(quote(error)) from error
    else:
        try:
            content = read_with(
                lambda path: framework.read_cached(str(path)), Path(file).expanduser()
            )
        except GuardError as error:
            raise GuardError(
                one_line(error) if os.path.exists(file) else f"{file} is missing"
            ) from error
    if not (isinstance(content, dict) and isinstance(content.get("state_dict", content), dict)):
        raise GuardError(f"{file} does not contain a dict of weights")
    return content


def tensors_of(content: Mapping[str, Any], prefix: str = "") -> dict[str, torch.Tensor]:
    """Return a checkpoint's tensors under the names that its loader looks for."""
    start = re.escape(f"{prefix.rstrip('.')}.") if prefix else r"(?:module\.)?"
    pairs = ((re.match(start, str(k)), k, v) for k, v in content.get("state_dict", content).items())
    return {k[found.end() :]: v for found, k, v in pairs if found and torch.is_tensor(v)}


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    statistics = (item for item in module.named_buffers() if "running_" in item[0])
    return dict([*module.named_parameters(), *statistics])


def fitting(own: Mapping[str, torch.Tensor], stored: Mapping[str, torch.Tensor]) -> set[str]:
    return {name for name in own if name in stored and stored[name].shape == own[name].shape}


def arrived(own: Mapping[str, torch.Tensor], content: Any) -> float:
    """Return the share of the kernels that hold a stored one's values, under whichever name."""

    def mark(tensor: torch.Tensor) -> tuple[Any, ...]:
        return (*tensor.shape, *tensor.detach().reshape(-1)[:4].half().tolist())

    marks = {mark(tensor) for _, tensor in all_tensors(content) if tensor.dim() > 1}
    kernels = [tensor for tensor in own.values() if tensor.dim() > 1]
    return sum(mark(tensor) in marks for tensor in kernels) / max(1, len(kernels))


@contextmanager
def noting_lost_weights(lost: list[str]) -> Iterator[None]:
    """Add each file of a network that is read inside, and of which no new module holds a kernel.

    That counts modules outside the model too, as a teacher often is.
    """
    contents: dict[str, Any] = {}
    modules: list[weakref.ref[torch.nn.Module]] = []

    def load(stock: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        content = stock(f, *args, **kwargs)
        named = ((".".join(map(str, path)), tensor) for path, tensor in all_tensors(content))
        kernels = {key: value for key, value in named if key.endswith("weight") and value.dim() > 1}
        if len(kernels) > 1 and isinstance(f, (str, Path)):
            contents[str(f)] = kernels
        return content

    def create(stock: Callable[..., None], module: Any, *args: Any, **kwargs: Any) -> None:
        stock(module, *args, **kwargs)
        modules.append(weakref.ref(module))

    with Patches().wrap(torch, "load", load).wrap(torch.nn.Module, "__init__", create):
        yield
    alive = [module for module in (found() for found in modules) if module is not None]
    own = {str(id(value)): value for module in alive for value in module.parameters()}
    lost += [file for file, kernels in contents.items() if not arrived(own, kernels)]


def by_part(own: Collection[str], filled: Collection[str]) -> str:
    """Say how much of each of the model's parts is filled."""
    total, done = (Counter(name.partition(".")[0] for name in names) for names in (own, filled))
    return listing((f"{part} {done[part]} of {count}" for part, count in total.items()), 8)


def all_tensors(node: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[Any, torch.Tensor]]:
    if torch.is_tensor(node):
        yield path, node
    elif isinstance(node, Mapping) and len(path) < 3:
        for key, child in node.items():
            if key != "optimizer":
                yield from all_tensors(child, (*path, key))
