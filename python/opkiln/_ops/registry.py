"""Loads op libraries into PyTorch and, when it is installed, ExecuTorch."""

import contextlib
import ctypes
import dataclasses
import functools
import threading
from pathlib import Path

import torch

from opkiln._ops import native
from opkiln._ops.autocast import register_autocast
from opkiln._ops.autograd import autograd_kernel
from opkiln._ops.batching import run_batched
from opkiln._ops.declaration import Declaration, parse
from opkiln._ops.fake import run_fake
from opkiln._ops.mutation import register_mutation
from opkiln._ops.out_variant import register_out_variant


@dataclasses.dataclass(frozen=True)
class _Library:
    ops: list[Declaration]
    # PyTorch drops what was registered through a handle when the handle is collected.
    handle: torch.library.Library | None


_libraries: dict[int, _Library] = {}  # By the address of their table.
_lock = threading.RLock()


def _register_python_parts(ops: list[Declaration]) -> torch.library.Library | None:
    if not ops:
        return None
    handle = torch.library.Library(ops[0].library, "FRAGMENT")
    by_name = {op.name: op for op in ops}
    for op in ops:
        register_out_variant(op, handle)
        register_autocast(op, handle)
        torch.library.register_fake(op.full_name, functools.partial(run_fake, op), lib=handle)
        torch.library.register_vmap(op.full_name, functools.partial(run_batched, op), lib=handle)
        # Even with no backward op: without a formula, PyTorch only warns and skips the gradient.
        if op.mutated:
            register_mutation(op, handle)
        else:
            kernel = autograd_kernel(op, [by_name[name] for name in op.backward_ops])
            handle.impl(op.name, kernel, "Autograd", with_keyset=True)
    return handle


def load_library(path: Path) -> list[Declaration]:
    """Registers the ops of a shared library. Loading one again does nothing."""
    try:
        entry = ctypes.CDLL(str(path)).opkiln_ops
    except (OSError, AttributeError) as error:
        raise ImportError(f"{path} is not an opkiln op library: {error}") from error
    entry.restype = ctypes.c_void_p
    table = entry()
    with _lock:
        if table not in _libraries:
            adapter = native.torch_adapter()
            if refusal := adapter.opkiln_torch_register(table):
                raise ImportError(f"{path}: {refusal.decode()}")
            ops = parse(adapter.opkiln_torch_describe(table))
            _libraries[table] = _Library(ops, _register_python_parts(ops))
            # Now rather than on first use, so that ExecuTorch's own loaders find the kernels too.
            # Whatever is wrong is raised again when a program is loaded through opkiln.
            with contextlib.suppress(ImportError):
                register_with_executorch()
        return _libraries[table].ops


def register_with_executorch() -> None:
    adapter = native.executorch_adapter()
    with _lock:
        for table in _libraries:
            if error := adapter.opkiln_executorch_register(table):
                raise ImportError(error.decode())


def declarations() -> list[Declaration]:
    with _lock:
        return [op for library in _libraries.values() for op in library.ops]


def find(full_name: str) -> Declaration:
    for op in declarations():
        if op.full_name == full_name:
            return op
    raise ValueError(f"op must be one that was declared with OPKILN_OP, but {full_name} was not")


def differentiable_inputs(op: Declaration) -> list[str]:
    backward_ops = [find(f"{op.library}::{name}") for name in op.backward_ops]
    computed = {arg.name for backward in backward_ops for arg in backward.outputs}
    variable = [arg for arg in op.inputs if not arg.constant]
    return [arg.name for arg in variable if arg.added_to or f"grad_{arg.name}" in computed]
