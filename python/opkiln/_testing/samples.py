"""Draws an op's inputs from its declaration."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from opkiln._ops.declaration import Argument, Declaration, dtype_name, tensors_in
from opkiln._ops.shapes import Sizes
from opkiln._testing.call import Call

# What a declaration leaves open, by name: a scalar, a size, or "..." for the leading sizes. A
# tensor's entry is a function of its shape, or RANDOM for an optional one that is to be there.
Case = Mapping[str, Any]
RANDOM = object()

ODD_SIZES = (37, 19, 11, 7, 5, 3)
ROUND_SIZES = (32, 16)
_LIST_LENGTH = 2


def _dtype(arg: Argument, wanted: torch.dtype) -> torch.dtype:
    return wanted if dtype_name(wanted) in arg.dtypes else getattr(torch, arg.dtypes[0])


def _scalar(arg: Argument, dtype: torch.dtype, size: int) -> Any:
    if arg.default is not None:
        return arg.default_value
    if arg.kind == "ScalarType":
        return _dtype(arg, dtype)
    if arg.choices:
        return arg.choices[0]
    number = next(
        it for it in (size, arg.minimum, arg.maximum) if it is not None and arg.admits(it)
    )
    return {"int": number, "int[]": [number] * _LIST_LENGTH, "float": 0.75, "bool": True}[arg.kind]


def _random(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    # Small integers, since they are often indices.
    return torch.rand(shape) * 1.9 - 0.95 if dtype.is_floating_point else torch.randint(2, shape)


def _tensor(arg: Argument, shape: list[int], dtype: torch.dtype, make: Any) -> torch.Tensor:
    tensor = _random(shape, dtype) if make is RANDOM else make(shape)
    is_chosen = not tensor.is_floating_point() and dtype_name(tensor.dtype) in arg.dtypes
    return tensor if is_chosen else tensor.to(dtype)


def _list_shapes(arg: Argument, whole: list[int]) -> list[list[int]]:
    """Two shapes, which share each ``*`` size unevenly."""
    first, second = list(whole), list(whole)
    for dim, rule in zip(arg.dims, arg.sizes, strict=True):
        if rule.is_sum:
            first[dim] = whole[dim] // 3
            second[dim] -= first[dim]
    return [first, second]


def draw(op: Declaration, case: Case, dtype: torch.dtype, sizes: Sequence[int] = ODD_SIZES) -> Call:
    """Each floating tensor is in ``dtype``, if it may be. ``sizes`` serve those left open."""
    values: dict[str, Any] = {
        arg.name: None if arg.is_tensor else case.get(arg.name, _scalar(arg, dtype, sizes[-1]))
        for arg in op.inputs
    }
    tensors = [it for it in op.inputs if it.is_tensor and (it.name in case or not it.optional)]
    known = Sizes(op, values)
    known.ellipsis = case.get("...", (3, 23))
    known.names |= {f"len({arg.name})": _LIST_LENGTH for arg in tensors if arg.is_tensor_list}
    spare = itertools.cycle(sizes)
    for name in (rule.bare_name for arg in tensors for rule in arg.sizes):
        if name is not None and name not in known.names:
            known.names[name] = case[name] if name in case else next(spare)
    for arg in tensors:
        source = tensors_in(values.get(str(arg.dtype_source)))
        kind = getattr(source[0], "dtype", source[0]) if source else _dtype(arg, dtype)
        shapes = (
            _list_shapes(arg, known.shape_of(arg)) if arg.is_tensor_list else [known.shape_of(arg)]
        )
        drawn = [_tensor(arg, shape, kind, case.get(arg.name, RANDOM)) for shape in shapes]
        values[arg.name] = drawn if arg.is_tensor_list else drawn[0]
    return Call(op, values)
