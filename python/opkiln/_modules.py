"""Modules that ``torch.save`` pickled name these by this path."""

from opkiln._quant.activation import ScaledActivation
from opkiln._quant.expert_linear import QuantizedExpertLinear
from opkiln._quant.experts import blank_experts
from opkiln._quant.layers import WeightStore, blank_layer

__all__ = [
    "QuantizedExpertLinear",
    "ScaledActivation",
    "WeightStore",
    "blank_experts",
    "blank_layer",
]
