"""What misuse of a safe op raises: a ``GuardError`` that is also of the stock op's error type."""

from mmguard.findings import GuardError


class OptionError(GuardError, AssertionError):
    """An option has a value that stock code asserts against."""


class ReductionError(GuardError, ValueError):
    """The reduction is unknown, or does not go with ``avg_factor``."""


class ShapeError(GuardError, AssertionError, IndexError, ValueError):
    """Shapes do not fit.

    Stock code fails wherever it first uses them: in an assert, a subscript, a cross-entropy
    or a broadcast. That differs from loss to loss and between versions, so this is all four types.
    """
