"""The default delegate."""

from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node

from opkiln._executorch.found_rows import has_them
from opkiln._executorch.quiet import quiet_dependencies
from opkiln._ops import ops

# ExecuTorch's own kernels for a product are hundreds of times slower. The rest follow a product.
_WITH_FOUND_ROWS = {
    "convolution.default",
    "linear.default",
    "_native_batch_norm_legit_no_training.default",
    "relu.default",
    "sigmoid.default",
}


def xnnpack_partitioner() -> Any:
    """XNNPACK's, which also takes layers whose batch depends on the data, as a RoI head's does.

    Its own leaves those out because the batch may be empty. ``pad_empty_batches`` sees to that.
    """
    with quiet_dependencies():
        from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    return XnnpackPartitioner(
        [
            _with_found_rows(config) if config.target_name in _WITH_FOUND_ROWS else config
            for config in ALL_PARTITIONER_CONFIGS
        ]
    )


def _with_found_rows(config: Any) -> type:
    def check(self: Any, node: Node, dtypes: Any) -> Any:
        x, *weights = (it.meta["val"] for it in node.all_input_nodes)
        if not has_them(x):
            return config._check_inputs_are_valid_dtypes(self, node, dtypes)
        sizes = [*x.shape[1:], *(size for it in weights for size in it.shape)]
        is_fixed = all(isinstance(size, int) and size > 0 for size in sizes)
        return is_fixed and all(it.dtype == torch.float32 for it in (x, *weights))

    return type(config.__name__, (config,), {"_check_inputs_are_valid_dtypes": check})


def pad_empty_batches(program: ExportedProgram) -> None:
    """Call it after delegation. XNNPACK gets at least one row, since none gives it wrong shapes."""
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        target = torch.ops.higher_order.executorch_call_delegate
        for call in module.graph.find_nodes(op="call_function", target=target):
            if module.get_submodule(call.args[0].target).backend_id != "XnnpackBackend":
                continue
            renamed = _pad_call(call)
            for spec in program.graph_signature.output_specs:
                if module is program.graph_module and spec.arg.name in renamed:
                    spec.arg.name = renamed[spec.arg.name]
        module.recompile()


def _pad_call(call: Node) -> dict[str, str]:
    """Returns the new name of each result that it cuts back."""
    graph, counts, renamed = call.graph, {}, {}

    def add(target: Any, *args: Any) -> Node:
        node = graph.call_function(target, args)
        node.meta["val"] = target(*torch.fx.node.map_arg(args, lambda it: it.meta["val"]))
        return node

    for x in filter(_has_found_rows, call.all_input_nodes):
        with graph.inserting_before(call):
            count = add(torch.ops.aten.sym_size.int, x, 0)
            call.replace_input_with(x, add(ops._resize_rows.default, x, count, 1))
        counts[str(count.meta["val"])] = count
    for result in filter(_has_found_rows, list(call.users)):
        readers = set(result.users)
        with graph.inserting_after(result):
            cut = add(ops._resize_rows.default, result, counts[str(result.meta["val"].shape[0])], 0)
        result.replace_all_uses_with(cut, readers.__contains__)
        renamed[result.name] = cut.name
    return renamed


def _has_found_rows(node: Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, torch.Tensor) and has_them(value)
