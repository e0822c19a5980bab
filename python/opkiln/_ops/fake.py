"""The fake kernel of any declared op: it checks the inputs and gives empty outputs."""

from typing import Any

import torch

from opkiln._ops import torch_internals
from opkiln._ops.declaration import Argument, Declaration, as_result, dtype_name, tensors_in
from opkiln._ops.shapes import Sizes, tensor_inputs
from opkiln._ops.torch_internals import depends_on_data

_MAX_TENSORS = 4096  # TensorList::kCapacity.


def _allowed_dtypes(arg: Argument, values: dict[str, Any]) -> list[str]:
    if arg.dtype_source is None:
        return arg.dtypes
    source = values[arg.dtype_source]
    return [dtype_name(source if isinstance(source, torch.dtype) else tensors_in(source)[0].dtype)]


def _complaint(arg: Argument, values: dict[str, Any]) -> str | None:
    value = values[arg.name]
    if value is None:
        return None
    if arg.is_tensor_list and not 1 <= len(value) <= _MAX_TENSORS:
        return f"a list of 1 to {_MAX_TENSORS} tensors, got {len(value)}"
    if arg.is_tensor or arg.kind == "ScalarType":
        allowed = _allowed_dtypes(arg, values)
        for item in tensors_in(value):
            dtype = dtype_name(item.dtype if arg.is_tensor else item)
            if dtype not in allowed:
                return f"{' or '.join(allowed)}, got {dtype}"
            allowed = [dtype]  # A list's tensors share one.
        return None
    if arg.choices:
        return None if value in arg.choices else f"one of {'|'.join(arg.choices)}, got {value!r}"
    # A symbolic integer is left to the real kernel, since comparing it would add a guard.
    for item in value if isinstance(value, list | tuple) else [value]:
        if isinstance(item, int) and not arg.admits(item):
            return f"{arg.range}, got {item}"
    return None


def _maximum(size: Any) -> int | None:
    """torch derives no range from a bound with many unknown sizes, as a cat of levels has."""
    if not depends_on_data(size):
        return None
    upper = size.node.shape_env.bound_sympy(size.node.expr).upper
    return int(upper) if upper.is_Integer else None


def run_fake(op: Declaration, *args: Any) -> Any:
    values = op.bind(args)
    for arg in op.inputs:
        if complaint := _complaint(arg, values):
            raise RuntimeError(f"{op.full_name}: {arg.name} must be {complaint}")
    sizes = Sizes(op, values)
    leader, lead = next(tensor_inputs(op, values))
    for arg, tensor in tensor_inputs(op, values):
        if tensor.device != lead.device:
            raise RuntimeError(
                f"{op.full_name}: {arg.name} must be on the same device as {leader.name}, "
                f"which is {lead.device}, got {tensor.device}"
            )
    for arg in op.inputs:
        if arg.is_tensor:
            sizes.check(arg, tensors_in(values[arg.name]))

    count = None
    for arg in op.outputs:
        shape = sizes.shape_of(arg)
        if arg.sizes and arg.sizes[0].is_bound:
            # ExecuTorch plans memory from this bound; new_dynamic_size's own can't be symbolic.
            count = torch.library.get_ctx().new_dynamic_size() if count is None else count
            torch_internals.check(count <= shape[0])
            if (most := _maximum(shape[0])) is not None:
                torch_internals.check(count <= most)
            shape[0] = count
        dtype = getattr(torch, _allowed_dtypes(arg, values)[0])
        values[arg.name] = lead.new_empty(shape, dtype=dtype)
    return as_result([values[arg.name] for arg in op.outputs])
