"""AQLM's additive codebook layers."""

from opkiln._quant.aqlm.layer import AqlmLinear, aqlm_linear
from opkiln._quant.aqlm.swap import swap_aqlm_

__all__ = ["AqlmLinear", "aqlm_linear", "swap_aqlm_"]
