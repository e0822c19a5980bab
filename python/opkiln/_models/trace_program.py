"""Writes a trace as a .pte, in ExecuTorch's own schema and with its serializer."""

import collections
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import make_allocation_info, scalar_type_enum
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION
from executorch.extension.pytree import tree_flatten

from opkiln._base.files import replacing
from opkiln._executorch.export import CONSTANT_ALIGNMENT
from opkiln._models.trace import Call, Trace, Value

# The numbers of a method's two blocks of memory. The format reserves 0.
_ACTIVATIONS, _CACHES = 1, 2
_SCALARS = {bool: schema.Bool, int: schema.Int, float: schema.Double, str: schema.String}


class _Weights:
    """The program's constants. Tied layers share theirs."""

    def __init__(self) -> None:
        self.buffers = [schema.Buffer(b"")]  # Number 0 means that a tensor is no constant.
        self._numbers: dict[tuple[Any, ...], int] = {}

    def number_of(self, tensor: torch.Tensor) -> int:
        key = (tensor.data_ptr(), tensor.nbytes, tensor.shape, tensor.stride())
        if key not in self._numbers:
            self._numbers[key] = len(self.buffers)
            data = tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
            self.buffers.append(schema.Buffer(data))
        return self._numbers[key]


class _Memory:
    """Every layer needs the same sizes, so a freed place is taken again by a value of its size."""

    def __init__(self) -> None:
        self.sizes = [0, 0, 0]
        self._free: dict[int, list[Any]] = collections.defaultdict(list)
        self._taken: dict[Value, Any] = {}

    def reserve(self, block: int, size: int) -> Any:
        place = make_allocation_info(block, self.sizes[block])
        self.sizes[block] += size + -size % CONSTANT_ALIGNMENT
        return place

    def take(self, value: Value) -> Any:
        free = self._free[size := _size_of(value)]
        self._taken[value] = free.pop() if free else self.reserve(_ACTIVATIONS, size)
        return self._taken[value]

    def release(self, value: Value) -> None:
        self._free[_size_of(value)].append(self._taken.pop(value))


def _size_of(value: Value) -> int:
    return value.shape.numel() * value.dtype.itemsize


def _tensor(like: torch.Tensor | Value, constant: int = 0, place: Any = None) -> Any:
    bounds = schema.TensorShapeDynamism
    return schema.Tensor(
        scalar_type=scalar_type_enum(like.dtype),
        storage_offset=0,
        sizes=list(like.shape),
        dim_order=list(range(len(like.shape))),
        requires_grad=False,
        layout=0,
        data_buffer_idx=constant,
        allocation_info=place,
        shape_dynamism=bounds.DYNAMIC_BOUND if isinstance(like, Value) else bounds.STATIC,
    )


class _Method:
    """A method under construction. Its parts refer to each other by their place in ``_table``."""

    def __init__(self, weights: _Weights) -> None:
        self.memory = _Memory()
        self._weights = weights
        self._table: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._operators: dict[Any, int] = {}
        self._instructions: list[Any] = []

    def number_of(self, item: Any, is_cache: bool = False) -> int:
        if isinstance(item, list):
            return self._add(schema.TensorList([self.number_of(it) for it in item]))
        key = item if isinstance(item, torch.Tensor | Value) else repr(item)
        if key not in self._numbers:
            self._numbers[key] = self._add(self._describe(item, is_cache))
        return self._numbers[key]

    def add_call(self, call: Call) -> None:
        declared = call.out_form._schema.arguments[: -len(call.results)]
        # A cast takes its dtype from the tensor that it writes to.
        given = call.args[:1] if call.op is torch.ops.aten.to.dtype else call.args
        args = [*given, *(it.default_value for it in declared[len(given) :])]
        numbers = [self.number_of(arg, it.is_write) for arg, it in zip(args, declared, strict=True)]
        numbers += map(self.number_of, call.results)
        # One more slot receives what the kernel returns, which is its outputs again.
        numbers.append(numbers[-1] if len(call.results) == 1 else self.number_of(call.results))
        operator = self._operators.setdefault(call.out_form, len(self._operators))
        self._instructions.append(schema.Instruction(schema.KernelCall(operator, numbers)))

    def finish(self, name: str, inputs: list[Value], result: Any) -> Any:
        results, layout = tree_flatten(result)
        ends = [self.number_of(it) for it in inputs], [self.number_of(it) for it in results]
        signature = tree_flatten((tuple(inputs), {}))[1].to_str() if inputs else ""
        return schema.ExecutionPlan(
            name=name,
            container_meta_type=schema.ContainerMetadata(signature, layout.to_str()),
            values=self._table,
            inputs=ends[0],
            outputs=ends[1],
            chains=[schema.Chain(*ends, self._instructions, None)],
            operators=[schema.Operator(*op.name().split(".")) for op in self._operators],
            delegates=[],
            non_const_buffer_sizes=self.memory.sizes if inputs else [0],
        )

    def _add(self, described: Any) -> int:
        self._table.append(schema.EValue(described))
        return len(self._table) - 1

    def _describe(self, item: Any, is_cache: bool) -> Any:
        if isinstance(item, Value):
            return _tensor(item, place=self.memory.take(item))
        if is_cache:
            return _tensor(item, place=self.memory.reserve(_CACHES, item.nbytes))
        if isinstance(item, torch.Tensor):
            return _tensor(item, constant=self._weights.number_of(item))
        if isinstance(item, torch.dtype):
            return schema.Int(int(scalar_type_enum(item)))
        return schema.Null() if item is None else _SCALARS[type(item)](item)


def _forward(trace: Trace, weights: _Weights) -> Any:
    last_uses = {value: call for call in trace.calls for value in [*call.operands, *call.results]}
    method = _Method(weights)
    for value in trace.inputs:
        method.number_of(value)
    for call in trace.calls:
        method.add_call(call)
        for value in dict.fromkeys([*call.operands, *call.results]):
            if last_uses[value] is call and value is not trace.output:
                method.memory.release(value)
    return method.finish("forward", trace.inputs, trace.output)


def write_trace(trace: Trace, path: Path, constants: Mapping[str, Any]) -> None:
    """A tensor that an op writes to is a cache: it gets memory, and its values are not stored.

    Each of ``constants`` becomes a method that returns it.
    """
    weights = _Weights()
    methods = [_forward(trace, weights)]
    methods += [_Method(weights).finish(name, [], value) for name, value in constants.items()]
    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=methods,
        constant_buffer=weights.buffers,
        backend_delegate_data=[],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(segment_index=0, offsets=[]),
    )
    data = serialize_pte_binary(PTEFile(program), constant_tensor_alignment=CONSTANT_ALIGNMENT)
    with replacing(path) as file:
        data.write_to_file(file)
