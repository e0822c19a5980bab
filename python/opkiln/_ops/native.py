"""The compiled runtime adapters, reached through ctypes."""

import contextlib
import ctypes
import functools
import importlib.metadata
import importlib.util
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from packaging.version import Version

from opkiln._base.packages import SUFFIX, find_library

OLDEST_TORCH = "2.10"
EXECUTORCH_VERSION = "1.6.0"
INSTALL_EXECUTORCH = f"pip install executorch=={EXECUTORCH_VERSION}"
_ARRAY = (ctypes.c_void_p, ctypes.c_size_t)


def packaged_library(name: str) -> Path:
    path = find_library("opkiln", name)
    if path is None:
        raise ImportError(
            f"this copy of opkiln was built without lib{name}{SUFFIX}; "
            "install it with `pip install .` and the default CMake options"
        )
    return path


def _open(path: Path, signatures: dict[str, list[Any]]) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ImportError(
            f"{path.name} doesn't suit the installed torch {torch.__version__} or ExecuTorch; "
            f"opkiln needs torch {OLDEST_TORCH} or later and, optionally, ExecuTorch "
            f"{EXECUTORCH_VERSION} ({error})"
        ) from error
    for name, arguments in signatures.items():
        function = getattr(library, name)
        function.argtypes = arguments
        function.restype = ctypes.c_char_p
    return library


@functools.cache
def torch_adapter() -> ctypes.CDLL:
    if Version(torch.__version__).release < Version(OLDEST_TORCH).release:
        raise ImportError(f"opkiln needs torch {OLDEST_TORCH} or later, found {torch.__version__}")
    return _open(
        packaged_library("opkiln_torch"),
        {
            "opkiln_torch_register": [ctypes.c_void_p],
            "opkiln_torch_describe": [ctypes.c_void_p],
            "opkiln_torch_limit_isa": [ctypes.c_char_p],
            "opkiln_active_isa": [],
            "opkiln_best_isa": [],
            "opkiln_detect_cpus": [ctypes.c_void_p],
            "opkiln_graph_plan": [*_ARRAY, ctypes.c_void_p],
            "opkiln_graph_load": [*_ARRAY, *_ARRAY, ctypes.c_void_p],
            "opkiln_graph_run": [ctypes.c_void_p, *_ARRAY, ctypes.c_void_p, ctypes.c_void_p],
            "opkiln_graph_free": [ctypes.c_void_p],
        },
    )


def _check_torch_suits_executorch(executorch: Version) -> None:
    """Its Python runtime uses torch's unstable C++ interface, and may crash on another version."""
    for requirement in importlib.metadata.requires("executorch") or []:
        pin = re.fullmatch(r"torch ?== ?([\d.]+)", requirement)
        if pin and Version(pin[1]).release[:2] != Version(torch.__version__).release[:2]:
            raise ImportError(
                f"ExecuTorch {executorch} needs torch {pin[1]}, but {torch.__version__} is "
                f"installed; run `{INSTALL_EXECUTORCH}`"
            )


@functools.cache
def executorch_adapter() -> ctypes.CDLL:
    """Raises ImportError, with the command to run, unless the right ExecuTorch is installed."""
    if importlib.util.find_spec("executorch") is None:
        raise ImportError(f"this needs ExecuTorch; install it with `{INSTALL_EXECUTORCH}`")
    found = Version(importlib.metadata.version("executorch"))
    # ExecuTorch has no stable C++ interface between minor versions.
    if found.release[:2] != Version(EXECUTORCH_VERSION).release[:2]:
        raise ImportError(
            f"opkiln was built for ExecuTorch {EXECUTORCH_VERSION}, but {found} is installed; "
            f"run `{INSTALL_EXECUTORCH}`"
        )
    _check_torch_suits_executorch(found)
    try:
        # By path, in case ExecuTorch is not in the same folder of packages as opkiln.
        for name in ("executorch", "executorch_threadpool"):
            ctypes.CDLL(str(find_library("executorch", name)))
        return _open(
            packaged_library("opkiln_executorch"),
            {
                "opkiln_executorch_register": [ctypes.c_void_p],
                "opkiln_executorch_list_needs": [ctypes.c_void_p, ctypes.c_size_t],
                "opkiln_program_open": [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_bool],
                "opkiln_program_close": [ctypes.c_void_p],
                "opkiln_program_load": [ctypes.c_void_p] * 3,
                "opkiln_program_state_bytes": [ctypes.c_void_p] * 2,
                "opkiln_program_save_state": [ctypes.c_void_p] * 2 + [ctypes.c_int64] * 2,
                "opkiln_program_restore_state": [ctypes.c_void_p] * 2 + [ctypes.c_int64],
                "opkiln_program_can_follow": [ctypes.c_void_p] * 3,
                "opkiln_program_start": [ctypes.c_void_p] * 2 + [ctypes.c_bool, *_ARRAY],
                "opkiln_program_follow": [ctypes.c_void_p] * 3 + [*_ARRAY],
                "opkiln_program_collect": [ctypes.c_void_p] * 2,
                "opkiln_program_run": [ctypes.c_void_p] * 4 + [ctypes.c_size_t],
            },
        )
    except OSError as error:
        raise ImportError(
            f"can't load ExecuTorch's runtime ({error}); run `{INSTALL_EXECUTORCH}`"
        ) from error


def active_isa() -> str:
    return str(torch_adapter().opkiln_active_isa().decode())


def best_isa() -> str:
    return str(torch_adapter().opkiln_best_isa().decode())


class Cpus(NamedTuple):
    """As src/core/cpus.h describes them, with 0 for what doesn't apply."""

    allowed: int
    performance_cores: int
    quota: float
    thread_limit: int


def detect_cpus() -> Cpus:
    facts = (ctypes.c_double * 4)()
    torch_adapter().opkiln_detect_cpus(facts)
    allowed, performance_cores, quota, thread_limit = facts
    return Cpus(int(allowed), int(performance_cores), quota, int(thread_limit))


@contextlib.contextmanager
def limited_to(isa: str) -> Iterator[None]:
    """Holds this thread's PyTorch calls to the kernels of one instruction set, or lower ones."""
    if refusal := torch_adapter().opkiln_torch_limit_isa(isa.encode()):
        raise ValueError(refusal.decode())
    try:
        yield
    finally:
        torch_adapter().opkiln_torch_limit_isa(None)
