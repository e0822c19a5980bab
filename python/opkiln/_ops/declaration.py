"""An op's C++ declaration, as src/core/describe.cpp writes it."""

import ast
import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

# Postfix: a number, a name, or an operator in a list of its own.
Term = int | str | list[str]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclasses.dataclass(frozen=True)
class SizeRule:
    text: str
    terms: list[Term]
    is_bound: bool
    is_sum: bool

    @property
    def bare_name(self) -> str | None:
        term = self.terms[0]
        return term if len(self.terms) == 1 and isinstance(term, str) else None


@dataclasses.dataclass(frozen=True)
class Argument:
    name: str
    doc: str
    kind: str
    role: Literal["input", "mutated", "output"]
    optional: bool
    default: str | None
    shape: str | None
    ellipsis: int | None
    sizes: list[SizeRule]
    dtypes: list[str]
    dtype_source: str | None
    choices: list[str]
    minimum: int | None
    maximum: int | None
    any_strides: bool
    constant: bool
    autocast: bool
    batchable: bool
    added_to: str | None

    @property
    def is_tensor(self) -> bool:
        """One tensor, or a list of them."""
        return self.kind in ("Tensor", "Tensor[]")

    @property
    def is_tensor_list(self) -> bool:
        return self.kind == "Tensor[]"

    @property
    def dims(self) -> list[int]:
        """The dimension of each of ``sizes``. Those after ``...`` count from the end."""
        count = len(self.sizes)
        before = count if self.ellipsis is None else self.ellipsis
        return [*range(before), *range(before - count, 0)]

    @functools.cached_property
    def default_value(self) -> Any:
        return ast.literal_eval(str(self.default))

    @property
    def range(self) -> str | None:
        if self.minimum is None:
            return None if self.maximum is None else f"at most {self.maximum}"
        if self.maximum is None:
            return f"at least {self.minimum}"
        same = self.minimum == self.maximum
        return str(self.minimum) if same else f"from {self.minimum} to {self.maximum}"

    def admits(self, value: int) -> bool:
        above = self.minimum is None or value >= self.minimum
        return above and (self.maximum is None or value <= self.maximum)


@dataclasses.dataclass(frozen=True)
class ForeignOp:
    """An op of PyTorch's that a declared op stands for."""

    name: str  # "library::op", or "library::op.overload".
    inputs: list[str]  # The declared op's name for each of its leading arguments, or "_".


@dataclasses.dataclass(frozen=True)
class Declaration:
    library: str
    name: str
    doc: str
    args: list[Argument]
    backward_ops: list[str]
    stands_for: list[ForeignOp]
    devices: list[str]
    cpu_kernels: list[str]  # Those that this process may run,
    cpu_kernel: str  # the one that it does,
    absent_cpu_kernels: list[str]  # and those that need more of the processor.

    @property
    def full_name(self) -> str:
        return f"{self.library}::{self.name}"

    @functools.cached_property
    def inputs(self) -> list[Argument]:
        return [arg for arg in self.args if arg.role != "output"]

    @functools.cached_property
    def mutated(self) -> list[Argument]:
        return [arg for arg in self.args if arg.role == "mutated"]

    @functools.cached_property
    def outputs(self) -> list[Argument]:
        return [arg for arg in self.args if arg.role == "output"]

    @property
    def returns_nothing(self) -> bool:
        """An op that declares no output is given an empty one, which ExecuTorch needs."""
        return [(arg.name, arg.shape) for arg in self.outputs] == [("out", "[0]")]

    @property
    def packet(self) -> Any:
        """The op in ``torch.ops``, with its overloads ``default`` and ``out``."""
        return getattr(getattr(torch.ops, self.library), self.name)

    def bind(self, args: Sequence[Any]) -> dict[str, Any]:
        """Names the inputs. The dispatcher leaves out trailing ones that have their default."""
        return {
            arg.name: args[index] if index < len(args) else arg.default_value
            for index, arg in enumerate(self.inputs)
        }


def parse(description: bytes) -> list[Declaration]:
    def argument(fields: dict[str, Any]) -> Argument:
        fields["sizes"] = [SizeRule(**size) for size in fields["sizes"]]
        return Argument(**fields)

    def declaration(fields: dict[str, Any]) -> Declaration:
        fields["args"] = [argument(arg) for arg in fields["args"]]
        fields["stands_for"] = [ForeignOp(**foreign) for foreign in fields["stands_for"]]
        return Declaration(**fields)

    return [declaration(fields) for fields in json.loads(description)]


def as_result(outputs: Sequence[Any]) -> Any:
    """What an op with these outputs returns: a tensor or a tuple."""
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def as_outputs(result: Any) -> tuple[torch.Tensor, ...]:
    return (result,) if isinstance(result, torch.Tensor) else tuple(result)


def tensors_in(value: Any) -> Sequence[Any]:
    """The tensors of an argument that is one, a list of them, or None."""
    if value is None:
        return ()
    return value if isinstance(value, list | tuple) else (value,)


def map_tensors(value: Any, function: Callable[[Any], Any]) -> Any:
    """Such an argument, with ``function`` applied to each of its tensors."""
    if value is None:
        return None
    return list(map(function, value)) if isinstance(value, list | tuple) else function(value)
