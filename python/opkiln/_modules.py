"""Modules that ``torch.save`` pickled name these by this path."""

from opkiln._quant.activation import ScaledActivation
from opkiln._quant.layers import WeightStore, blank_layer

__all__ = ["ScaledActivation", "WeightStore", "blank_layer"]
