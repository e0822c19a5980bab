"""The second moments of a layer's inputs, which say what an error in its weight costs."""

import torch

from opkiln._base import checks

_LONGEST_ROW = 6  # Times the median. An attention sink's row can outweigh all others together.
_SAMPLE_STRIDE = 16
_BAND = 512


class Moments:
    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = 0
        self.samples: list[torch.Tensor] = []
        self._products: torch.Tensor | None = None
        # The sum of (float model's input - input)ᵀ input: the error of the layers before.
        self.drift: torch.Tensor | None = None

    def add(self, x: torch.Tensor, in_float: torch.Tensor | None = None) -> None:
        if not checks.all_finite(x) or not (in_float is None or checks.all_finite(in_float)):
            raise ValueError(f"calibration: the input of {self.name} holds NaN or infinity")
        norms = x.norm(dim=1, keepdim=True)
        if not norms.any():
            return
        weights = (_LONGEST_ROW * norms[norms > 0].median() / norms).clamp_(max=1)
        change = None
        if in_float is not None and in_float.shape == x.shape:
            change = (in_float - x).mul_(weights)
        x = x * weights
        width = x.shape[1]
        if self._products is None:
            self._products = x.new_zeros(width, width)
        for first in range(0, width, _BAND):  # The upper triangle is enough.
            band = slice(first, first + _BAND)
            self._products[band, first:].addmm_(x[:, band].T, x[:, first:])
        # Rows that differ more are other rows, as when a router chose other tokens.
        if change is not None and change.norm() < 0.85 * x.norm():
            if self.drift is None:
                self.drift = x.new_zeros(width, width)
            self.drift.addmm_(change.T, x)
        self.rows += len(x)
        self.samples.append(x[(len(x) - 1) % _SAMPLE_STRIDE :: _SAMPLE_STRIDE].clone())

    def take_hessian(self, shrinkage: float, damping: float) -> torch.Tensor:
        """Positive definite. The fewer the rows, the less it trusts their correlations."""
        assert self._products is not None
        hessian, self._products = self._products.triu_(), None
        if not checks.all_finite(hessian):
            raise ValueError(f"calibration: the input of {self.name} is too large for float32")
        hessian += hessian.triu(1).T
        diagonal = hessian.diagonal()
        typical = diagonal[diagonal > 0].median()  # One outlier feature would rule a mean.
        diagonal *= 1 + shrinkage + 0.5 * len(hessian) / self.rows
        diagonal += (damping + 8 / self.rows) * typical
        return hessian


def factor(hessian: torch.Tensor, order: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """``feedback`` and ``costs`` such that, in ``order``, H = feedback diag(costs) feedbackᵀ.

    ``feedback`` is upper triangular, with ones on its diagonal. A column's cost is that of the part
    of its rounding error that the columns after it can't make up for.
    """
    backwards = order.flip(0)
    matrix = hessian[backwards[:, None], backwards]
    while True:
        lower, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            break
        matrix.diagonal().mul_(1.05)  # float32's rounding made it indefinite.
    del matrix
    roots = lower.diagonal().clone()
    return lower.div_(roots).flip(0, 1), roots.square().flip(0)
