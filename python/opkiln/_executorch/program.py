"""Runs a .pte in ExecuTorch's Python runtime."""

import threading
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import PathLike
from opkiln._executorch.export import quiet_dependencies
from opkiln._executorch.needs import explain_missing
from opkiln._executorch.signature import DIMENSIONS_METHOD, NAMES_METHOD
from opkiln._ops import native
from opkiln._ops.registry import register_with_executorch

# ExecuTorch's numbers for its dtypes.
_DTYPES = {
    0: torch.uint8,
    1: torch.int8,
    2: torch.int16,
    3: torch.int32,
    4: torch.int64,
    5: torch.float16,
    6: torch.float32,
    7: torch.float64,
    11: torch.bool,
    15: torch.bfloat16,
}


class _TensorInput:
    def __init__(self, name: str, meta: Any, dimensions: str) -> None:
        self._name = name
        self._dtype = _DTYPES.get(meta.dtype())
        self._largest = list(meta.sizes())
        self._fixed = [letter == "f" for letter in dimensions.ljust(len(self._largest))]

    def prepare(self, value: Any, path: Path) -> torch.Tensor:
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{path}: {self._name} must be a tensor, got {type(value).__name__}")
        if self._dtype not in (None, value.dtype):
            raise TypeError(f"{path}: {self._name} must be {self._dtype}, got {value.dtype}")
        if not value.is_cpu:
            raise ValueError(f"{path}: {self._name} must be on the CPU, got {value.device}")
        bounds = list(zip(self._largest, self._fixed, strict=False))
        if value.dim() != len(bounds) or any(
            size > largest or (fixed and size != largest)
            for size, (largest, fixed) in zip(value.shape, bounds, strict=True)
        ):
            shape = ", ".join(f"{'' if fixed else 'at most '}{size}" for size, fixed in bounds)
            raise ValueError(
                f"{path}: {self._name} was exported with shape [{shape}], got {list(value.shape)}"
            )
        # ExecuTorch would read another memory format as if it were contiguous.
        return value.detach().contiguous()


class Program:
    """A loaded .pte. Calling it runs ``forward`` and returns a list of its outputs."""

    def __init__(self, path: PathLike) -> None:
        register_with_executorch()
        with quiet_dependencies():
            from executorch.runtime import Runtime, Verification

        self._path = Path(path)
        self._lock = threading.Lock()  # A method's memory serves one call at a time.
        with self._path.open("rb") as file:
            if file.read(8)[4:6] != b"ET":
                raise ValueError(f"{path} is not an ExecuTorch program")
        try:
            self._program = Runtime.get().load_program(
                self._path, verification=Verification.InternalConsistency
            )
        except RuntimeError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
        if "forward" not in self._program.method_names:
            raise ValueError(f"{path} has no method named forward")
        self._forward = self._load("forward")
        self._inputs = self._describe_inputs()

    def __call__(self, *inputs: Any) -> list[torch.Tensor]:
        if len(inputs) != len(self._inputs):
            raise TypeError(f"{self._path} takes {len(self._inputs)} inputs, got {len(inputs)}")
        prepared = [
            value if expected is None else expected.prepare(value, self._path)
            for value, expected in zip(inputs, self._inputs, strict=True)
        ]
        with self._lock:
            try:
                return list(self._forward.execute(prepared))
            except RuntimeError as error:
                reason = native.executorch_adapter().opkiln_executorch_take_error().decode()
                raise RuntimeError(f"{self._path}: {reason or error}") from None

    def _load(self, method: str) -> Any:
        try:
            return self._program.load_method(method)
        except RuntimeError as error:
            if missing := explain_missing(self._path):
                raise ValueError(f"{self._path} can't be loaded:\n{missing}") from None
            raise ValueError(f"{self._path} is truncated or damaged: {error}") from None

    def _constant(self, name: str) -> Any:
        """The value of a constant method, or None if the program has none of that name."""
        return self._load(name).execute([])[0] if name in self._program.method_names else None

    def _describe_inputs(self) -> list[_TensorInput | None]:
        meta = self._forward.metadata
        names = (self._constant(NAMES_METHOD) or "").split(",")
        dimensions = (self._constant(DIMENSIONS_METHOD) or "").split(",")
        inputs: list[_TensorInput | None] = []
        for index in range(meta.num_inputs()):
            name = f"input {index}" + "".join(f" ({it})" for it in names[index : index + 1] if it)
            try:
                tensor = meta.input_tensor_meta(index)
            except (IndexError, RuntimeError):
                inputs.append(None)  # A number, which the runtime checks itself.
            else:
                inputs.append(_TensorInput(name, tensor, "".join(dimensions[index : index + 1])))
        return inputs


def load_program(path: PathLike) -> Program:
    """Loads a .pte into ExecuTorch, with every imported op library registered."""
    return Program(path)
