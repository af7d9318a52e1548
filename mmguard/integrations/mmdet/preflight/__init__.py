"""Check a set-up before it trains: all of it from a config, or the cheap part in a live run.

What differs between the generations is in ``mmengine/setup.py`` and ``mmcv1/setup.py``.
"""
