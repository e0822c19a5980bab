"""Runs a .pte in ExecuTorch, through the loader that opkiln-run uses."""

import array
import contextlib
import ctypes
import os
import threading
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from opkiln._base.files import PathLike
from opkiln._executorch.needs import register_kernels
from opkiln._executorch.signature import NAMES_METHOD
from opkiln._executorch.values import read_values, write_value
from opkiln._ops import native

_INPUT_ERRORS = {"type": TypeError, "value": ValueError}


class _Handle:
    """Owns the native program, so that a copy of a ``Program`` keeps it alive."""

    def __init__(self, address: int) -> None:
        self._as_parameter_ = address  # What ctypes passes for this object.
        close = native.executorch_adapter().opkiln_program_close
        weakref.finalize(self, close, address).atexit = False  # A daemon thread may be in a call.


class Program:
    """A loaded .pte. Calling it runs ``forward``, or ``method``, and returns a list of outputs.

    Attributes:
        method_names: the names of its methods.
    """

    def __init__(self, path: PathLike, mmap: bool = False) -> None:
        register_kernels()
        self._adapter = native.executorch_adapter()
        self._path = Path(path)
        self._lock = threading.Lock()  # The program's memory serves one call at a time.
        self._reply = (ctypes.c_int64 * 2)()
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))  # For Python's own kind of OSError.
        address, notice, *names = self._ask("open", os.fsencode(path), bool(mmap))
        self._handle = _Handle(address)
        if notice:
            warnings.warn(notice, stacklevel=3)
        self.method_names: tuple[str, ...] = tuple(names)
        self._traced: dict[str, list[Any]] = {}  # A method's count of inputs, then its outputs.
        # All now, since the file may change. Another method's fault is raised if it is called.
        for name in names:
            with contextlib.suppress(*() if name == "forward" else (ValueError,)):
                self.traced_outputs(name)

    def __call__(self, *inputs: Any, method: str = "forward") -> list[Any]:
        self.traced_outputs(method)
        if len(inputs) != (count := self._traced[method][0]):
            raise TypeError(f"{self._path} takes {count} inputs, got {len(inputs)}")
        return self._send("run", _spell(method), inputs, method)

    def traced_outputs(self, method: str = "forward") -> list[Any]:
        """A method's outputs as export saw them: meta tensors, each of its largest shape."""
        if not isinstance(method, str):
            raise TypeError(f"method must be a str, got {type(method).__name__}")
        if method not in self._traced:
            self._traced[method] = self._ask("load", self._handle, _spell(method))
        return self._traced[method][1:]

    def constants(self, name: str) -> list[Any]:
        """The results of a constant method, or none if the program has no method of that name."""
        if name not in self.method_names:
            return []
        try:
            return self(method=name)
        except (TypeError, RuntimeError):
            raise ValueError(f"{self._path}: {name} is damaged") from None

    def constant(self, name: str) -> Any:
        """The first of a constant method's results, or None."""
        return next(iter(self.constants(name)), None)

    def _state_bytes(self) -> int:
        """Of what lasts from one call of ``forward`` to the next."""
        return int(self._ask("state_bytes", self._handle)[0])

    def _save_state(self, snapshot: int, nbytes: int) -> None:
        """Copies the start of that state, on its own device, over any snapshot of this number."""
        self._ask("save_state", self._handle, snapshot, nbytes)

    def _restore_state(self, snapshot: int) -> None:
        self._ask("restore_state", self._handle, snapshot)

    def _can_follow(self, op: str) -> bool:
        """This and the next three are those of src/runtimes/executorch/program/program.h."""
        return bool(self._ask("can_follow", self._handle, op.encode())[0])

    def _start(self, *inputs: Any, is_fed: bool) -> None:
        self._send("start", is_fed, inputs)

    def _follow(self, op: str, *others: Any) -> None:
        self._send("follow", op.encode(), others)

    def _collect(self) -> Any:
        return self._ask("collect", self._handle)[0]

    def _send(
        self, action: str, first: Any, inputs: Sequence[Any], method: str = "forward"
    ) -> list[Any]:
        words, alive = array.array("q"), []
        try:
            for value in inputs:
                alive.append(write_value(value, words))
        except (TypeError, ValueError) as error:
            raise type(error)(f"{self._name_input(len(alive), method)} {error}") from None
        return self._ask(action, self._handle, first, *words.buffer_info(), method=method)

    def _ask(self, action: str, *arguments: Any, method: str = "") -> list[Any]:
        with self._lock:
            failure = getattr(self._adapter, f"opkiln_program_{action}")(self._reply, *arguments)
            if failure is None:
                address, count = self._reply
                return read_values(address, count, "meta" if action == "load" else "cpu")
        kind, index, text = failure.decode(errors="replace").split(" ", 2)
        if kind in _INPUT_ERRORS:
            raise _INPUT_ERRORS[kind](f"{self._name_input(int(index), method)} {text}")
        raise (ValueError if action in ("open", "load") else RuntimeError)(text)

    def _name_input(self, index: int, method: str) -> str:
        names = self.constant(NAMES_METHOD) if method == "forward" else None
        name = "".join(str(names or "").split(",")[index : index + 1])
        return f"{self._path}: input {index}" + (f" ({name})" if name else "")


def _spell(method: str) -> bytes:
    return method.encode(errors="surrogateescape")


def load_program(path: PathLike, mmap: bool = False) -> Program:
    """Loads a .pte into ExecuTorch, with every imported op library registered.

    Args:
        path: the .pte. A damaged one is a ValueError.
        mmap: maps the file into memory in place of reading it. That is quicker, and the system
            can share and evict the weights. But if anything then overwrites the file in place, as
            ``cp`` does, each later call is a RuntimeError, and one under way may kill the
            process.
    """
    return Program(path, mmap)
