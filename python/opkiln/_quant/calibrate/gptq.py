"""Rounds a weight a column at a time, and has later columns make up for each error (GPTQ).

A group is rounded with each of several scales, compensation included, and each row keeps its best.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from opkiln._quant.calibrate.grid import Grid, grid_of, unit_scales
from opkiln._quant.calibrate.hessian import factor
from opkiln._quant.model import Reader
from opkiln._quant.rules import Scheme
from opkiln._quant.weight import PackedWeight, ceil_div, join_rows, pack_weight, row_blocks

_CANDIDATES = 24
_LONGEST_TRIAL = 64  # Columns. A longer group's scale is chosen with no compensation.
_ROWS_AT_ONCE = 2048  # On a CPU, so that a group's trials stay in cache.
_ROW_STEPS = 8  # Each runs the loop over columns again. More gain little.
_TRUST_COLUMNS = 16
# The range of scales to try at each width, relative to the one that just spans the group.
_SPANS = {1: (0.25, 0.8), 2: (0.5, 1.05), 3: (0.72, 1.15), 4: (0.85, 1.17), 5: (0.93, 1.15)}
_WIDE_SPAN = (0.98, 1.12)


class _Rounded(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    offsets: torch.Tensor


class Solver:
    """For weights that share their input. ``smoothing`` multiplies their columns."""

    def __init__(self, hessian: torch.Tensor, smoothing: torch.Tensor, group_size: int) -> None:
        importance = hessian.diagonal() / smoothing.square()
        # Important columns go first, while many others can make up for them. A group's columns
        # stay together, so no permutation is stored.
        groups = [
            index * group_size + part.argsort(descending=True, stable=True)
            for index, part in enumerate(importance.split(group_size))
        ]
        sums = torch.stack([part.sum() for part in importance.split(group_size)])
        self._group_order = sums.argsort(descending=True, stable=True)
        groups = [groups[index] for index in self._group_order.tolist()]
        self._group_size, self._sizes = group_size, [len(group) for group in groups]
        self._order = torch.cat(groups)
        self._smoothing = smoothing[self._order]
        self._feedback, costs = factor(hessian, self._order)
        self._feedback.div_(self._smoothing[:, None]).mul_(self._smoothing)
        self._costs = costs / self._smoothing.square()

    def least_squares(self, halves: torch.Tensor) -> torch.Tensor:
        """The sum of two estimates of ``yᵀ x``, times the inverse of the Hessian.

        Much of what few rows seem to explain is chance. So each direction is kept only as far as
        the two estimates agree on it, as in a Wiener filter.
        """
        solve = torch.linalg.solve_triangular
        ordered = (it[:, self._order].div_(self._smoothing).T for it in halves)
        x, other = (solve(self._feedback, it, upper=True, unitriangular=True) for it in ordered)
        agreement = 4 * (x * other).sum(dim=1)
        x += other
        del other
        powers = torch.stack([agreement, x.square().sum(dim=1)]) / self._costs
        powers = F.pad(powers, (0, -len(x) % _TRUST_COLUMNS)).view(2, -1, _TRUST_COLUMNS).sum(dim=2)
        trust = (powers[0] / powers[1]).nan_to_num_(0).clamp_(0, 1)
        x *= (trust.repeat_interleave(_TRUST_COLUMNS)[: len(x)] / self._costs)[:, None]
        x = solve(self._feedback.T, x, upper=False, unitriangular=True)
        return x.T.div_(self._smoothing)[:, self._order.argsort()]

    def quantize(
        self,
        w: torch.Tensor,
        scheme: Scheme,
        dtype: torch.dtype,
        fisher: torch.Tensor | None = None,
    ) -> PackedWeight:
        """``w`` times the smoothing, with scales of ``dtype``. ``fisher`` is of its outputs."""
        if fisher is not None:
            return self._pack(self._round_in_steps(w, scheme, dtype, fisher), scheme)
        blocks = w.split(_ROWS_AT_ONCE) if w.is_cpu else [w]
        return join_rows([self._pack(self._round(it, scheme, dtype)[0], scheme) for it in blocks])

    def _round_in_steps(
        self, w: torch.Tensor, scheme: Scheme, dtype: torch.dtype, fisher: torch.Tensor
    ) -> _Rounded:
        """Later rows make up for earlier ones, as columns do."""
        order = fisher.diagonal().argsort(descending=True, stable=True)
        feedback = factor(fisher, order)[0].T
        w, parts = w[order], []
        errors, step = torch.empty_like(w), ceil_div(len(w), _ROW_STEPS)
        for first in range(0, len(w), step):
            rows = slice(first, first + step)
            change = torch.linalg.solve_triangular(
                feedback[rows, rows], feedback[rows, :first] @ errors[:first], upper=False
            )
            rounded, error = self._round(w[rows] + change, scheme, dtype)
            errors[rows] = (error / self._smoothing)[:, self._order.argsort()] - change
            parts.append(rounded)
        back = order.argsort()
        return _Rounded(*(torch.cat(it)[back] for it in zip(*parts, strict=True)))

    def _round(
        self, w: torch.Tensor, scheme: Scheme, dtype: torch.dtype
    ) -> tuple[_Rounded, torch.Tensor]:
        """With the errors, whose columns are smoothed and in the solver's order."""
        wanted = (w[:, self._order] * self._smoothing).T.contiguous()
        errors, levels = torch.empty_like(wanted), torch.empty_like(wanted)
        scales, offsets, first = [], [], 0
        grid = grid_of(scheme, w.device)
        for size in self._sizes:
            group = slice(first, first + size)
            x = wanted[group].addmm(self._feedback[:first, group].T, errors[:first])
            tried = _candidates(x, scheme, dtype)
            if size > _LONGEST_TRIAL:
                tried = _best_without_compensation(x, self._costs[group], *tried, grid)
            levels[group], scale, offset = self._round_group(
                wanted[group], x, group, *tried, scheme
            )
            errors[group] = wanted[group] - (levels[group] * scale + offset)
            scales.append(scale)
            offsets.append(offset)
            first += size
        back = self._group_order.argsort()
        rounded = _Rounded(
            grid.codes(levels)[self._order.argsort()].T.contiguous(),
            torch.stack(scales, dim=1)[:, back].to(dtype),
            torch.stack(offsets, dim=1)[:, back].to(dtype),
        )
        return rounded, errors.T

    def _pack(self, rounded: _Rounded, scheme: Scheme) -> PackedWeight:
        codes, scales, offsets = rounded
        kept = offsets if _has_offsets(scheme) else None
        return pack_weight(codes, scales, kept, scheme.bits, self._group_size, scheme.levels)

    def _round_group(
        self,
        wanted: torch.Tensor,
        x: torch.Tensor,
        group: slice,
        scales: torch.Tensor,
        offsets: torch.Tensor,
        scheme: Scheme,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The levels ``[columns, rows]``, and each row's scale and offset.

        ``x`` is ``wanted`` with the feedback of earlier groups. ``scales`` is ``[trials, rows]``.
        """
        grid, has_offsets = grid_of(scheme, x.device), _has_offsets(scheme)
        feedback = self._feedback[group, group].T.contiguous()
        inverses = scales.reciprocal().nan_to_num_(0, 0, 0)
        errors = x.new_empty(len(x), *scales.shape)
        losses = torch.zeros_like(scales)
        for k, cost in enumerate(self._costs[group].unbind()):
            value = (feedback[k, :k] @ errors[:k].flatten(1)).view_as(scales).add_(x[k])
            steps = (value - offsets if has_offsets else value) * inverses
            rounded = grid.round_(steps).mul_(scales)
            if has_offsets:
                rounded += offsets
            torch.sub(wanted[k], rounded, out=errors[k])
            losses.addcmul_(value.sub_(rounded).square_(), cost)
        best = losses.argmin(dim=0, keepdim=True)
        scale, offset, inverse = (it.gather(0, best)[0] for it in (scales, offsets, inverses))
        error = errors.gather(1, best.expand(len(x), 1, -1))[:, 0]
        return grid.round_((wanted - error - offset) * inverse), scale, offset


def solve_alone(
    read: Reader, hessian: torch.Tensor, scheme: Scheme, plain: PackedWeight
) -> PackedWeight:
    """What replaces ``plain``, a weight that shares no Hessian and has no smoothing."""
    solver = Solver(hessian, hessian.new_ones(len(hessian)), plain.group_size)
    blocks = (read(rows).to(plain.device).float() for rows in row_blocks(*plain.shape))
    return join_rows([solver.quantize(it, scheme, plain.scales.dtype) for it in blocks])


def _has_offsets(scheme: Scheme) -> bool:
    return not scheme.symmetric or scheme.bits == 1


def _candidates(
    x: torch.Tensor, scheme: Scheme, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and offsets ``[trials, rows]``, as they would be stored."""
    half = 2 ** (scheme.bits - 1)
    spans = torch.linspace(*_SPANS.get(scheme.bits, _WIDE_SPAN), _CANDIDATES, device=x.device)
    low, high = x.amin(dim=0), x.amax(dim=0)
    peak = torch.where(high > -low, high, low)
    if scheme.levels is not None:
        scales = unit_scales(scheme.levels, _CANDIDATES).to(x.device)[:, None] * peak
        offsets = torch.zeros_like(scales)
    elif not _has_offsets(scheme):  # The peak gets the one code that has no opposite.
        scales = spans[:, None] * peak / -half
        offsets = torch.zeros_like(scales)
    else:
        if scheme.symmetric:
            low, high = -peak.abs(), peak.abs()
        scales = (spans[:, None] - 0.05) * (high - low) / (2 * half - 1)
        offsets = (low + high + scales) / 2
    most = torch.finfo(dtype).max
    scales, offsets = (it.clamp(-most, most).to(dtype).float() for it in (scales, offsets))
    return scales, offsets


def _best_without_compensation(
    x: torch.Tensor, costs: torch.Tensor, scales: torch.Tensor, offsets: torch.Tensor, grid: Grid
) -> tuple[torch.Tensor, torch.Tensor]:
    losses = []
    for scale, offset in zip(scales, offsets, strict=True):
        codes = grid.round_(((x - offset) / scale).nan_to_num_(0, 0, 0))
        losses.append(costs @ (codes * scale + offset - x).square_())
    best = torch.stack(losses).argmin(dim=0, keepdim=True)
    return scales.gather(0, best), offsets.gather(0, best)
