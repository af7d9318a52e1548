"""The catalogue of known errors, which ``explain`` and ``check`` both use. Needs no torch.

The entries are the TOML files in ``data``; its README says how to add one. ``matching`` finds the
entry for an error, and ``advice`` orders the entry's causes by the ``clues`` in a ``Context``.
"""

from mmguard.errors.advice import advice_for
from mmguard.errors.catalogue import cause, entry

__all__ = ["advice_for", "cause", "entry"]
