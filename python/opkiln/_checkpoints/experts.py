"""Joins a checkpoint's experts, however it splits them, into a tall weight for each matrix."""

import dataclasses
import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from opkiln._checkpoints.contents import Contents, Dense, Packed
from opkiln._checkpoints.dense import Computed
from opkiln._checkpoints.settings import CheckpointError
from opkiln._checkpoints.skeleton import Skeleton
from opkiln._quant.expert_linear import ExpertLinear
from opkiln._quant.weight import TILE_ROWS, PackedWeight, join_rows, tile_groups

# One expert's matrix, or that of all of them.
_KEY = re.compile(r"(.*\bexperts)(?:\.(\d+))?\.(\w+)(?:\.weight)?")
_BIAS = re.compile(r".*\bexperts\.\d+\.\w+\.bias")
_GRANITE = re.compile(r"(?<=block_sparse_moe\.)((in|out)put_linear)")
_OTHER_NAMES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_OTHER_NAMES |= {"input_linear": "gate_up_proj", "output_linear": "down_proj"}
_ROUTER = re.compile(r"\b(gate|router(\.layer|\.proj)?|shared_expert_gate)\.weight$")
_HALVES = ("gate_proj", "up_proj")


def gather_experts(contents: Contents, skeleton: Skeleton) -> None:
    """Renames and joins them in ``contents``, to fit the skeleton's opened experts."""
    layers, dense = dict(contents.layers), dict(contents.dense)
    contents.layers, contents.dense = layers, dense  # A part's memory goes once it is joined.
    found: dict[str, dict[tuple[int | None, str], str]] = defaultdict(dict)
    for key in (*layers, *dense):
        if _BIAS.fullmatch(key) and key in dense and not dense[key].read().any():
            if skeleton.own_name(key) not in skeleton.tensors:
                del dense[key]  # AutoGPTQ writes a bias of zeros for layers that have none.
        elif match := _KEY.fullmatch(_GRANITE.sub(r"experts.\1", key)):
            owner, part = _own_name(match[1], skeleton), _OTHER_NAMES.get(match[3], match[3])
            is_half = part in _HALVES and f"{owner}.gate_up_proj" in skeleton.modules
            name = f"{owner}.{'gate_up_proj' if is_half else part}"
            if isinstance(skeleton.modules.get(name), ExpertLinear):
                place = (int(match[2]) if match[2] else None, part if is_half else "")
                if (other := found[name].setdefault(place, key)) != key:
                    raise CheckpointError(contents.path, f"it holds both {other} and {key}")
    for name, keys in found.items():
        parts = {at: (layers if key in layers else dense).pop(key) for at, key in keys.items()}
        owner = skeleton.modules[name.rpartition(".")[0]]
        try:
            joined = _join(parts, skeleton.modules[name], getattr(owner, "is_concatenated", True))
        except ValueError as error:
            raise CheckpointError(contents.path, f"{name}: {error}") from None
        if isinstance(joined, Packed):
            layers[name] = joined
        else:
            dense[f"{name}.weight"] = joined


def is_beside_experts(key: str, skeleton: Skeleton) -> bool:
    """Whether this stored tensor is a router's weight or the experts' biases."""
    if not (_ROUTER.search(key) or key.endswith("_proj_bias")):
        return False
    return any(isinstance(module, ExpertLinear) for module in skeleton.modules.values())


def _own_name(experts: str, skeleton: Skeleton) -> str:
    names = (experts, experts.replace(".block_sparse_moe.", ".mlp."))
    own = (skeleton.own_name(f"{name}.down_proj").rpartition(".")[0] for name in names)
    return next((name for name in own if name in skeleton.modules), experts)


def _join(parts: dict[Any, Any], layer: Any, is_concatenated: bool) -> Packed | Dense:
    indices, halves = map(set, zip(*parts, strict=True))
    each: Sequence[int | None] = [None] if None in indices else range(layer.count)
    wanted = list(itertools.product(each, [""] if "" in halves else _HALVES))
    if odd := sorted(set(parts) ^ set(wanted), key=str):
        index, half = odd[0]
        part = f"{half or 'the matrix'} of {'the experts' if index is None else f'expert {index}'}"
        raise ValueError(f"{part} {'has no place' if odd[0] in parts else 'is missing'}")
    ordered = [parts[at] for at in wanted]
    if len(ordered) == 1 and len(ordered[0].shape) == 3:  # As the model holds it.
        if (shape := ordered[0].shape) != layer.weight.shape:
            raise _mismatch(shape, layer.weight.shape)
        read = functools.partial(layer.tall_rows, ordered[0].read)
        return Computed(ordered[0].path, layer.tall_shape, read, ordered[0].dtype)
    expected = (layer.tall_shape[0] // len(ordered), layer.in_features)
    if wrong := [part.shape for part in ordered if part.shape != expected]:
        raise _mismatch(wrong[0], expected)
    if len(ordered) == 1:
        return ordered[0]

    # For each row of the result, its row in the parts laid end to end.
    rows = torch.arange(layer.tall_shape[0], device="cpu")
    order = None
    if "" not in halves and (None in indices or not is_concatenated):
        stack = rows.view(2, layer.count, -1).transpose(0, 1)
        stack = stack if None in indices else rows.view(layer.count, 2, -1)
        order = (stack if is_concatenated else stack.mT).flatten()
    if all(isinstance(part, Packed) for part in ordered):
        return _join_packed(ordered, order, len(each))
    if not all(hasattr(part, "read") for part in ordered):
        raise ValueError("its experts must all be in float, or all in one integer format")
    read = functools.partial(_read_rows, ordered, order, len(rows))
    dtype = functools.reduce(torch.promote_types, (part.dtype for part in ordered))
    if odd_types := [part.dtype for part in ordered if not part.dtype.is_floating_point]:
        raise ValueError(f"a part is {odd_types[0]}, but the config names no scheme")
    return Computed(ordered[0].path, layer.tall_shape, read, dtype)


def _mismatch(found: Sequence[int], expected: Sequence[int]) -> ValueError:
    return ValueError(f"a part has shape {list(found)}, but the config calls for {list(expected)}")


def _read_rows(
    parts: list[Dense], order: torch.Tensor | None, count: int, rows: slice = slice(None)
) -> torch.Tensor:
    span, size = range(count)[rows], parts[0].shape[0]
    wanted = torch.arange(span.start, span.stop, device="cpu") if order is None else order[rows]
    ascending, places = wanted.sort()
    blocks = []
    for index, length in enumerate((ascending // size).bincount().tolist()):
        own, ascending = ascending[:length] - index * size, ascending[length:]
        if length:
            first = int(own[0])
            block = parts[index].read(slice(first, int(own[-1]) + 1))
            blocks.append(block if len(block) == length else block[own - first])
    return torch.cat(blocks) if order is None else torch.cat(blocks)[places.argsort()]


def _join_packed(parts: list[Packed], order: torch.Tensor | None, experts: int) -> Packed:
    weights = [part.weight for part in parts]
    if (rows := weights[0].out_features) % TILE_ROWS != 0:
        raise ValueError(f"a part's {rows} rows are no multiple of {TILE_ROWS}")
    if len({(it.zeros is None, it.zero_point) for it in weights}) > 1:
        weights = list(map(_with_zeros, weights))
    if {it.scales.dtype for it in weights} == {torch.float16, torch.bfloat16}:
        # MXFP4's scales become float16 only in the parts where they fit.
        weights = [dataclasses.replace(it, scales=it.scales.float()) for it in weights]
    if len(set(map(_form, weights))) > 1 or len({part.activations for part in parts}) > 1:
        raise ValueError("its parts must all have one width, group size and type")
    joined = dataclasses.replace(join_rows(weights), permutation=None)
    if order is not None:
        tiled: dict[str, Any] = {
            name: tile_groups(tensor.movedim(-1, 1).flatten(0, 1)[order])
            for name, tensor in joined._tiled().items()
        }
        joined = dataclasses.replace(joined, **tiled)
    return Packed(joined, parts[0].activations, _permutations(weights, experts))


def _form(weight: PackedWeight) -> tuple[Any, ...]:
    dtypes = tuple((name, tensor.dtype) for name, tensor in weight._tiled().items())
    return (weight.bits, weight.group_size, weight.zero_point, dtypes)


def _with_zeros(weight: PackedWeight) -> PackedWeight:
    """An importer drops the zero points of a part in which they happen to be equal."""
    if weight.zeros is not None:
        return weight
    zero = 2 ** (weight.bits - 1) if weight.zero_point is None else weight.zero_point
    zeros = torch.full_like(weight.scales, zero, dtype=torch.uint8)
    return dataclasses.replace(weight, zeros=zeros, zero_point=None)


def _permutations(weights: list[PackedWeight], experts: int) -> torch.Tensor | None:
    if all(weight.permutation is None for weight in weights):
        return None
    plain = torch.arange(weights[0].in_features, dtype=torch.int32, device="cpu")
    own = torch.stack([plain if it.permutation is None else it.permutation for it in weights])
    own = own.unflatten(0, (experts, -1))
    if not own.eq(own[:, :1]).all():
        raise ValueError("an expert's gate and up must have the same g_idx")
    return own[:, 0].contiguous()
