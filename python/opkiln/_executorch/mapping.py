"""Replaces the ops that ExecuTorch has no kernel for with the declared ops that stand for them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opkiln._executorch.lowerings import LOWERINGS, PARTIAL_LOWERINGS
from opkiln._ops import registry, torch_internals
from opkiln._ops.declaration import Declaration, ForeignOp, as_outputs, as_result


def map_ops(program: ExportedProgram) -> ExportedProgram:
    """Returns ``program`` with each op that a declared op stands for replaced by that.

    ``opkiln.export`` does this by itself. In your own pipeline, call it before ``to_edge``.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be an ExportedProgram, got {type(program).__name__}")
    # Of two that stand for one op, the one loaded last wins, so a user's replaces a built-in one.
    declared = {it.name: (op, it) for op in registry.declarations() for it in op.stands_for}
    program = _uncover(program, declared.keys() | LOWERINGS.keys())
    table: dict[Any, Callable[..., Any]] = {}
    for target, nodes in _calls(program).items():
        if target.name() in declared:
            table[target] = _StandIn(*declared[target.name()], target, nodes)
        elif target.name() in LOWERINGS:
            table[target] = LOWERINGS[target.name()]
        elif target.name() in PARTIAL_LOWERINGS:
            applies, lowering = PARTIAL_LOWERINGS[target.name()]
            if any(applies(*_values(node)[0]) for node in nodes):
                table[target] = functools.partial(_lower_if, applies, lowering)
    # Swapping the nodes' targets would not do: only tracing our nms bounds the size of its result.
    return program.run_decompositions(table) if table else program


def _calls(program: ExportedProgram) -> dict[Any, list[Node]]:
    calls: dict[Any, list[Node]] = {}
    for graph in (it.graph for it in program.graph_module.modules() if hasattr(it, "graph")):
        for node in graph.nodes:
            if torch_internals.is_overload(node.target):
                calls.setdefault(node.target, []).append(node)
    return calls


def _values(node: Node) -> Any:
    """The positional and the keyword arguments of a call, as they were traced."""
    return torch.fx.node.map_arg((node.args, node.kwargs), lambda it: it.meta["val"])


def _lower_if(applies: Callable[..., bool], lowering: Callable[..., Any], *args: Any) -> Any:
    return lowering(*args) if applies(*args) else NotImplemented


def _uncover(program: ExportedProgram, names: Collection[str]) -> ExportedProgram:
    """Brings out the named ops from composite ones, such as argsort, and from in-place ones."""
    opened: set[Any] = set()
    while True:
        calls = {op: it for op, it in _calls(program).items() if op.name() not in names}
        composites = {op for op, nodes in calls.items() if _is_made_of(op, nodes, names)}
        in_place = {op for op in calls if _functional_name(op.name()) in names}
        if (composites | in_place) <= opened:
            return program
        opened |= composites | in_place
        known = torch.export.default_decompositions()
        # Any new trace is functional.
        program = program.run_decompositions({op: known[op] for op in composites if op in known})


def _functional_name(name: str) -> str:
    base, dot, overload = name.partition(".")
    return base.removesuffix("_") + dot + overload


def _is_made_of(op: Any, nodes: list[Node], names: Collection[str]) -> bool:
    if not op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
        return False
    # A composite may choose its op by rank, as grid_sampler does.
    by_rank = {
        tuple(getattr(it.meta.get("val"), "ndim", 0) for it in node.all_input_nodes): node
        for node in nodes
    }
    # One that can't run without data is left to ExecuTorch.
    with torch_internals.recording_ops() as parts:
        for node in by_rank.values():
            with contextlib.suppress(Exception):
                args, kwargs = torch.fx.node.map_arg((node.args, node.kwargs), _without_data)
                op(*args, **kwargs)
    return any(part.name() in names for part in parts)


def _without_data(node: Node) -> Any:
    def concrete(size: Any) -> Any:
        return (size.node.hint or 2) if isinstance(size, torch.SymInt) else size

    value = node.meta["val"]
    if not isinstance(value, torch.Tensor):
        return concrete(value)
    return torch.empty([concrete(it) for it in value.shape], dtype=value.dtype, device="meta")


@dataclasses.dataclass(eq=False)
class _StandIn:
    """Calls a declared op with the arguments of the op that it stands for."""

    op: Declaration
    foreign: ForeignOp
    target: Any
    nodes: list[Node]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs(args, kwargs)
        expected = self._result_dtypes[self._dtypes(args, kwargs)]
        # Such as an integer for erfinv, whose result is a float.
        source = str(self.op.outputs[0].dtype_source)
        if isinstance(inputs.get(source), torch.Tensor) and inputs[source].dtype != expected[0]:
            inputs[source] = inputs[source].to(expected[0])
        outputs = list(as_outputs(self.op.packet.default(**inputs)))[: len(expected)]
        for index, dtype in enumerate(expected):
            if index == len(outputs):
                if self._is_read(index):
                    raise self._refusal(f"it has no output {index}, which the model reads")
                outputs.append(outputs[0].new_empty(0, dtype=dtype))
            elif outputs[index].dtype != dtype:
                raise self._refusal(f"its output {index} is {outputs[index].dtype}, not {dtype}")
        return as_result(outputs)

    def _inputs(self, args: Any, kwargs: Any) -> dict[str, Any]:
        given = torch_internals.bind_arguments(self.target, args, kwargs)
        defaults = torch_internals.default_arguments(self.target)
        for name, value in list(given.items())[len(self.foreign.inputs) :]:
            if name not in defaults or torch.is_tensor(value) or value != defaults[name]:
                raise self._refusal(f"it has no input for the argument {name}")
        pairs = zip(self.foreign.inputs, given.values(), strict=False)
        return {name: value for name, value in pairs if name != "_"}

    def _dtypes(self, args: Any, kwargs: Any) -> tuple[torch.dtype, ...]:
        given = torch_internals.bind_arguments(self.target, args, kwargs)
        found = (getattr(it, "dtype", it) for it in torch_internals.tree_leaves(given))
        return tuple(it for it in found if isinstance(it, torch.dtype))

    @functools.cached_property
    def _result_dtypes(self) -> dict[tuple[torch.dtype, ...], list[torch.dtype]]:
        """Those that PyTorch gave in the first trace, by the dtypes among the arguments."""
        return {
            self._dtypes(*_values(node)): [it.dtype for it in as_outputs(node.meta["val"])]
            for node in self.nodes
        }

    def _is_read(self, index: int) -> bool:
        return any(it.args[1:] == (index,) and it.users for node in self.nodes for it in node.users)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.foreign.name} can't become {self.op.full_name}: {reason}")
