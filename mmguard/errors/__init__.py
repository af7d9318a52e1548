"""The catalogue of known errors, which ``explain`` and ``check`` both use. Needs no torch.

The entries are the TOML files in ``data``; its README says how to add one. ``matching`` finds the
entry for an error, and ``ranking`` orders the entry's causes by the ``clues`` in a ``Context``.
"""

from mmguard.errors.advice import advice_for
from mmguard.errors.catalogue import cause, entry
from mmguard.errors.context import Context, Sign
from mmguard.errors.entries import Entry, Role
from mmguard.errors.matching import match_exception, match_line, match_stage, unwrapped
from mmguard.errors.ranking import LikelyCause, rank_causes
from mmguard.errors.tools import tool_advice

__all__ = [
    "Context",
    "Entry",
    "LikelyCause",
    "Role",
    "Sign",
    "advice_for",
    "cause",
    "entry",
    "match_exception",
    "match_line",
    "match_stage",
    "rank_causes",
    "tool_advice",
    "unwrapped",
]
