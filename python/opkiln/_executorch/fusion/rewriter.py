"""Edits the graph of an exported program, and keeps its signature and constants in step."""

import dataclasses
import operator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ExportGraphSignature, InputKind, TensorArgument
from torch.fx import Node, map_arg

from opkiln._executorch.fusion.patterns import aten

_CONSTANTS = (InputKind.PARAMETER, InputKind.BUFFER, InputKind.CONSTANT_TENSOR)


class Rewriter:
    def __init__(self, program: ExportedProgram) -> None:
        """It takes over the graph of ``program``, which must be functional, but not its weights."""
        self.graph = program.graph
        self._program = program
        self._specs = {spec.arg.name: spec for spec in program.graph_signature.input_specs}
        self._stores: tuple[dict[str, Any], ...] = dict(program.state_dict), dict(program.constants)
        self._written = {spec.target for spec in program.graph_signature.output_specs}
        # ExecuTorch drops these too. Here they would keep a replaced node alive.
        for node in self.calls(aten._assert_tensor_metadata.default):
            self.graph.erase_node(node)

    def calls(self, *targets: Any) -> list[Node]:
        return [node for node in self.graph.nodes if node.target in targets]

    def call(self, before: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
        """Adds a call, which errors will blame on the line of ``before``."""
        with self.graph.inserting_before(before):
            node = self.graph.call_function(target, args, kwargs)
        values: Any = map_arg((args, kwargs), lambda it: it.meta["val"])
        like = before.meta["val"]
        with like.fake_mode:
            node.meta = before.meta | {"val": target(*values[0], **values[1])}
        for stale in ("tensor_meta", "unbacked_bindings"):
            node.meta.pop(stale, None)
        return node

    def results(self, before: Node, call: Node) -> list[Node]:
        count = len(call.meta["val"])
        return [self.call(before, operator.getitem, call, index) for index in range(count)]

    def constant(self, value: Any) -> torch.Tensor | None:
        """The tensor, if this is a weight or a buffer that nothing writes to."""
        spec = self._specs.get(value.name) if isinstance(value, Node) else None
        if spec is None or spec.kind not in _CONSTANTS or spec.target in self._written:
            return None
        return self._store_of(spec.target)[spec.target].detach()

    def add_constant(self, tensor: torch.Tensor, first: Node) -> Node:
        """Adds a constant of the same kind as ``first``, which is the first of its parts."""
        with self.graph.inserting_after(first):
            node = self.graph.placeholder(f"{first.name}_joined")
        node.target = node.name
        spec = self._specs[first.name]
        path, dot, _ = str(spec.target).rpartition(".")
        target = path + dot + node.name
        if spec.kind == InputKind.PARAMETER:
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        node.meta["val"] = first.meta["val"].fake_mode.from_tensor(tensor, static_shapes=True)
        self._store_of(spec.target)[target] = tensor
        self._specs[node.name] = dataclasses.replace(
            spec, arg=TensorArgument(node.name), target=target
        )
        return node

    def finish(self) -> ExportedProgram:
        # ExecuTorch would store even the buffers that nothing reads.
        for node in self.graph.find_nodes(op="placeholder"):
            if not node.users and self.constant(node) is not None:
                self.graph.erase_node(node)
        # A fused op's result may have other strides than the one that a view was traced on.
        for node in self.calls(aten.view.default, aten._unsafe_view.default):
            node.target = aten.reshape.default
        old = self._program
        inputs = [self._specs[node.name] for node in self.graph.find_nodes(op="placeholder")]
        results: Any = self.graph.output_node().args[0]
        outputs = [
            dataclasses.replace(spec, arg=TensorArgument(node.name))
            if isinstance(spec.arg, TensorArgument)
            else spec
            for spec, node in zip(old.graph_signature.output_specs, results, strict=True)
        ]
        kept = {spec.target for spec in inputs}
        weights, constants = (
            {name: it[name] for name in it if name in kept} for it in self._stores
        )
        old.graph_module.recompile()
        return ExportedProgram(
            root=old.graph_module,
            graph=self.graph,
            graph_signature=ExportGraphSignature(inputs, outputs),
            state_dict=weights,
            range_constraints=old.range_constraints,
            module_call_graph=old.module_call_graph,
            example_inputs=old.example_inputs,
            constants=constants,
        )

    def _store_of(self, target: str | None) -> dict[Any, Any]:
        return next(store for store in self._stores if target in store)
