"""Replaces the ops that ExecuTorch has no kernel for, and opkiln has."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.export import ExportedProgram

from opkiln._base.rebinding import rebind, restore
from opkiln._ops import ops, torch_internals


def _erfinv(x: torch.Tensor) -> torch.Tensor:
    return ops.erfinv(x if x.is_floating_point() else x.to(torch.get_default_dtype()))


def _with_channel_mapping(op: Any) -> Callable[..., Any]:
    """torchvision's position-sensitive ops also return the channel that each bin read."""

    def replacement(features: torch.Tensor, *args: Any) -> tuple[torch.Tensor, torch.Tensor]:
        output = op(features, *args)
        channels = torch.arange(features.shape[1], dtype=torch.int32, device=features.device)
        return output, channels.view(output.shape[1:]).expand_as(output)

    return replacement


# By name, so that torchvision need not be imported.
_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "aten::erfinv": _erfinv,
    "aten::special_erfinv": _erfinv,
    "torchvision::nms": ops.nms.default,
    "torchvision::roi_align": ops.roi_align.default,
    "torchvision::roi_pool": ops.roi_pool.default,
    "torchvision::ps_roi_align": _with_channel_mapping(ops.ps_roi_align.default),
    "torchvision::ps_roi_pool": _with_channel_mapping(ops.ps_roi_pool.default),
}


def map_ops(program: ExportedProgram) -> ExportedProgram:
    """Returns ``program`` with ``aten.erfinv`` and torchvision's nms and RoI ops as opkiln's.

    ``opkiln.export`` does this by itself. In your own pipeline, call it before ``to_edge``.
    """
    if not isinstance(program, ExportedProgram):
        raise TypeError(f"program must be an ExportedProgram, got {type(program).__name__}")
    graphs = (it.graph for it in program.graph_module.modules() if hasattr(it, "graph"))
    targets: set[Any] = {node.target for graph in graphs for node in graph.nodes}
    # Tracing again turns an op that works in place into the functional one.
    if torch.ops.aten.erfinv_.default in targets:
        targets.add(torch.ops.aten.erfinv.default)
    table = {
        target: _REPLACEMENTS[target.name()]
        for target in targets
        if torch_internals.is_overload(target) and target.name() in _REPLACEMENTS
    }
    # Swapping the nodes' targets would not do: only tracing our nms bounds the size of its result.
    return program.run_decompositions(table) if table else program


@contextlib.contextmanager
def traceable_batched_nms() -> Iterator[None]:
    """Replaces torchvision's batched_nms, which branches on the data and leaves no op to map."""

    def batched_nms(boxes: Any, scores: Any, idxs: Any, iou_threshold: float) -> Any:
        return ops.nms(boxes, scores, iou_threshold, idxs)

    bindings = rebind([batched_nms]) if "torchvision.ops" in sys.modules else []
    try:
        yield
    finally:
        restore(bindings)
