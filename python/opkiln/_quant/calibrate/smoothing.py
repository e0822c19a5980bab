"""Chooses a scale for each input feature, which moves precision to the features that need it.

A weight's column is multiplied by it and the feature divided, as in AWQ and SmoothQuant.
"""

import itertools

import torch
import torch.nn.functional as F

from opkiln._quant.calibrate.hessian import factor
from opkiln._quant.rules import Scheme

_ACTIVATION_GROUP = 32
_EXPONENTS = (0, 0.125, 0.25, 0.375, 0.5)
_MOST_ROWS = 512
_HARMFUL_ERROR = 0.025  # Of a layer's output. Ordinary inputs lose a fifth of this.


def _grouped(x: torch.Tensor, size: int) -> torch.Tensor:
    return F.pad(x, (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))


def some_rows(w: torch.Tensor) -> torch.Tensor:
    return w[:: -(-len(w) // _MOST_ROWS)]


def _relative(x: torch.Tensor) -> torch.Tensor:
    """Over the median, and one where ``x`` is zero."""
    return torch.where(x > 0, x / x[x > 0].median(), 1)


def choose_smoothing(
    w: torch.Tensor, hessian: torch.Tensor, scheme: Scheme, group_size: int
) -> torch.Tensor:
    """The scales, among powers of the features' and the columns' sizes, of least expected error."""
    power = hessian.diagonal()
    order = power.argsort(descending=True, stable=True)
    costs = factor(hessian, order)[1][order.argsort()]
    columns = w.square().mean(dim=0)
    squares = some_rows(w).square()

    def expected_error(scales: torch.Tensor) -> float:
        gains = scales.square()
        steps = _grouped(squares * gains, group_size).amax(dim=2).mean(0) / 4 ** (scheme.bits - 1)
        error = steps @ _grouped(costs / gains, group_size).sum(dim=1)
        if scheme.activations == "int8":
            peaks = _grouped(power / gains, _ACTIVATION_GROUP)
            steps = (peaks.amax(dim=1) + 4 * peaks.mean(dim=1)) / 127**2
            error += steps @ _grouped(columns * gains, _ACTIVATION_GROUP).sum(dim=1)
        return float(error)

    features, sizes = _relative(costs).sqrt(), _relative(columns).sqrt()
    tried = (features**a / sizes**b for a, b in itertools.product(_EXPONENTS, repeat=2))
    return min(tried, key=expected_error)


def needs_float_activations(x: torch.Tensor, w: torch.Tensor, rounded_w: torch.Tensor) -> bool:
    """Whether rounding ``x`` to int8 harms the output, also when set beside the weight's error."""
    groups = _grouped(x, _ACTIVATION_GROUP)
    steps = groups.abs().amax(dim=2, keepdim=True) / 127
    lost = (groups - (groups / steps).nan_to_num_(0, 0, 0).round_() * steps).flatten(1)
    error, y = (lost[:, : x.shape[1]] @ w.T).norm(), x @ w.T
    signal = (y - y.mean(dim=0) if len(y) > 1 else y).norm()
    return bool(error > _HARMFUL_ERROR * signal and error > 0.5 * (x @ rounded_w.T - y).norm())
