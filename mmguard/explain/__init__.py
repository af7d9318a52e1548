"""Read a log or a pasted report, and say what went wrong. Needs only the standard library.

``lines`` undoes what happened to the text. ``runs`` hands each line to ``losses``, ``errors`` or
``settings``. ``failures`` groups the errors, by their kind in ``catalogue``. ``answer`` puts the
``causes`` of each in order, by the ``clues`` in the log.
"""
