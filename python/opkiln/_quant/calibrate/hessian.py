"""The second moments of a layer's inputs, which say what an error in its weight costs."""

import torch

from opkiln._base import checks

_LONGEST_ROW = 6  # Times the median. An attention sink's row can outweigh all others together.
_SAMPLE_STRIDE = 16
_BAND = 256
_LEAST_POWER = 1e-24  # Damping must not underflow, or a dead feature leaves the Hessian singular.
# Of all rows, what the mean first row counts for, and the mean last one. Every token attends to a
# sink, a class token or a separator, so the error in its key and value reaches them all.
_END_SHARE = 0.25
_TRIED_SHRINKAGES = (0, 0.05, 0.2, 0.8, 3.2)


def row_weights(x: torch.Tensor) -> torch.Tensor:
    """Factors ``[rows, 1]`` that shorten the rows that are far longer than most."""
    norms = x.norm(dim=1, keepdim=True)
    return (_LONGEST_ROW * norms[norms > 0].median() / norms).nan_to_num_(1).clamp_(max=1)


def add_products(total: torch.Tensor, x: torch.Tensor) -> None:
    """To the upper triangle."""
    for first in range(0, x.shape[1], _BAND):
        band = slice(first, first + _BAND)
        total[band, first:].addmm_(x[:, band].T, x[:, first:])


def regularized(upper: torch.Tensor, rows: float, shrinkage: float, damping: float) -> torch.Tensor:
    """In place."""
    hessian = upper.triu_()
    hessian += hessian.triu(1).T
    diagonal = hessian.diagonal()
    typical = diagonal[diagonal > 0].median()  # One outlier feature would rule a mean.
    typical = typical.nan_to_num(0).clamp(min=_LEAST_POWER)
    diagonal *= 1 + shrinkage + 0.5 * len(hessian) / rows
    diagonal += (damping + 8 / rows) * typical
    return hessian


def best_shrinkage(upper: torch.Tensor, rows: float, held_out: torch.Tensor) -> float:
    """That with which compensation leaves the least error on rows that it didn't see.

    An image's patches are so alike that they count for far fewer rows than they are.
    """
    errors: dict[float, float] = {}
    for tried in _TRIED_SHRINKAGES:
        lower, failed = torch.linalg.cholesky_ex(regularized(upper.clone(), rows, tried, tried))
        if failed:
            continue
        left = torch.linalg.solve_triangular(lower, held_out.T, upper=False)
        errors[tried] = float(left.mul_(lower.diagonal()[:, None]).norm())
        if errors[tried] > min(errors.values()):
            break
    # The least that is nearly the best, since it also weakens the correction of drift.
    return next((it for it in errors if errors[it] <= 1.02 * min(errors.values())), 0.0)


class Moments:
    """``validates`` measures how far to trust the rows, in one more matrix of memory."""

    def __init__(self, name: str, validates: bool = False) -> None:
        self.name, self._validates = name, validates
        self._first_rows = 0
        self._first_products: torch.Tensor | None = None
        self._held_out: list[torch.Tensor] = []
        self.rows = 0
        self.samples: list[torch.Tensor] = []
        self._products: torch.Tensor | None = None
        self._drifts: torch.Tensor | None = None  # driftᵀ x, summed over each half of the rows.
        self._end_inputs: list[torch.Tensor] = []
        self._end_drifts: list[torch.Tensor] = []

    def add(
        self,
        x: torch.Tensor,
        ends: torch.Tensor | None = None,
        drift: torch.Tensor | None = None,
        first_half: int = 0,
    ) -> None:
        """``ends`` is ``[2, sequences]``: the rows that start one, and those that end one."""
        if not checks.all_finite(x) or not (drift is None or checks.all_finite(drift)):
            raise ValueError(f"calibration: the input of {self.name} holds NaN or infinity")
        if not x.any():
            return
        weights = row_weights(x)
        x = x * weights
        width = x.shape[1]
        if self._products is None:
            self._products = x.new_zeros(width, width)
        if self._validates:  # The halves are joined at the end.
            if self._first_products is None:
                self._first_products = torch.zeros_like(self._products)
            add_products(self._first_products, x[:first_half])
            add_products(self._products, x[first_half:])
            self._first_rows += first_half
            self._held_out.append(x[first_half::_SAMPLE_STRIDE].clone())
        else:
            add_products(self._products, x)
        if drift is not None:
            drift = drift * weights
            if self._drifts is None:
                self._drifts = x.new_zeros(2, drift.shape[1], width)
            for half, rows in enumerate((slice(first_half), slice(first_half, None))):
                self._drifts[half].addmm_(drift[rows].T, x[rows])
        if ends is not None:
            self._end_inputs.append(x[ends])
            self._end_drifts += [] if drift is None else [drift[ends]]
        self.rows += len(x)
        self.samples.append(x[(len(x) - 1) % _SAMPLE_STRIDE :: _SAMPLE_STRIDE].clone())

    def take_drifts(self) -> torch.Tensor | None:
        """``[2, drift's width, K]``, for ``Solver.least_squares``."""
        drifts, self._drifts = self._drifts, None
        if drifts is not None and self._end_drifts:
            ends = _mean_ends(self._end_drifts).T @ _mean_ends(self._end_inputs)
            drifts.add_(ends, alpha=_END_SHARE * self.rows / 2)
        return drifts

    def take_hessian(self, shrinkage: float, damping: float) -> torch.Tensor:
        """Positive definite. The fewer the rows, the less it trusts their correlations."""
        assert self._products is not None
        upper, self._products = self._products, None
        first, self._first_products = self._first_products, None
        if first is not None:
            upper += first
        if not checks.all_finite(upper):
            raise ValueError(f"calibration: the input of {self.name} is too large for float32")
        more = 0.0
        if first is not None and 0 < self._first_rows < self.rows:
            more = best_shrinkage(first, self._first_rows, torch.cat(self._held_out))
            more *= self._first_rows / self.rows
        del first
        hessian = regularized(upper, self.rows, shrinkage + more, damping + more)
        if self._end_inputs:
            ends = _mean_ends(self._end_inputs)
            hessian.addmm_(ends.T, ends, alpha=_END_SHARE * self.rows)
        return hessian


def _mean_ends(parts: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(parts, dim=1).mean(dim=1)


def factor(hessian: torch.Tensor, order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """``feedback`` and ``costs`` such that, in ``order``, H = feedback diag(costs) feedbackᵀ.

    ``feedback`` is upper triangular, with ones on its diagonal. A column's cost is that of the part
    of its rounding error that the columns after it can't make up for.
    """
    backwards, growth = order.flip(0), 1.0
    failed = torch.empty((), dtype=torch.int32, device=hessian.device)
    while True:
        # In place, and so by columns, since these matrices set the peak of memory.
        lower = hessian.T[backwards[:, None], backwards].contiguous().T
        lower.diagonal().mul_(growth)
        torch.linalg.cholesky_ex(lower, out=(lower, failed))
        if not failed:
            break
        growth *= 1.05  # float32's rounding made it indefinite.
    roots = lower.diagonal().clone()
    _reverse_(lower.div_(roots).T)
    return lower, roots.square().flip(0)


def _reverse_(matrix: torch.Tensor) -> None:
    """Both its rows and its columns."""
    half = (len(matrix) + 1) // 2
    for first in range(0, half, _BAND):
        end = min(first + _BAND, half)
        top, bottom = matrix[first:end], matrix[len(matrix) - end : len(matrix) - first]
        top[:], bottom[:] = bottom.flip(0, 1), top.flip(0, 1)
