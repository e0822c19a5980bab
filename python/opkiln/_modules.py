"""Modules that ``torch.save`` pickled name these by this path."""

from opkiln._quant.activation import ScaledActivation
from opkiln._quant.expert_linear import QuantizedExpertLinear
from opkiln._quant.experts import blank_experts
from opkiln._quant.layers import WeightStore, blank_layer
from opkiln._quant.multihead import SplitMultiheadAttention

__all__ = [
    "QuantizedExpertLinear",
    "ScaledActivation",
    "SplitMultiheadAttention",
    "WeightStore",
    "blank_experts",
    "blank_layer",
]
