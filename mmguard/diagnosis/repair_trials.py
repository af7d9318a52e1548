"""See whether a model takes a batch that is suspected, or that has been repaired."""

from __future__ import annotations

from mmguard.boundary import is_device_error, is_from_signal
from mmguard.diagnosis.adapter import ModelAdapter
from mmguard.diagnosis.trials import Trial, run_trial


def passes(adapter: ModelAdapter, trial: Trial) -> bool:
    try:
        return run_trial(adapter, trial).fault is None
    except Exception as error:
        if not may_be_about_an_input(error):
            raise
        return False


def may_be_about_an_input(error: Exception) -> bool:
    """An error of another class is a bug, or the user's own control flow."""
    is_usual = type(error) in (AssertionError, IndexError, RuntimeError, ValueError)
    return is_usual and not (is_device_error(error) or is_from_signal(error))
