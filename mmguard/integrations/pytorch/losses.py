"""Find the loss to train on, in what a ``loss_fn`` returns."""

from __future__ import annotations

import math
from numbers import Real
from typing import Any, Mapping

import torch

from mmguard.findings import GuardError

_NAMES_OF_A_TOTAL = "loss", "total", "total_loss", "loss_total", "losses"
# The nodes of autograd's graph by which terms are weighted and added, or only copied.
_COPIES = "ToCopy", "Clone", "View", "Squeeze", "Unsqueeze"
_ARITHMETIC = "Add", "Sub", "Mul", "Div", "Sum", "Mean", "Stack", "Cat", "Dot", *_COPIES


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
    for name, term in terms.items():
        others = [other for key, other in terms.items() if key != name]
        if _is_total(name, term, others):
            only_logged = not _is_trained(term) and any(map(_is_trained, others))
            return _sum({k: v for k, v in terms.items() if k != name}) if only_logged else term
    return _sum(terms)


def _sum(terms: dict[str, Any]) -> Any:
    """Leave out metrics: what has no gradient, and is not named as a loss."""
    losses = [t for name, t in terms.items() if _needs_gradient(t) or "loss" in str(name).lower()]
    return sum(losses or terms.values())


def _is_total(name: str, term: object, others: list[Any]) -> bool:
    """By autograd's graph where that tells, since "loss" may also be one term among others."""
    trained = [other for other in others if _is_trained(other)]
    if name not in _NAMES_OF_A_TOTAL:
        return len(trained) > 1 and _parts_of(term).issuperset(other.grad_fn for other in trained)
    has_terms = not _parts_of(term).isdisjoint(other.grad_fn for other in trained)
    is_alone = _is_trained(term) and all(other is term for other in trained)
    is_only_logged = bool(trained) and not _needs_gradient(term)
    if has_terms or name != "loss" or is_alone or is_only_logged:
        return True
    value, *values = (float(torch.as_tensor(item).detach()) for item in (term, *others))
    return len(values) > 1 and math.isclose(value, sum(values), rel_tol=1e-5)


def _is_scalar(term: object) -> bool:
    return term.numel() == 1 if isinstance(term, torch.Tensor) else isinstance(term, Real)


def _is_trained(term: object) -> bool:
    return isinstance(term, torch.Tensor) and term.grad_fn is not None


def _needs_gradient(term: object) -> bool:
    return isinstance(term, torch.Tensor) and term.requires_grad


def _parts_of(term: Any) -> set[object]:
    """Return the nodes that a term was made from by weighting and adding."""
    parts: set[object] = set()
    waiting = [term.grad_fn] if _is_trained(term) else []
    while waiting:
        node = waiting.pop()
        if type(node).__name__.startswith(_ARITHMETIC):
            earlier = {part for part, _ in node.next_functions if part is not None} - parts
            parts |= earlier
            waiting += earlier
    return parts
