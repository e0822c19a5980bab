"""``torch.vmap`` for any declared op: one call where the declaration allows, or one a sample."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from opkiln._ops.declaration import Argument, Declaration, as_outputs, as_result


def run_batched(op: Declaration, info: Any, in_dims: Sequence[Any], *args: Any) -> tuple[Any, Any]:
    """Returns the op's result, and the batch's dimension in each output."""
    given = list(zip(op.inputs, args, in_dims, strict=False))
    for arg, _, dim in given:
        if arg.role == "mutated" and dim is None:
            raise RuntimeError(
                f"{op.full_name} writes to {arg.name}, so vmap must map over {arg.name} too"
            )
    if all(_can_fold(*item) for item in given):
        result = op.packet.default(*(_fold(*item, info.batch_size) for item in given))
        return result, as_result([arg.ellipsis for arg in op.outputs])
    if info.batch_size == 0:
        raise RuntimeError(f"{op.full_name} can't be mapped over an empty batch")
    columns = [_samples(*item, info.batch_size) for item in given]
    results = [as_outputs(op.packet.default(*sample)) for sample in zip(*columns, strict=True)]
    outputs = [_stack(op, *item) for item in zip(op.outputs, zip(*results), strict=True)]  # noqa: B905
    return as_result(outputs), as_result([0] * len(outputs))


def _each(arg: Argument, value: Any, dim: Any, function: Callable[[Any, Any], Any]) -> Any:
    return list(map(function, value, dim)) if arg.is_tensor_list else function(value, dim)


def _can_fold(arg: Argument, value: Any, dim: Any) -> bool:
    if value is None or not arg.is_tensor:
        return True
    if arg.batchable:
        # A sample with too few dimensions must be refused, not be given the batch as one.
        has_rank = _each(
            arg, value, dim, lambda it, at: it.dim() - (at is not None) >= len(arg.sizes)
        )
        return all(has_rank) if arg.is_tensor_list else has_rank
    is_mapped = any(at is not None for at in dim) if arg.is_tensor_list else dim is not None
    return not is_mapped and arg.ellipsis is None


def _fold(arg: Argument, value: Any, dim: Any, size: int) -> Any:
    """Makes the batch the first of the sizes that ``...`` stands for."""

    def fold(tensor: torch.Tensor, at: int | None) -> torch.Tensor:
        batched = tensor.expand(size, *tensor.shape) if at is None else tensor
        return batched.movedim(at or 0, arg.ellipsis or 0)

    return _each(arg, value, dim, fold) if arg.batchable and value is not None else value


def _samples(arg: Argument, value: Any, dim: Any, size: int) -> Sequence[Any]:
    def split(tensor: torch.Tensor, at: int | None) -> Sequence[torch.Tensor]:
        if at is None:
            return [tensor] * size
        if arg.role == "mutated":  # Autograd forbids a write to a result of unbind().
            return [tensor.select(at, index) for index in range(size)]
        return tensor.unbind(at)

    if value is None or not arg.is_tensor:
        return [value] * size
    parts = _each(arg, value, dim, split)
    return list(map(list, zip(*parts, strict=True))) if arg.is_tensor_list else parts


def _stack(op: Declaration, arg: Argument, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    if any(part.shape != parts[0].shape for part in parts):
        raise RuntimeError(
            f"{op.full_name}: vmap can't stack {arg.name}, whose size differs between samples"
        )
    return torch.stack(list(parts))
