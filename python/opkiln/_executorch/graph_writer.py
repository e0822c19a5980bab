"""Writes a graph as a .pte of kernels, in ExecuTorch's own schema and with its serializer."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from executorch.exir import schema
from executorch.exir._serialize._program import PTEFile, serialize_pte_binary
from executorch.exir.tensor import make_allocation_info, scalar_type_enum
from executorch.exir.version import EXECUTORCH_SCHEMA_VERSION
from executorch.extension.pytree import tree_flatten

from opkiln._executorch.devices import GPUS
from opkiln._executorch.named_data import bytes_of, with_named_data
from opkiln._executorch.saving import CONSTANT_ALIGNMENT, save_program
from opkiln._graph.folding import fold_products
from opkiln._graph.graph import Call, Graph, MemoryPlan, Value
from opkiln._ops.declaration import tensors_in

# The numbers of a method's two blocks of memory. The format reserves 0.
_ACTIVATIONS, _STATE = 1, 2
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
            self.buffers.append(schema.Buffer(bytes_of(tensor)))
        return self._numbers[key]


def planned_bytes(value: Value) -> int:
    """The room of an input or a piece of state. Those follow each other in the graph's order."""
    return value.nbytes + -value.nbytes % CONSTANT_ALIGNMENT


def _is_tensor(item: Any) -> bool:
    return isinstance(item, torch.Tensor | Value)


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


def _plan_outputs(graph: Graph) -> MemoryPlan:
    """The delegate has memory of its own for the other results."""
    *offsets, total = itertools.accumulate(map(planned_bytes, graph.outputs), initial=0)
    return MemoryPlan(dict(zip(graph.outputs, offsets, strict=True)), total)


class _Method:
    """A method under construction. Its parts refer to each other by their place in ``_table``."""

    def __init__(self, weights: _Weights) -> None:
        self._weights = weights
        self._block_sizes = [0]
        self._places: dict[Value, Any] = {}
        self._table: list[Any] = []
        self._numbers: dict[Any, int] = {}
        self._operators: dict[str, int] = {}
        self._instructions: list[Any] = []
        self._delegates: list[Any] = []

    def add_graph(self, graph: Graph, device: str) -> None:
        plan = graph.memory_plan if device == "cpu" else _plan_outputs(graph)
        state, constants = ([], []) if device == "cuda" else (graph.state, graph.constants)
        self._block_sizes = [0, plan.nbytes, 0]
        self._places = {
            it: make_allocation_info(_ACTIVATIONS, at) for it, at in plan.offsets.items()
        }
        for block, values in ((_ACTIVATIONS, graph.inputs), (_STATE, state)):
            for value in values:
                self._places[value] = make_allocation_info(block, self._block_sizes[block])
                self._block_sizes[block] += planned_bytes(value)
        if device != "cpu":
            tensors = [*graph.inputs, *state, *constants, *graph.outputs]
            self._add_delegate_call(GPUS[device].delegate, tensors)
        for call in graph.calls if device == "cpu" else ():
            self._add_call(call)

    def finish(self, name: str, inputs: list[Value], result: Any) -> Any:
        results, layout = tree_flatten(result)
        ends = [self._number_of(it) for it in inputs], [self._number_of(it) for it in results]
        signature = tree_flatten((tuple(inputs), {}))[1].to_str() if inputs else ""
        return schema.ExecutionPlan(
            name=name,
            container_meta_type=schema.ContainerMetadata(signature, layout.to_str()),
            values=self._table,
            inputs=ends[0],
            outputs=ends[1],
            chains=[schema.Chain(*ends, self._instructions, None)],
            operators=[schema.Operator(name, "out") for name in self._operators],
            delegates=self._delegates,
            non_const_buffer_sizes=self._block_sizes,
        )

    def _add_delegate_call(self, name: str, tensors: list[Any]) -> None:
        blob = schema.BackendDelegateDataReference(schema.DataLocation.INLINE, 0)
        self._delegates.append(schema.BackendDelegate(name, blob, []))
        call = schema.DelegateCall(0, [self._number_of(it) for it in tensors])
        self._instructions.append(schema.Instruction(call))

    def _add_call(self, call: Call) -> None:
        numbers = [self._number_of(it) for it in (*call.operands, *call.results)]
        # One more slot receives what the kernel returns, which is its outputs again.
        results = numbers[-len(call.results) :]
        numbers.append(results[0] if len(results) == 1 else self._add(schema.TensorList(results)))
        operator = self._operators.setdefault(call.op.full_name, len(self._operators))
        self._instructions.append(schema.Instruction(schema.KernelCall(operator, numbers)))

    def _number_of(self, item: Any) -> int:
        key = tuple(it if _is_tensor(it) else repr(it) for it in tensors_in(item)), type(item)
        if key not in self._numbers:
            self._numbers[key] = self._add(self._describe(item))
        return self._numbers[key]

    def _add(self, described: Any) -> int:
        self._table.append(schema.EValue(described))
        return len(self._table) - 1

    def _describe(self, item: Any) -> Any:
        if isinstance(item, Value):
            return _tensor(item, place=self._places[item])
        if isinstance(item, list | tuple):
            kind = schema.TensorList if any(map(_is_tensor, item)) else schema.IntList
            return kind([self._number_of(it) for it in item])
        if isinstance(item, torch.Tensor):
            return _tensor(item, constant=self._weights.number_of(item))
        if isinstance(item, torch.dtype):
            return schema.Int(int(scalar_type_enum(item)))
        return schema.Null() if item is None else _SCALARS[type(item)](item)


def write_graph(
    graph: Graph, path: Path, constants: Mapping[str, Any], device: str = "cpu"
) -> None:
    """The graph becomes ``forward``, and each of ``constants`` a method that returns it.

    The state gets memory, but no values. For a GPU, the graph is one call of the delegate.
    """
    if device == "cuda":
        graph = fold_products(graph)
    weights = _Weights()
    forward = _Method(weights)
    forward.add_graph(graph, device)
    blob, named_data = with_named_data(graph) if device == "cuda" else (graph.stored, None)
    result = graph.outputs[0] if len(graph.outputs) == 1 else tuple(graph.outputs)
    methods = [forward.finish("forward", graph.inputs, result)]
    methods += [_Method(weights).finish(name, [], value) for name, value in constants.items()]
    program = schema.Program(
        version=EXECUTORCH_SCHEMA_VERSION,
        execution_plan=methods,
        constant_buffer=weights.buffers,
        backend_delegate_data=[] if device == "cpu" else [schema.BackendDelegateInlineData(blob)],
        segments=[],
        constant_segment=schema.SubsegmentOffsets(segment_index=0, offsets=[]),
    )
    file = PTEFile(program, named_data=named_data)
    save_program(serialize_pte_binary(file, constant_tensor_alignment=CONSTANT_ALIGNMENT), path)
