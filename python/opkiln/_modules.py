"""Modules that ``torch.save`` pickled name their weight's holder by this path."""

from opkiln._quant.layers import WeightStore

__all__ = ["WeightStore"]
