"""Keeps the results of ``torch.cond`` whole.

ExecuTorch plans every branch of a graph into the same memory, and leaves a result where its branch
wrote it, so the next branch or loop to run overwrites it.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule


def has_branches(program: ExportedProgram) -> bool:
    """Whether it has a ``torch.cond`` or a ``map``."""
    targets = {node.target for node in program.graph.nodes}
    return bool(targets & {torch.ops.higher_order.cond, torch.ops.higher_order.map_impl})


def copy_branch_results(program: ExportedProgram) -> None:
    """Call it after delegation. Each result of a ``torch.cond`` is copied out at once."""
    for module in program.graph_module.modules():
        if not isinstance(module, GraphModule):
            continue
        graph = module.graph
        for cond in graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
            for result in list(cond.users):
                if not isinstance(value := result.meta.get("val"), torch.Tensor):
                    continue
                cond.append(result)
                readers = set(result.users)
                with graph.inserting_after(result):
                    copy = graph.call_function(torch.ops.aten.clone.default, (result,))
                copy.meta["val"] = value.clone()
                result.replace_all_uses_with(copy, readers.__contains__)
                if module is program.graph_module:
                    for spec in program.graph_signature.output_specs:
                        if spec.arg.name == result.name:
                            spec.arg.name = copy.name
        module.recompile()
