"""Gives opkiln's delegate each connected run of declared ops that a GPU can take."""

import operator
from typing import Any

import torch
from executorch.exir.backend.backend_details import BackendDetails, PreprocessResult
from executorch.exir.backend.partitioner import DelegationSpec, Partitioner, PartitionResult
from executorch.exir.backend.utils import tag_constant_data
from executorch.exir.sym_util import eval_shape_upper_bound
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import create_op_support

from opkiln._executorch.devices import GPUS
from opkiln._executorch.named_data import with_named_data
from opkiln._graph.graph import Call, Graph, Value
from opkiln._ops import registry, torch_internals
from opkiln._ops.declaration import Declaration, tensors_in


def _declaration(node: Node) -> Declaration | None:
    name = torch_internals.name_of(node.target)
    return next((op for op in registry.declarations() if op.full_name == name), None)


def _is_plain_tensor(example: Any) -> bool:
    if not isinstance(example, torch.Tensor) or example.dtype == torch.float64:
        return False
    return example.is_contiguous()


def _suits(node: Node, device: str) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], Node) and _suits(node.args[0], device)
    op = _declaration(node)
    # This build may lack the CUDA kernels of the one that runs the program, which then decides.
    if op is None or op.mutated or (device == "metal" and "mps" not in op.devices):
        return False
    # A graph's scalars are fixed, and the program must know each result's size before the call.
    if any(size.is_bound for arg in op.outputs for size in arg.sizes):
        return False
    examples = [*(it.meta.get("val") for it in node.all_input_nodes), *tensors_in(node.meta["val"])]
    return all(map(_is_plain_tensor, examples))


class OpkilnPartitioner(Partitioner):  # type: ignore[misc]
    """For CUDA the delegate owns its weights. Metal uses the program's, where they are mapped."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self._device = device

    def partition(self, exported_program: ExportedProgram) -> Any:
        partitions = CapabilityBasedPartitioner(
            exported_program.graph_module,
            create_op_support(lambda _modules, node: _suits(node, self._device)),
            allows_single_node_partition=True,
        ).propose_partitions()
        tags = {}
        for partition in partitions:
            tags[tag := f"opkiln{partition.id}"] = DelegationSpec(GPUS[self._device].delegate, [])
            for node in partition.nodes:
                node.meta["delegation_tag"] = tag
        if self._device == "cuda":
            tag_constant_data(exported_program)
        return PartitionResult(exported_program, tags)


def _largest(example: torch.Tensor) -> Value:
    return Value(tuple(eval_shape_upper_bound(example.shape)), example.dtype)


def _graph_of(program: ExportedProgram) -> Graph:
    values: dict[Node, Any] = {}
    inputs, calls, outputs = [], [], []
    tensors = program.state_dict | program.constants
    owned = {it.arg.name: it.target for it in program.graph_signature.input_specs if it.target}
    for node in program.graph.nodes:
        args, named = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
        if node.op == "placeholder" and node.name in owned:
            values[node] = tensors[owned[node.name]].detach()
        elif node.op == "placeholder":
            values[node] = _largest(node.meta["val"])
            inputs.append(values[node])
        elif node.op == "output":
            outputs = list(args[0])
        elif node.target is operator.getitem:
            values[node] = args[0][args[1]]
        elif op := _declaration(node):
            given = op.bind(args) | named
            results = list(map(_largest, tensors_in(node.meta["val"])))
            calls.append(Call(op, [given[it.name] for it in op.inputs], results))
            values[node] = results[0] if len(results) == 1 else results
    return Graph(inputs, [], calls, outputs)


class OpkilnMetal(BackendDetails):  # type: ignore[misc]
    """ExecuTorch finds it by its name, which is the delegate's."""

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Any) -> Any:
        return PreprocessResult(_graph_of(edge_program).stored)


class OpkilnCuda(BackendDetails):  # type: ignore[misc]
    @classmethod
    def copy_exported_program_for_preprocess(
        cls, edge_program: ExportedProgram, compile_specs: Any
    ) -> ExportedProgram:
        """It is only read, and a copy would hold the weights twice."""
        return edge_program

    @staticmethod
    def preprocess(edge_program: ExportedProgram, compile_specs: Any) -> Any:
        blob, data = with_named_data(_graph_of(edge_program))
        return PreprocessResult(blob, data_store_output=data)
