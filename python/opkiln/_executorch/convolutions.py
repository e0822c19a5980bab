"""Quantizes a program's convolutions for XNNPACK, with scales from calibration data."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from opkiln._executorch.quiet import quiet_dependencies
from opkiln._ops import torch_internals

aten = torch.ops.aten

_CONVOLUTIONS = {aten.conv1d.default, aten.conv2d.default}
_ADDITIONS = {aten.add.Tensor, aten.add_.Tensor}
_BETWEEN = {*_ADDITIONS, aten.relu.default, aten.relu_.default, aten.max_pool2d.default}
# In order: a ReLU must be taken with its op before that is taken alone.
_PATTERNS = ("conv_relu", "conv", "add_relu", "add")


def batches_of(calibration: Any) -> list[tuple[Any, ...]]:
    """Each batch as the arguments of ``forward``."""
    batches = [calibration] if isinstance(calibration, torch.Tensor) else calibration
    if not isinstance(batches, Iterable) or isinstance(batches, str | dict):
        raise TypeError(f"calibration must be an iterable of inputs, got {type(batches).__name__}")
    found = [tuple(it) if isinstance(it, tuple | list) else (it,) for it in batches]
    if not found:
        raise ValueError("calibration must hold at least one input")
    tensors = filter(torch.is_tensor, torch_internals.tree_leaves(found))
    if not all(it.isfinite().all() for it in tensors):
        raise ValueError("calibration must be finite, but it holds NaN or infinity")
    return found


def without_star_args(module: torch.nn.Module, dynamic_shapes: Any) -> Any:
    """The same shapes for an exported module, which has a parameter for each of ``*args``."""
    parameters = inspect.signature(module.forward).parameters.values()
    if not dynamic_shapes or all(it.kind != it.VAR_POSITIONAL for it in parameters):
        return dynamic_shapes
    if isinstance(dynamic_shapes, dict):
        dynamic_shapes = [dynamic_shapes[it.name] for it in parameters if it.name in dynamic_shapes]
    pairs = zip(parameters, dynamic_shapes, strict=False)
    return tuple(
        one
        for it, shapes in pairs
        for one in (shapes if it.kind == it.VAR_POSITIONAL else [shapes])
    )


def quantize_convolutions(
    program: ExportedProgram,
    batches: list[tuple[Any, ...]],
    inputs: tuple[Any, ...],
    dynamic_shapes: Any,
) -> ExportedProgram:
    """Weights get a scale for each channel, and activations one for each tensor."""
    with quiet_dependencies():
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    if not any(node.target in _CONVOLUTIONS for node in program.graph.nodes):
        raise ValueError("it has no conv1d or conv2d, which is all that calibration is for")
    quantizer = xnnpack.XNNPACKQuantizer()
    patterns = {it.name: it for it in quantizer.SUPPORTED_PATTERNS}
    quantizer.SUPPORTED_PATTERNS = [patterns[name] for name in _PATTERNS]
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))
    quantizer.set_filter_function(
        lambda it: it.target not in _ADDITIONS or _follows_convolution(it)
    )
    # It would make tensors of the graph's numbers, and the fusion passes look for those.
    quantizer.transform_for_annotation = lambda module: module

    module = program.module()
    # Running the module must not advance the state of the one that it came from.
    for name, buffer in list(module.named_buffers(remove_duplicate=False)):
        path, _, leaf = name.rpartition(".")
        setattr(module.get_submodule(path), leaf, buffer.clone())
    initial = {name: buffer.clone() for name, buffer in module.named_buffers()}
    with quiet_dependencies():
        observed = prepare_pt2e(module, quantizer)
        for batch in batches:
            observed(*torch_internals.tree_map_only(torch.Tensor, torch.clone, batch))
        converted = convert_pt2e(observed)  # Folding constants also runs writes to buffers.
        for name, buffer in converted.named_buffers():
            if name in initial:
                buffer.copy_(initial[name])
        return torch.export.export(converted, inputs, dynamic_shapes=dynamic_shapes)


def _follows_convolution(node: Node) -> bool:
    """Whether all that it reads is in int8 already. A transformer's residuals stay in float."""
    seen, waiting = set(), [node]
    while waiting:
        if (node := waiting.pop()) in seen or node.target in _CONVOLUTIONS:
            continue
        if node.target not in _BETWEEN:
            return False
        seen.add(node)
        waiting += node.all_input_nodes
    return True
