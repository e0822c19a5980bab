"""Packed weights: how they are made, and what they hold."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from opkiln._base import checks
from opkiln._ops import ops
from opkiln._ops.calls import call
from opkiln._quant.levels import Levels, as_tensor, check_levels, describe_levels

LAYOUT_VERSION = 1
TILE_ROWS = 16
TILE_COLUMNS = 32
SUPER_GROUP_SIZE = 256

# The first dimension of these counts tiles of rows.
TILED_FIELDS = ("codes", "scales", "offsets", "zeros", "super_scales")
TENSOR_FIELDS = (*TILED_FIELDS, "permutation", "levels")  # Saved files rely on this order.
FORMAT_FIELDS = ("out_features", "in_features", "bits", "group_size", "layout", "zero_point")
_BLOCK_VALUES = 2**22


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class PackedWeight:
    """An ``[N, K]`` weight of 1 to 8 bits, in the one layout that every device reads.

    Make one with :func:`quantize_weight` or :func:`pack_weight`. The fields are the arguments of
    ``torch.ops.opkiln.linear``; docs/format.md describes them.
    """

    codes: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor | None = None
    out_features: int
    in_features: int
    bits: int
    group_size: int
    layout: int = LAYOUT_VERSION
    zeros: torch.Tensor | None = None
    super_scales: torch.Tensor | None = None
    permutation: torch.Tensor | None = None
    zero_point: int | None = None
    levels: torch.Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.out_features, self.in_features))

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors().values())

    def dequantize(self) -> torch.Tensor:
        """The weight as float32 ``[N, K]``, with the same bits on every device."""
        rows = torch.arange(self.out_features, device=self.device)
        return call(ops.embedding.default, rows, torch.float32, *self._arguments())

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "PackedWeight":
        """A plain copy on ``device``."""
        if isinstance(device, torch.dtype):
            raise TypeError("device must be a device: a packed weight has no dtype to change")
        moved: dict[str, Any] = {
            name: tensor.to(device, non_blocking=non_blocking)
            for name, tensor in self._tensors().items()
        }
        return dataclasses.replace(self, **moved)

    def narrow(self, dim: int, start: int, length: int) -> "PackedWeight":
        """Like ``Tensor.narrow``, but a copy. Whole tiles move, so no code is unpacked.

        Rows (``dim`` 0) can be cut at multiples of 16 and columns (``dim`` 1) at multiples of 32.
        """
        dim = checks.check_integer("dim", dim, -2, 1) % 2
        size, unit = self.shape[dim], (TILE_ROWS, TILE_COLUMNS)[dim]
        start = checks.check_integer("start", start, 0, size)
        stop = start + checks.check_integer("length", length, 0, size - start)
        if start % unit != 0 or (stop % unit != 0 and stop != size):
            raise ValueError(
                f"start and length must cut dim {dim} at multiples of {unit}, got {start} to {stop}"
            )
        if dim == 1:
            return self._columns(start, stop)
        tiles = slice(start // unit, ceil_div(stop, unit))
        parts: dict[str, Any] = {name: t[tiles].clone() for name, t in self._tiled().items()}
        return dataclasses.replace(self, out_features=stop - start, **parts)

    def _columns(self, start: int, stop: int) -> "PackedWeight":
        if self.permutation is not None:
            raise ValueError("dim must be 0: an act-order weight stores its columns out of order")
        if self.super_scales is not None and start % SUPER_GROUP_SIZE != 0:
            return self._without_super_scales()._columns(start, stop)
        parts: dict[str, Any] = self._tiled()
        del parts["codes"]
        factors = parts.pop("super_scales", None)
        # A cut through a group calls for smaller groups, which repeat its scale.
        in_one_group = start // self.group_size == (stop - 1) // self.group_size
        size = self.group_size if in_one_group else math.gcd(self.group_size, start)
        groups = torch.arange(start, stop, size, device=self.device) // self.group_size
        parts = {name: tensor[:, groups] for name, tensor in parts.items()}
        for name, tensor, unit in (
            ("codes", self.codes, TILE_COLUMNS),
            ("super_scales", factors, SUPER_GROUP_SIZE),
        ):
            kept = slice(start // unit, ceil_div(stop, unit))
            parts[name] = None if tensor is None else tensor[:, kept].clone().contiguous()
        return dataclasses.replace(self, in_features=stop - start, group_size=size, **parts)

    def _without_super_scales(self) -> "PackedWeight":
        """Multiplies the factors out."""
        if self.super_scales is None:
            return self
        repeats = SUPER_GROUP_SIZE // self.group_size
        spread = self.super_scales.float().repeat_interleave(repeats, dim=1)
        parts: dict[str, Any] = {
            name: getattr(self, name) * factor[:, : self.scales.shape[1]]
            for name, factor in zip(("scales", "offsets"), spread.unbind(2), strict=False)
        }
        return dataclasses.replace(self, super_scales=None, **parts)

    def __repr__(self) -> str:
        return (
            f"PackedWeight({self.out_features} x {self.in_features}, {self._describe()}, "
            f"device={self.device})"
        )

    def _describe(self) -> str:
        text = f"bits={self.bits}, group_size={self.group_size}"
        if self.levels is None:
            return text
        return f"{text}, levels={describe_levels(self.levels) if self.levels.is_cpu else '...'}"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None
    ) -> torch.Tensor:
        """Lets ``F.linear`` take a packed weight."""
        if function is not F.linear:
            raise TypeError(
                f"{getattr(function, '__name__', function)} can't take a PackedWeight; "
                "dequantize() it"
            )
        named = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        arguments = named["weight"]._arguments()
        return call(ops.linear.default, named["input"], named.get("bias"), "float", *arguments)

    def _tensors(self) -> dict[str, torch.Tensor]:
        fields = {name: getattr(self, name) for name in TENSOR_FIELDS}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    @functools.cached_property
    def _kept_arguments(self) -> tuple[Any, ...]:
        return self._arguments()

    def _tiled(self) -> dict[str, torch.Tensor]:
        return {name: t for name, t in self._tensors().items() if name in TILED_FIELDS}

    def _equals(self, other: "PackedWeight") -> bool:
        own, others = self._tensors(), other._tensors()
        return (
            all(getattr(self, name) == getattr(other, name) for name in FORMAT_FIELDS)
            and own.keys() == others.keys()
            and all(torch.equal(own[name], others[name]) for name in own)
        )

    def op_arguments(self) -> tuple[Any, ...]:
        """The last arguments of an op that declares a packed weight, in order."""
        return self._arguments()

    def _arguments(self) -> tuple[Any, ...]:
        """Without the last ones where they are the ops' defaults, since each costs time."""
        common = (
            self.codes,
            self.scales,
            self.offsets,
            self.out_features,
            self.in_features,
            self.bits,
            self.group_size,
        )
        plain = self.zeros is self.super_scales is self.permutation is self.levels is None
        if plain and self.zero_point is None and self.layout == LAYOUT_VERSION:
            return common[:-2] if (self.bits, self.group_size) == (4, 32) else common
        return (
            *common,
            self.layout,
            self.zeros,
            self.super_scales,
            self.permutation,
            self.zero_point,
            self.levels,
        )


# Pickles name the class by this path, so it must be the public one.
PackedWeight.__module__ = "opkiln"
torch.serialization.add_safe_globals([PackedWeight])


def tile_groups(values: torch.Tensor) -> torch.Tensor:
    """``[N, ...]`` to ``[ceil(N / 16), ..., 16]``, padded with zeros."""
    rows, *rest = values.shape
    padded = values.new_zeros(ceil_div(rows, TILE_ROWS) * TILE_ROWS, *rest)
    padded[:rows] = values.detach()
    return padded.unflatten(0, (len(padded) // TILE_ROWS, TILE_ROWS)).movedim(1, -1).contiguous()


def row_blocks(rows: int, columns: int) -> list[slice]:
    """Whole tiles of rows, few enough that working on a block takes little memory."""
    step = max(_BLOCK_VALUES // max(columns, 1) // TILE_ROWS, 1) * TILE_ROWS
    return [slice(first, min(first + step, rows)) for first in range(0, max(rows, 1), step)]


def fits_exactly(tensor: torch.Tensor, dtype: torch.dtype) -> bool:
    """Whether a cast to ``dtype`` would change no value. It takes little memory."""
    blocks = tensor.reshape(-1).split(_BLOCK_VALUES)
    return all(block.to(dtype).to(block.dtype).equal(block) for block in blocks)


def join_rows(parts: Sequence[PackedWeight]) -> PackedWeight:
    """The parts must be of one form, and all but the last must be whole tiles."""
    if len(parts) == 1:
        return parts[0]
    if len({None if it.levels is None else tuple(it.levels.tolist()) for it in parts}) > 1:
        raise ValueError("its parts must all have the same levels")
    joined: dict[str, Any] = {
        name: torch.cat([getattr(part, name) for part in parts]) for name in parts[0]._tiled()
    }
    rows = sum(part.out_features for part in parts)
    return dataclasses.replace(parts[0], out_features=rows, **joined)


def _check_per_group(name: str, values: Any, codes: torch.Tensor, group_size: int) -> None:
    checks.check_tensor(name, values, checks.FLOATS, rank=2)
    expected = [codes.shape[0], ceil_div(codes.shape[1], group_size)]
    if list(values.shape) != expected:
        raise ValueError(
            f"{name} must have shape [N, ceil(K / group_size)], here {expected}, "
            f"got {list(values.shape)}"
        )
    if values.device != codes.device:
        raise ValueError(f"{name} must be on {codes.device} like codes, got {values.device}")
    if not checks.all_finite(values):
        raise ValueError(f"{name} must be finite, but it holds NaN or infinity")


def pack_weight(
    codes: torch.Tensor,
    scales: torch.Tensor,
    offsets: torch.Tensor | None = None,
    bits: int = 4,
    group_size: int | None = 32,
    levels: Levels | None = None,
) -> PackedWeight:
    """Packs codes that are already chosen: ``w = scale * (code - 2 ** (bits - 1)) + offset``.

    Args:
        codes: uint8 ``[N, K]``, each below ``2 ** bits``.
        scales: ``[N, ceil(K / group_size)]`` in float32, float16 or bfloat16. They keep their
            dtype, and may be negative.
        offsets: like ``scales``, or None for none.
        bits: 1 to 8.
        group_size: 16, a multiple of 32, or None for one group a row. It need not divide K.
        levels: for 4 bits, a table that makes it ``w = scale * levels[code] + offset``: 16 numbers,
            or "nf4" (bitsandbytes'), "iq4" (GGUF's) or "fp4" (E2M1, as in MXFP4 and NVFP4).
    """
    checks.check_tensor("codes", codes, [torch.uint8], rank=2)
    bits = checks.check_bits(bits)
    group_size = checks.check_group_size(group_size, codes.shape[1])
    table = check_levels(levels, bits)
    _check_per_group("scales", scales, codes, group_size)
    if offsets is not None:
        _check_per_group("offsets", offsets, codes, group_size)
    if codes.numel() > 0 and (greatest := int(codes.max())) >= 2**bits:
        raise ValueError(f"codes must be from 0 to {2**bits - 1} at {bits} bits, got {greatest}")
    return PackedWeight(
        codes=ops._pack_codes(codes.cpu(), bits).to(codes.device),
        scales=tile_groups(scales),
        offsets=None if offsets is None else tile_groups(offsets),
        out_features=codes.shape[0],
        in_features=codes.shape[1],
        bits=bits,
        group_size=group_size,
        levels=as_tensor(table, codes.device),
    )


def _fits_float16(scales: torch.Tensor, offsets: torch.Tensor, w: torch.Tensor) -> bool:
    """Whether no row overflowed, and none is so small that float16 kept under 8 bits of it."""
    if w.numel() == 0:
        return True
    if not (checks.all_finite(scales) and checks.all_finite(offsets)):
        return False
    tiny_rows = scales.abs().amax(dim=1) < 2**-17
    # A row of one value is exact if that value is its offset.
    return bool((w[tiny_rows] == offsets[tiny_rows, :1].float()).all())


def quantize_weight(
    w: torch.Tensor,
    bits: int = 4,
    group_size: int | None = 32,
    symmetric: bool = True,
    levels: Levels | None = None,
) -> PackedWeight:
    """Quantizes ``w``, ``[N, K]``, searching for each group's scale of least squared error.

    Scales are float16, or float32 where the weights are too large or too small for that.
    Unless ``symmetric``, each group also gets an offset. At one bit, symmetric means plus or minus
    one value, which is stored with an offset. The search runs on the CPU; the result is on the
    device of ``w``. ``levels``, as for :func:`pack_weight`, takes the place of the even grid.
    """
    checks.check_tensor("w", w, (*checks.FLOATS, torch.float64), rank=2)
    bits = checks.check_bits(bits)
    group_size = checks.check_group_size(group_size, w.shape[1])
    if not isinstance(symmetric, bool):
        raise TypeError(f"symmetric must be True or False, got {symmetric!r}")
    if w.is_meta:
        raise ValueError("w must hold data, but it is on the meta device")
    scheme = (bits, group_size, symmetric, levels)
    return quantize_rows(w.detach().__getitem__, w.shape, *scheme).to(w.device)


def quantize_rows(
    read: Callable[[slice], torch.Tensor],
    shape: Sequence[int],
    bits: int,
    group_size: int | None,
    symmetric: bool,
    levels: Levels | None = None,
) -> PackedWeight:
    """``quantize_weight`` for a weight that ``read`` supplies a block of rows at a time."""
    size = checks.check_group_size(group_size, shape[1])
    table = as_tensor(check_levels(levels, bits, symmetric))
    has_offsets = not symmetric or bits == 1
    for precision in (torch.float16, torch.float32):
        parts = []
        for rows in row_blocks(*shape):
            w = read(rows).cpu()
            w = w.float() if w.dtype == torch.float64 else w
            if not checks.all_finite(w):
                raise ValueError("w must be finite, but it holds NaN or infinity")
            codes, scales, offsets = ops._quantize(w, bits, size, symmetric, precision, table)
            if precision == torch.float16 and not _fits_float16(scales, offsets, w):
                break
            shifts = offsets if has_offsets else None
            parts.append(pack_weight(codes, scales, shifts, bits, size, table))
        else:
            break
    return join_rows(parts)
