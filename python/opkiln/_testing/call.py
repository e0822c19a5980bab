"""One call of an op, which can be run on any kernel and varied in dtype, layout and size."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opkiln._ops import native
from opkiln._ops.declaration import (
    Argument,
    Declaration,
    as_outputs,
    dtype_name,
    map_tensors,
    tensors_in,
)
from opkiln._ops.shapes import Sizes, tensor_inputs

# By name: each output, and each mutated argument as the call left it.
Results = dict[str, torch.Tensor]
Layout = Callable[[Argument, torch.Tensor], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class Kernel:
    device: str
    isa: str = "reference"

    def __str__(self) -> str:
        return self.isa if self.device == "cpu" else self.device


REFERENCE = Kernel("cpu")


def is_present(device: str) -> bool:
    return bool(getattr(torch, device).is_available())


def kernels_on(op: Declaration, device: str) -> list[Kernel]:
    if device == "cpu":
        return [Kernel(device, isa) for isa in op.cpu_kernels]
    return [Kernel(device)] if device in op.devices and is_present(device) else []


def dense(_arg: Argument, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _view_in_junk(tensor: torch.Tensor, strides: Sequence[int]) -> torch.Tensor:
    """The same values, one element into a buffer whose other elements would spoil a result."""
    span = sum(max(size - 1, 0) * step for size, step in zip(tensor.shape, strides, strict=True))
    junk = torch.nan if tensor.is_floating_point() else 101
    buffer = torch.full((span + 3,), junk, dtype=tensor.dtype, device=tensor.device)
    return buffer.as_strided(tensor.shape, strides, 1).copy_(tensor)


def misaligned(arg: Argument, tensor: torch.Tensor) -> torch.Tensor:
    return _view_in_junk(tensor, dense(arg, tensor).stride())


def scattered(arg: Argument, tensor: torch.Tensor) -> torch.Tensor:
    """With its dimensions in the reverse order, and a gap after each element."""
    if arg.role == "mutated" and not arg.any_strides:
        return misaligned(arg, tensor)
    strides = [2]
    for size in tensor.shape:
        strides.append(strides[-1] * max(size, 1))
    return _view_in_junk(tensor, strides[:-1])


def has_same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    def raw(tensor: torch.Tensor) -> torch.Tensor:
        flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
        return flat.copy_(tensor.detach().flatten()).view(torch.uint8)

    return a.shape == b.shape and torch.equal(raw(a), raw(b))


@dataclasses.dataclass(frozen=True)
class Call:
    op: Declaration
    values: dict[str, Any]  # Each input, in order. Tensors are on the CPU and never written.

    @classmethod
    def of(cls, op: Declaration, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Call":
        names = [arg.name for arg in op.inputs]
        given = dict(zip(names, args, strict=False))
        if len(args) > len(names):
            raise TypeError(f"{op.full_name} takes {len(names)} arguments, got {len(args)}")
        if wrong := [name for name in kwargs if name in given or name not in names]:
            raise TypeError(f"{op.full_name} has no argument {wrong[0]}, or got it twice")
        given |= kwargs
        values = {}
        for arg in op.inputs:
            if arg.name not in given and arg.default is None:
                raise TypeError(f"{op.full_name} needs a value for {arg.name}")
            value = given.get(arg.name, arg.default_value)
            if arg.is_tensor and not (arg.optional and value is None):
                is_list = isinstance(value, list | tuple)
                items = value if is_list else [value]
                if is_list != arg.is_tensor_list or not all(map(torch.is_tensor, items)):
                    kind = "a list of tensors" if arg.is_tensor_list else "a tensor"
                    raise TypeError(f"{op.full_name}: {arg.name} must be {kind}, got {value!r}")
                value = map_tensors(value, lambda tensor: tensor.detach().cpu())
            values[arg.name] = value
        return cls(op, values)

    def __str__(self) -> str:
        def show(value: Any) -> str:
            if isinstance(value, list):
                return f"[{', '.join(map(show, value))}]"
            is_tensor = isinstance(value, torch.Tensor)
            return f"{dtype_name(value.dtype)}{list(value.shape)}" if is_tensor else repr(value)

        return ", ".join(f"{name}={show(it)}" for name, it in self.values.items() if it is not None)

    @property
    def tensors(self) -> list[tuple[Argument, torch.Tensor]]:
        return list(tensor_inputs(self.op, self.values))

    def values_with(self, tensors: Iterable[torch.Tensor]) -> dict[str, Any]:
        """The inputs, with these in place of ``self.tensors``."""
        rest = iter(tensors)
        return self.values | {
            arg.name: map_tensors(self.values[arg.name], lambda _: next(rest))
            for arg in self.op.inputs
            if arg.is_tensor
        }

    def with_tensor(self, index: int, tensor: torch.Tensor) -> "Call":
        tensors = [tensor if at == index else it for at, (_, it) in enumerate(self.tensors)]
        return Call(self.op, self.values_with(tensors))

    def suits(self, kernel: Kernel) -> bool:
        """Metal has no float64."""
        dtypes = [tensor.dtype for _, tensor in self.tensors]
        return kernel.device != "mps" or torch.float64 not in dtypes

    def copies(self, device: str = "cpu", layout: Layout = dense) -> dict[str, Any]:
        return self.values_with(layout(arg, tensor.to(device)) for arg, tensor in self.tensors)

    def apply(self, function: Callable[..., Any], values: Mapping[str, Any]) -> Results:
        """Calls the op, or a function that stands for it."""
        result = function(*values.values())
        written = {arg.name: values[arg.name] for arg in self.op.mutated}
        if self.op.returns_nothing:
            return written
        outputs = as_outputs(result) if isinstance(result, torch.Tensor | Sequence) else ()
        names = [arg.name for arg in self.op.outputs]
        if len(outputs) != len(names):
            raise AssertionError(f"expected a tensor for each of {names}, got {len(outputs)}")
        return dict(zip(names, outputs, strict=True)) | written

    def run(self, kernel: Kernel = REFERENCE, layout: Layout = dense) -> Results:
        values = self.copies(kernel.device, layout)
        with native.limited_to(kernel.isa), torch.no_grad():
            results = self.apply(self.op.packet.default, values)
        for (arg, before), (_, after) in zip(
            self.tensors, tensor_inputs(self.op, values), strict=True
        ):
            if arg.role != "mutated" and not has_same_bits(after, before):
                raise AssertionError(f"it wrote to {arg.name}, which is not declared mutated()")
        return {name: tensor.cpu() for name, tensor in results.items()}

    def cast(self, dtype: torch.dtype) -> "Call":
        """With each floating tensor in ``dtype``, as far as its declaration allows."""
        values = dict(self.values)
        for arg, tensor in self.tensors:
            source = tensors_in(values.get(str(arg.dtype_source)))
            if source and isinstance(source[0], torch.Tensor):
                target = source[0].dtype
            elif tensor.is_floating_point() and dtype_name(dtype) in arg.dtypes:
                target = dtype
            else:
                continue
            values[arg.name] = map_tensors(values[arg.name], operator.methodcaller("to", target))
        return Call(self.op, values)

    def emptied(self) -> Iterator["Call"]:
        """With each size that only tensors decide, in turn, cut to zero."""
        names = Sizes(self.op, self.values).names
        free = [it for it in names if it.isidentifier() and it not in self.values]
        for name in ["...", *free]:
            sizes = Sizes(self.op, self.values)
            if name != "...":
                sizes.names[name] = 0
            elif sizes.ellipsis:
                sizes.ellipsis = (0, *sizes.ellipsis[1:])
            else:
                continue
            try:
                cut = [it[tuple(map(slice, sizes.shape_of(arg)))] for arg, it in self.tensors]
            except RuntimeError:
                continue  # A shape rule divides by this size.
            yield Call(self.op, self.values_with(cut))
