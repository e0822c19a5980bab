"""A decoder's forward as a flat list of op calls.

A fused decoder makes the same calls, with the same settings, for any number of tokens. So one run
on empty tensors finds them all. Replaying that list spares each step the modules' Python, and
writing it as a .pte spares an export more than ten symbolic traces.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from opkiln._ops.calls import dispatcher_of

_aten = torch.ops.aten
# The ops of PyTorch that a trace may hold, and their forms that write to a given tensor.
_OUT_FORMS = {
    _aten.select.int: _aten.select_copy.int_out,
    _aten.cat.default: _aten.cat.out,
    _aten.to.dtype: _aten._to_copy.out,
    _aten.embedding.default: _aten.embedding.out,
}


@dataclasses.dataclass(frozen=True, eq=False)
class Value:
    """An input or a result, at its largest."""

    shape: torch.Size
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Call:
    """``args`` holds values, lists of values, weights and settings."""

    op: Any
    args: list[Any]
    results: list[Value]

    @property
    def out_form(self) -> Any:
        return _OUT_FORMS.get(self.op) or self.op.overloadpacket.out

    @property
    def operands(self) -> list[Value]:
        return [arg for arg in pytree.tree_leaves(self.args) if isinstance(arg, Value)]


@dataclasses.dataclass(frozen=True)
class Trace:
    inputs: list[Value]
    calls: list[Call]
    output: Value

    def as_function(self) -> Callable[..., torch.Tensor]:
        """Call it in inference mode."""
        steps = [
            (dispatcher_of(call.op), [*call.args], _places(call), call.results)
            for call in self.calls
        ]

        def replay(*inputs: torch.Tensor) -> torch.Tensor:
            known = dict(zip(self.inputs, inputs, strict=True))
            # Nothing reads a cache's version counter, and each bump is a call into Python.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                for op, args, places, results in steps:
                    for at, arg in places:
                        args[at] = known[arg] if type(arg) is Value else [known[it] for it in arg]
                    if len(results) == 1:
                        known[results[0]] = op(*args)
                    else:
                        known.update(zip(results, op(*args), strict=True))
            return known[self.output]

        return replay


def _places(call: Call) -> list[tuple[int, Any]]:
    return [(at, arg) for at, arg in enumerate(call.args) if isinstance(arg, Value | list)]


class _UnknownOp(Exception):
    """Its settings might depend on the number of tokens."""


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.values: dict[torch.Tensor, Value] = {}  # Tensors hash by identity.

    def add(self, tensor: torch.Tensor) -> Value:
        return self.values.setdefault(tensor, Value(tensor.shape, tensor.dtype))

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        held = pytree.tree_map_only(torch.Tensor, lambda it: self.values.get(it, it), [*args])
        call = Call(op, held, [])
        if not call.operands:
            return op(*args, **(kwargs or {}))
        if kwargs or (op.namespace != "opkiln" and op not in _OUT_FORMS):
            raise _UnknownOp
        results = op(*pytree.tree_map_only(torch.Tensor, lambda it: it.to("meta"), args))
        call.results.extend(map(self.add, pytree.tree_leaves(results)))
        self.calls.append(call)
        return results


def record(forward: Callable[..., torch.Tensor], largest: Sequence[torch.Tensor]) -> Trace | None:
    """Runs no kernel. None if ``forward`` needs other ops of PyTorch than the few known here."""
    recorder = _Recorder()
    try:
        with torch.inference_mode():
            empty = [tensor.to("meta") for tensor in largest]
            inputs = [recorder.add(tensor) for tensor in empty]
            with recorder:
                output = forward(*empty)
    except _UnknownOp:
        return None
    return Trace(inputs, recorder.calls, recorder.values[output])
