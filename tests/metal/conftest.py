"""These tests have a process of their own, since the mocks must be loaded before opkiln."""

import ctypes
import importlib
import os
from pathlib import Path
from unittest import mock

import pytest
import torch

from emulate import BUILD, EXECUTORCH_ADAPTER, MISSING, MOCK, Mps


class _Redirected(ctypes.CDLL):
    def __init__(self, name, *args, **kwargs):
        own = {
            "libopkiln_executorch.so": str(EXECUTORCH_ADAPTER),
            "libopkiln_ops.so": str(BUILD / "libopkiln_ops.so"),
        }
        super().__init__(own.get(Path(str(name)).name, name), *args, **kwargs)


_MPS = None
if MOCK.exists():
    os.environ["OPKILN_METAL_MIN_WORK"] = "5000"
    _MPS = Mps()
    with mock.patch("ctypes.CDLL", _Redirected):
        importlib.import_module("opkiln")
    _MPS.serve_checks()


@pytest.fixture(scope="session", autouse=True)
def mps():
    return _MPS or pytest.skip(MISSING)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
