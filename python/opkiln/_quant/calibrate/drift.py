"""The error that the layers before have made, of which a layer can correct a part."""

from typing import NamedTuple

import torch

from opkiln._quant.calibrate.hessian import row_weights


class Inputs(NamedTuple):
    """What a layer gets in one call, as matrices."""

    x: torch.Tensor
    residual: torch.Tensor | None  # What its output is added to.


def drift_of(found: Inputs, wanted: Inputs, w: torch.Tensor | None) -> torch.Tensor | None:
    """What each row of the input lacks, or with ``w`` each row of the output and its residual."""
    if found.x.shape != wanted.x.shape or not found.x.any():
        return None
    change, weights = wanted.x - found.x, row_weights(found.x)
    # Rows that differ more are other rows, as when a router chose other tokens.
    if (change * weights).norm() >= 0.85 * (found.x * weights).norm():
        return None
    if w is None:
        return change
    change = change @ w.T
    if found.residual is None or wanted.residual is None or found.residual.shape != change.shape:
        return change
    lost = wanted.residual - found.residual
    return change.addcmul_(lost, row_weights(lost))


def first_half(index: int, examples: int, rows: int) -> int:
    """How many of an example's rows go to the first of two independent estimates.

    Neighbouring examples resemble each other, so each estimate gets every other quarter of them.
    """
    if examples == 1:
        return rows // 2
    return 0 if index * min(examples, 4) // examples % 2 else rows
