"""Find the loss to train on, in what a ``loss_fn`` returns."""

from __future__ import annotations

import math
import re
from itertools import islice
from numbers import Real
from typing import Any, Iterator, Mapping, Tuple

import torch

from mmguard.findings import GuardError

# Such as "loss", "total_loss" and "train/loss", but not "total_cls_loss".
_NAME_OF_A_TOTAL = re.compile(r"(loss(es)?|total|train|all|sum|[\W_])+", re.IGNORECASE)
# The nodes of autograd's graph by which terms are weighted and added, or only copied.
_COPIES = "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"
_WEIGHTING = "Mul", "Div", "Sum", "Mean", *_COPIES
_ADDING = "AddBackward", "Stack", "Cat", "Dot"
_ARITHMETIC = _WEIGHTING + _ADDING
_NEAR = 200  # tensors that are searched for the terms of a total, so as not to walk the model

# A tensor in that graph: the node that made it, and which of the node's results it is.
Edge = Tuple[Any, int]


def add_up(losses: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
    """Return the total and the terms. A total that stands beside its terms is not added to them."""
    terms = dict(losses) if isinstance(losses, Mapping) else {"loss": losses}
    scalars = {name: term for name, term in terms.items() if _is_scalar(term)}
    if len(scalars) < len(terms) and _is_trained(scalars.get("loss")):
        return terms["loss"], scalars  # a model's whole output, as in Hugging Face's libraries
    for name, term in terms.items():
        if name not in scalars:
            is_tensor = isinstance(term, torch.Tensor)
            found = f"a tensor of shape {tuple(term.shape)}" if is_tensor else type(term).__name__
            place = f" as {name!r}" if isinstance(losses, Mapping) else ""
            raise GuardError(
                f"TrainGuard: loss_fn gave {found}{place}; expected a scalar loss, or a dict of "
                "such terms"
            )
    total = _total(terms) if len(terms) != 1 else next(iter(terms.values()))
    if not isinstance(total, torch.Tensor):
        raise GuardError("TrainGuard: loss_fn gave no tensor to call backward on")
    return total, terms


def _total(terms: dict[str, Any]) -> Any:
    named = [name for name in terms if _NAME_OF_A_TOTAL.fullmatch(str(name))]
    for name in sorted(named, key=_says_total, reverse=True):
        term, others = terms[name], {key: other for key, other in terms.items() if key != name}
        if not _needs_gradient(term) and any(map(_needs_gradient, others.values())):
            return _total(others)  # it is only logged
        if _says_total(name) or _is_total(term, list(others.values())):
            return term
    trained = {name: _unweighted(term) for name, term in terms.items() if _is_trained(term)}
    added = set()
    for name in trained:
        names = _names_added_in(terms[name], trained, has_constants=len(trained) < len(terms))
        if names and _value(terms[name]):  # else it is a placeholder
            added.update(names)
    rest = {name: term for name, term in terms.items() if name not in added}
    if added:  # what has no gradient is in the total already, or only logged
        rest = {name: term for name, term in rest.items() if _needs_gradient(term)}
    # Leave out metrics: what has no gradient, and is not named as a loss.
    losses = [t for name, t in rest.items() if _needs_gradient(t) or "loss" in str(name).lower()]
    return sum(losses or rest.values())


def _says_total(name: str) -> bool:
    return bool(re.search("total|losses", str(name), re.IGNORECASE))


def _is_total(term: Any, others: list[Any]) -> bool:
    """Judge a name like "loss", which may also be that of one term among others."""
    trained = [other for other in others if _is_trained(other)]
    if _is_trained(term):
        parts = _summands(term)
        if any(_unweighted(other) in parts for other in trained):
            return True
        if all(_edge(term) in _line_of(other) for other in trained):  # such as its square root
            return True
        # A placeholder, such as 0 * loss_cls, is computed from a term too. Only its value tells.
        used = set(islice(_ancestors(_edge(term)), _NEAR))
        if any(_edge(other) in used and _value(other) and _value(term) for other in trained):
            return True
    return len(others) > 1 and math.isclose(_value(term), sum(map(_value, others)), rel_tol=1e-5)


def _names_added_in(term: Any, trained: dict[str, Edge], has_constants: bool) -> list[str]:
    """Return the terms of which this one is a weighted sum, whatever its name."""
    parts = _summands(term)
    added = {name: edge for name, edge in trained.items() if edge in parts}
    edges = set(added.values())
    # The other terms may be constants in this batch, as for an image without objects.
    is_only_term = has_constants and any(_sources_of(_edge(term)) == _sources_of(e) for e in edges)
    return list(added) if len(edges) > 1 or is_only_term else []


def _value(term: Any) -> float:
    return float(torch.as_tensor(term).detach())


def _is_scalar(term: object) -> bool:
    return term.numel() == 1 if isinstance(term, torch.Tensor) else isinstance(term, Real)


def _is_trained(term: object) -> bool:
    return isinstance(term, torch.Tensor) and term.grad_fn is not None


def _needs_gradient(term: object) -> bool:
    return isinstance(term, torch.Tensor) and term.requires_grad


def _edge(term: torch.Tensor) -> Edge:
    return term.grad_fn, term.output_nr


def _inputs_of(edge: Edge) -> list[Edge]:
    return [earlier for earlier in edge[0].next_functions if earlier[0] is not None]


def _is_made_by(edge: Edge, operations: tuple[str, ...]) -> bool:
    return type(edge[0]).__name__.startswith(operations)


def _line_of(term: torch.Tensor) -> Iterator[Edge]:
    """Yield a term, and what it was made from, for as long as that is a single tensor."""
    edges = [_edge(term)]
    while len(edges) == 1:
        yield edges[0]
        edges = _inputs_of(edges[0])


def _unweighted(term: torch.Tensor) -> Edge:
    """Return the scalar before its weight, or the tensor of which it is the sum or the mean."""
    is_reduced = False
    for edge in _line_of(term):
        if is_reduced or not _is_made_by(edge, _WEIGHTING):
            break
        is_reduced = _is_made_by(edge, ("Sum", "Mean"))
    return edge


def _summands(term: torch.Tensor) -> set[Edge]:
    """Return all that a sum was made from by weighting and adding. Other terms have none."""
    for edge in _line_of(term):
        if _is_made_by(edge, _ADDING):
            return set(_ancestors(edge, _ARITHMETIC)) - {edge}
        if not _is_made_by(edge, _WEIGHTING):
            break
    return set()


def _ancestors(edge: Edge, through: tuple[str, ...] = ("",)) -> Iterator[Edge]:
    """Yield a tensor and what it was made from by those operations, the nearest first."""
    found, seen = [edge], {edge}
    for edge in found:
        yield edge
        if _is_made_by(edge, through):
            earlier = [each for each in _inputs_of(edge) if each not in seen]
            seen.update(earlier)
            found += earlier


def _sources_of(edge: Edge) -> set[Edge]:
    return {each for each in _ancestors(edge, _ARITHMETIC) if not _is_made_by(each, _ARITHMETIC)}
