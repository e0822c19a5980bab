"""Lets ExecuTorch run ops that write to an argument, in place wherever that is safe.

Export turns such an op into one that returns new values. ``to_executorch`` turns it back with no
check, although by then a delegate may have moved a read of the old value to after the write.
"""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opkiln._ops import torch_internals


def functionalize_writes(program: ExportedProgram) -> ExportedProgram:
    """Call it before ``to_edge``. A write to part of a tensor becomes a copy out and back.

    PyTorch's newer form of these calls leaves views in the graph, which ExecuTorch can't run.
    """
    if not any(
        _is_custom(node.target) and torch_internals.written_arguments(node.target)
        for node in program.graph.nodes
    ):
        return program
    with torch_internals.functionalizing_without_views():
        return program.run_decompositions({})


def keep_old_values(program: ExportedProgram) -> None:
    """Call it after delegation. An op writes to a copy where the old value is still needed."""
    graph, signature = program.graph, program.graph_signature
    position = {node: index for index, node in enumerate(graph.nodes)}
    buffers = set(signature.buffers_to_mutate.values())
    writable = set(signature.user_inputs_to_mutate.values())
    writable |= {name for name, buffer in signature.inputs_to_buffers.items() if buffer in buffers}

    def is_needed_after(call: Node, value: Node) -> bool:
        if value.op == "placeholder" and value.name not in writable:
            return True
        return any(position.get(reader, -1) > position[call] for reader in value.users)

    calls = graph.find_nodes(op="call_function", target=torch.ops.higher_order.auto_functionalized)
    for call in calls:
        for name in torch_internals.written_arguments(call.args[0]):
            value = call.kwargs[name]
            if isinstance(value, Node) and is_needed_after(call, value):
                with graph.inserting_before(call):
                    copy = graph.call_function(torch.ops.aten.clone.default, (value,))
                copy.meta["val"] = value.meta["val"].clone()
                call.update_kwarg(name, copy)
    program.graph_module.recompile()


def _is_custom(target: Any) -> bool:
    return torch_internals.is_overload(target) and target.namespace != "aten"
