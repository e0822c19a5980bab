"""Takes from XNNPACK the float layers that it runs at half of PyTorch's speed."""

import operator
from typing import Any

import torch
from torch.fx import Node

from opkiln._executorch.fusion.patterns import arguments_of, aten, dtype_of, is_call, shape_of
from opkiln._executorch.fusion.rewriter import Rewriter
from opkiln._ops import ops

_PANEL = 16  # The outputs in a panel of _conv3x3's weight.
# With less, Winograd's transforms and the changes of layout around them take back its gain.
_FEWEST_CHANNELS = 64
_SHORTEST_SIDE = 7
# XNNPACK doesn't cut a product's inputs into spans, and from here its panel outgrows an L2 cache.
_FEWEST_INPUTS = 8192


def is_slow_in_xnnpack(node: Node) -> bool:
    if not is_call(node, aten.linear.default, aten.conv2d.default):
        return False
    given = arguments_of(node)
    x, weight = given["input"], given["weight"]
    sizes = shape_of(weight)
    if weight.op != "placeholder" or not all(it.is_number for it in sizes):
        return False
    if {dtype_of(it) for it in (node, x, weight)} != {torch.float32}:
        return False
    if node.target == aten.linear.default:
        return len(sizes) == 2 and bool(sizes[1] >= _FEWEST_INPUTS)
    return (
        {given["groups"], *given["stride"], *given["padding"], *given["dilation"]} == {1}
        and sizes[2:] == [3, 3]
        and min(sizes[:2]) >= _FEWEST_CHANNELS
        and len(shape_of(x)) == 4
        and not any(it.is_number and it < _SHORTEST_SIDE for it in shape_of(x)[2:])
    )


def replace_float_layers(rewriter: Rewriter) -> None:
    packed: dict[tuple[Any, ...], list[Node]] = {}  # A head that runs on every level has one copy.
    for node in list(filter(is_slow_in_xnnpack, rewriter.graph.nodes)):
        given = arguments_of(node)
        x, *parameters = given["input"], given["weight"], given["bias"]
        if not _are_constant(rewriter, parameters):
            continue
        if node.target == aten.conv2d.default:
            _replace_convolution(rewriter, node, x, parameters, packed)
        elif parameters[1] is None or shape_of(parameters[1]) == shape_of(parameters[0])[:1]:
            node.replace_all_uses_with(
                rewriter.call(node, ops._dense_linear.default, x, *parameters)
            )


def _replace_convolution(
    rewriter: Rewriter,
    last: Node,
    x: Node,
    parameters: list[Any],
    packed: dict[tuple[Any, ...], list[Node]],
) -> None:
    """With the batch norm and the ReLU that follow it, where nothing else reads their inputs."""
    norm = _only_reader(last, aten._native_batch_norm_legit_no_training.default)
    normed = norm and _only_reader(norm, operator.getitem)
    if norm and normed and normed.args[1] == 0 and _are_constant(rewriter, norm.args[1:5]):
        last, parameters = normed, [*parameters, *norm.args[1:5], norm.args[6]]
    if (key := tuple(parameters)) not in packed:
        values: list[Any] = [rewriter.constant(it) if isinstance(it, Node) else it for it in key]
        packed[key] = [rewriter.add_constant(it, parameters[0]) for it in _pack(*values)]
    relu = _only_reader(last, aten.relu.default)
    fused = rewriter.call(relu or last, ops._conv3x3.default, x, *packed[key], relu is not None)
    (relu or last).replace_all_uses_with(fused)


def _only_reader(node: Node, target: Any) -> Node | None:
    readers = list(node.users)
    is_only = len(readers) == 1 and is_call(readers[0], target) and readers[0].args[0] is node
    return readers[0] if is_only else None


def _are_constant(rewriter: Rewriter, values: Any) -> bool:
    return all(it is None or rewriter.constant(it) is not None for it in values)


def _pack(weight: torch.Tensor, bias: torch.Tensor | None, *norm: Any) -> list[torch.Tensor]:
    """_conv3x3's weight and bias."""
    bias = weight.new_zeros(len(weight)) if bias is None else bias.clone()
    if norm:
        gain, shift, mean, variance, eps = norm
        scale = (variance + eps).rsqrt() * (1 if gain is None else gain)
        weight = weight * scale[:, None, None, None]
        bias = (bias - mean) * scale + (0 if shift is None else shift)
    padded = torch.nn.functional.pad(weight.flatten(2), (0, 0, 0, 0, 0, -len(weight) % _PANEL))
    return [padded.unflatten(0, (-1, _PANEL)).permute(0, 2, 3, 1).contiguous(), bias]
