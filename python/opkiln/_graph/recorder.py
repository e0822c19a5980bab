"""Finds the calls that a function makes, by running it on stand-ins for its tensors.

A stand-in shows no size and takes part in nothing but declared ops. So whatever can be recorded
makes the same calls, with the same settings, for inputs of any size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln._graph.graph import Call, Graph, Value
from opkiln._ops import registry
from opkiln._ops.declaration import Argument, Declaration, as_result, tensors_in
from opkiln._ops.shapes import Sizes


class NotRecordable(TypeError):
    """The function does something with a tensor that a graph can't hold."""


class _StandIn:
    __slots__ = ("_recording", "_value")

    def __init__(self, recording: "_Recording", value: Value) -> None:
        self._recording, self._value = recording, value

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        stand_ins = [
            it for arg in (*args, *kwargs.values()) for it in tensors_in(arg) if isinstance(it, cls)
        ]
        op = stand_ins[0]._recording.ops.get(function) if stand_ins else None
        if op is None:
            raise NotRecordable(f"{getattr(function, '__name__', function)} is no declared op")
        return stand_ins[0]._recording.add(op, args, kwargs)

    def __bool__(self) -> bool:
        raise NotRecordable("it branches on a tensor")


class _Recording:
    def __init__(self) -> None:
        self.calls: list[Call] = []
        self.ops = {
            form: op for op in registry.declarations() for form in (op.packet, op.packet.default)
        }

    def add(self, op: Declaration, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named = (kwargs.get(arg.name) for arg in op.inputs[len(args) :] if arg.default is None)
        given = op.bind([*args, *named]) | kwargs
        values = {arg.name: _operand(op, arg, given[arg.name]) for arg in op.inputs}
        operands, sizes = list(values.values()), Sizes(op, values)
        for arg in op.outputs:
            source = values[arg.dtype_source] if arg.dtype_source else getattr(torch, arg.dtypes[0])
            source = tensors_in(source)[0]
            values[arg.name] = Value(tuple(sizes.shape_of(arg)), getattr(source, "dtype", source))
        results = [values[arg.name] for arg in op.outputs]
        self.calls.append(Call(op, operands, results))
        stand_ins: list[Any] = [_StandIn(self, result) for result in results]
        return as_result(stand_ins)


def _operand(op: Declaration, arg: Argument, given: Any) -> Any:
    if arg.is_tensor_list and isinstance(given, list | tuple):
        return [_operand(op, arg, item) for item in given]
    if isinstance(given, _StandIn):
        return given._value
    if not isinstance(given, torch.Tensor):
        return float(given) if arg.kind == "float" and given is not None else given
    if arg.role == "mutated":
        raise NotRecordable(f"{op.full_name} writes to {arg.name}, which is not the graph's state")
    return given.detach().contiguous()


def record(
    function: Callable[..., Any], inputs: Sequence[Value], state: Sequence[Value] = ()
) -> Graph:
    """The graph of ``function(*inputs, *state)``, which returns a result or a tuple of them.

    Any tensor that it passes to an op becomes a constant, and is not copied.
    """
    recording = _Recording()
    returned = function(*(_StandIn(recording, value) for value in (*inputs, *state)))
    outputs = [it._value for it in (returned if isinstance(returned, tuple) else [returned])]
    return Graph(list(inputs), list(state), recording.calls, outputs)
