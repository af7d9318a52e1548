"""Changes that may end an error. None is advice until a trial has passed with it."""

from __future__ import annotations

import difflib
import re
from functools import partial
from itertools import chain, permutations
from typing import Any, Iterator

from mmguard.check.rules.input_scale import IMAGENET
from mmguard.check.rules.metric import save_best_by
from mmguard.check.search import pipeline_suspects as pipelines
from mmguard.check.search.clues import Clues
from mmguard.check.search.pipeline_suspects import is_steps
from mmguard.config.read import ABSENT
from mmguard.config.tree import changed, differences, entries, type_name, value_at, walk
from mmguard.diagnosis.stock_code import is_users_addition
from mmguard.findings import Fix, listing
from mmguard.integrations.mmdet.classes import class_changes

_CLASS_COUNT = re.compile(r"num_\w*classes")
_COUNTS = "num_queries", "num_query", "topk", "max_per_img", "nms_pre", "candidate_topk"


def suspects(clues: Clues) -> Iterator[Fix]:
    """What the error itself points at comes first, then the user's own changes, then the rest."""
    pointed = (
        _names,
        _arguments,
        _brackets,
        _no_rule,
        _no_preprocessor,
        _classes,
        _single_values,
        _sides,
        partial(_numbers, near=True),
    )
    of_the_data = pipelines.missing_fields, pipelines.unwrapped_mixing, pipelines.wrong_evaluation
    rest = _unfed_parts, _overrides, _numbers, _usual, pipelines.each_transform, _swapped_parts
    fixes = (fix for kind in (*pointed, *of_the_data, *rest) for fix in kind(clues))
    return (fix for fix in fixes if fix.changes and not _replaces_own_part(clues, fix))


def _replaces_own_part(clues: Clues, fix: Fix) -> bool:
    """The error would go with the user's neck or loss, but that is what they want to train."""
    for path, new in fix.changes.items():
        kept = {type_name(node) for _, node in walk(new)}
        for _, node in walk(value_at(clues.config, path) if path.startswith("model.") else None):
            kind = "type" in node and clues.framework.registered_class(node)
            if kind and type_name(node) not in kept and is_users_addition(kind.__init__):
                return True
    return False


def _no_rule(clues: Clues) -> Iterator[Fix]:
    for path, key, value in clues.settings():
        if key == "save_best" and isinstance(value, str) and "infer the rule" in clues.text:
            yield save_best_by(path, value)


def _names(clues: Clues) -> Iterator[Fix]:
    """A class that does not exist. A setting may be only a part of its name, as a policy is."""
    found = re.search(r"([\w.]+) is not in the", clues.text)
    if not found:
        return
    missing, known = found[1].lower(), clues.framework.registered_names()
    lower = {name.lower(): name for name in known}
    for _, key, value in clues.settings():
        start, own, end = missing.partition(str(value).lower() or " ")
        if own and (key == "policy" or (key == "type" and not start + end)):
            scoped = [name for name in known if name.endswith(f".{value}")]
            near = difflib.get_close_matches(missing, lower, 2, 0.85)
            names = [lower[w][len(start) : len(w) - len(end)] for w in near if w.endswith(end)]
            for name in (*scoped, *names):
                advice = f"{value} is not registered. Did you mean {name}?"
                yield Fix(advice, _wherever(clues, key, value, name))


def _arguments(clues: Clues) -> Iterator[Fix]:
    """An argument that a class does not take: inherited, at the wrong depth, or misspelled."""
    unexpected = re.search(r"unexpected keyword argument '(\w+)'", clues.text)
    key = unexpected[1] if unexpected else None
    for path, node in clues.nodes():
        if not key or key not in node or key in clues.arguments(node):
            continue
        owner, taken = type_name(node) or path, clues.arguments(node)
        old, own = value_at(clues.file.base, path), value_at(clues.file.own, path)
        is_inherited = isinstance(old, dict) and isinstance(own, dict) and key not in own
        if is_inherited and type_name(old) != type_name(node):
            kept = changed(own, {p: ABSENT for p, name, _ in entries(own) if name == "_delete_"})
            advice = f"{owner} has inherited {key} from the base's {type_name(old) or path}."
            yield Fix(f"{advice} Add _delete_=True to {path}.", {path: kept})
        strays = [name for name in node if name not in (*taken, "type", "_scope_")]
        for name, child in node.items():
            if isinstance(child, dict) and name in taken and key in clues.arguments(child):
                moved = {f"{path}.{name}.{stray}": node[stray] for stray in strays}
                moved.update({f"{path}.{stray}": ABSENT for stray in strays})
                yield Fix(f"{listing(strays)} must go one level deeper, into {path}.{name}.", moved)
        alike = {p: n for p, n in clues.nodes() if key in n and type_name(n) == type_name(node)}
        known = [name for name in taken if name not in node]
        known += difflib.get_close_matches(key, list(taken), 1, 0.85)
        for name in difflib.get_close_matches(key, known, 2, 0.5):
            changes = {f"{p}.{name}": n[key] for p, n in alike.items()}
            changes.update({f"{p}.{key}": ABSENT for p in alike})
            yield Fix(f"{owner} has no argument {key}. Did you mean {name}?", changes)
        yield Fix(f"{owner} has no argument {key}.", {f"{p}.{key}": ABSENT for p in alike})


def _brackets(clues: Clues) -> Iterator[Fix]:
    """A bare value where the base has a dict or a list of one."""
    for path, key, value in clues.settings():
        old = value_at(clues.file.base, path)
        old = dict(img="") if key == "data_prefix" and old is ABSENT else old
        if isinstance(value, (str, int, float)) and isinstance(old, (dict, list, tuple)):
            wrapped = dict.fromkeys(list(old)[:1], value) if isinstance(old, dict) else [value]
            yield Fix(f"{path} must be a {type(old).__name__}, as {wrapped!r}.", {path: wrapped})


def _no_preprocessor(clues: Clues) -> Iterator[Fix]:
    is_unset = value_at(clues.config, "model.data_preprocessor") in (ABSENT, None)
    if is_unset and "'list' object has no attribute" in clues.text:
        settings = dict(
            type="DetDataPreprocessor", **IMAGENET, bgr_to_rgb=True, pad_size_divisor=32
        )
        advice = "The model has no data_preprocessor, which normalises the images and stacks them."
        yield Fix(advice, {"model.data_preprocessor": settings})


def _single_values(clues: Clues) -> Iterator[Fix]:
    if clues.batch and clues.batch[1] == 1 and "more than 1 value" in clues.text:
        yield Fix(changes={clues.batch[0]: 2})


def _unfed_parts(clues: Clues) -> Iterator[Fix]:
    """A branch of the model for which the data has no annotations."""
    for word, sign in (("semantic", "sem_seg|semantic"), ("mask", "masks")):
        parts = [
            path
            for path, key, value in entries(clues.config.get("model"), "model")
            if key in (f"{word}_head", f"{word}_roi_extractor") and value
        ]
        if re.search(sign, clues.text):
            advice = f"The data has no annotations for the model's {word} head. Remove that head."
            yield Fix(advice, dict.fromkeys(parts))


def _classes(clues: Clues) -> Iterator[Fix]:
    model = clues.config.get("model")
    counts = {p: v for p, key, v in entries(model, "model") if _CLASS_COUNT.fullmatch(key)}
    stale = {
        p: n for p, n in counts.items() if n != clues.classes and not re.search("rpn|stuff", p)
    }
    if clues.classes and "model" in clues.parts:
        changes = class_changes(model, stale, clues.classes)
        advice = f"The dataset has {clues.classes} classes."
        if any(path.endswith("class_weight") for path in changes):
            advice += " class_weight needs one value for each, and one more for the background."
        yield Fix(advice, changes)


def _overrides(clues: Clues) -> Iterator[Fix]:
    """Take the user's changes back, one at a time."""
    for path, old, new in _changes(clues):
        if is_steps(old) and is_steps(new):
            yield from pipelines.steps_taken_back(path, old, new)
        if not (isinstance(old, dict) and isinstance(new, dict)):
            before = "does not set it" if old is ABSENT else f"has {old!r}"
            values = f": it is {new!r}, but the base {before}" if len(f"{new}{old}") < 80 else ""
            yield Fix(f"The cause is your change to {path}{values}.", {path: old})


def _swapped_parts(clues: Clues) -> Iterator[Fix]:
    """Taking a whole part back only says where the cause is, so it comes last."""
    for path, old, new in _changes(clues):
        if isinstance(old, dict) and isinstance(new, dict) and "ann_file" not in str(old):
            yield Fix(f"The cause is in {path}: the base's {type_name(old)} works.", {path: old})


def _changes(clues: Clues) -> Iterator[tuple[str, Any, Any]]:
    """Return each key path with the base's value and the user's. Their data is left as it is."""
    recipe = clues.file.recipe("model")
    for base in filter(None, (clues.file.base, recipe and recipe.merged)):
        pairs = ((part, value_at(base, part), value_at(clues.config, part)) for part in clues.parts)
        paths = chain.from_iterable(differences(old, new, part) for part, old, new in pairs)
        own = [p for p in paths if not re.search(r"ann_file|data_root|_prefix|classes|metainfo", p)]
        own.sort(key=lambda p: (-clues.mentions(p.split(".")[-1]), -clues.nearness(p)))
        yield from ((path, value_at(base, path), value_at(clues.config, path)) for path in own[:20])


def _sides(clues: Clues) -> Iterator[Fix]:
    """Feature maps that do not fit each other, as a side does not halve evenly."""
    if not re.search(r"Sizes of tensors must match|must match the size of tensor", clues.text):
        return
    for step in (32, 64, 128):
        advice = f"The sides of the images must be multiples of {step}."
        sizes = {
            path: tuple(-(-side // step) * step for side in value)
            for path, key, value in clues.settings()
            if key in ("size", "img_scale", "input_size") and isinstance(value, (list, tuple))
            if all(isinstance(side, int) for side in value) and any(side % step for side in value)
        }
        for path, node in clues.nodes():
            key = "size_divisor" if type_name(node) == "Pad" else "pad_size_divisor"
            pads = path.endswith("data_preprocessor") or node.get("size_divisor")
            if pads and step > (node.get(key) or 1):
                yield Fix(advice, {f"{path}.{key}": step})
        yield Fix(advice, sizes)


def _numbers(clues: Clues, near: bool = False) -> Iterator[Fix]:
    """An error that gives two sizes: where a setting has the one, try the other.

    With ``near``, only the input channels of the part that raised it, which must follow the rest.
    """
    message = clues.text.partition(".py:")[0]
    numbers = list(
        dict.fromkeys(map(int, reversed(re.findall(r"(?<![\w.])\d+", message.replace("x", " ")))))
    )
    pairs = list(permutations([number for number in numbers if number][:5], 2))
    pairs.sort(key=lambda pair: max(map(numbers.index, pair)))
    found = 0
    for (old, new), (path, key, value) in ((p, s) for p in pairs for s in clues.settings()):
        if isinstance(value, bool) or _CLASS_COUNT.fullmatch(key) or ("channel" in key and old < 3):
            continue
        if near and not (key == "in_channels" and clues.nearness(path) > 1):
            continue
        if value == old and old > 2:
            fixes = [{path: new}, _wherever(clues, key, value, new)]
        elif isinstance(value, (list, tuple)) and old in value and "channel" in key:
            places = [index for index, item in enumerate(value) if item == old]
            fixes = [{path: [*value[:i], new, *value[i + 1 :]]} for i in places]
            if all(isinstance(item, int) and item * new % old == 0 for item in value):
                fixes.insert(0, {path: [item * new // old for item in value]})
        else:
            continue
        if found >= 12:
            return
        for changes in fixes:
            found += 1
            yield Fix(f"{path} is {value!r}, which does not fit the size of its input.", changes)


def _usual(clues: Clues) -> Iterator[Fix]:
    start = clues.framework.starting_weights(clues.config)
    if start and clues.scope.startswith("resume"):
        changes = dict([("load_from", start.file), clues.framework.dialect.no_resume])
        yield Fix("To start from its weights alone, use load_from without resuming.", changes)
    for path in clues.parts:  # of two lengths, one is inherited
        has_both = "max_iters" in str(value_at(clues.config, path))
        for key in ("max_epochs", "max_iters"):
            if has_both and value_at(clues.file.own, f"{path}.{key}") is ABSENT:
                yield Fix(f"It has inherited {key}. Add _delete_=True.", {f"{path}.{key}": ABSENT})
    if clues.batch:
        path, size = clues.batch
        yield Fix(f"It does not work with batches of {size}.", {path: 2 if size == 1 else 1})
    for path, key, value in clues.settings():
        if isinstance(value, bool) and clues.nearness(path) >= len(path.split(".")) - 2:
            if key.startswith(("with_", "poly2", "keep_", "to_", "persistent_", "use_", "allow_")):
                yield Fix(f"It does not work with {key}={value}.", {path: not value})
        elif key in _COUNTS and isinstance(value, int) and "selected index k" in clues.text:
            yield from (Fix(changes={path: value // part}) for part in (3, 10) if value > part)


def _wherever(clues: Clues, key: str, old: Any, new: Any) -> dict[str, Any]:
    return {path: new for path, name, value in clues.settings() if (name, value) == (key, old)}
