"""MMDetection3D, MMYOLO and MMRotate, whose batches the guard also reads."""

import collections.abc
import importlib
from unittest import mock

import mmcv
import mmdet
import pytest


def relative(name):
    """Import a module of one of them, past its checks for versions older than ours."""
    package = name.split(".")[0]
    older = mock.patch.object(mmcv, "__version__", "2.0.1")
    moved = mock.patch.object(collections, "Sequence", collections.abc.Sequence, create=True)
    with older, moved, mock.patch.object(mmdet, "__version__", "3.0.0"):
        pytest.importorskip(package)
        return importlib.import_module(name)
