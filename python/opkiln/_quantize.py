"""Reports that opkiln 0.1 pickled name their classes by this path."""

from opkiln._quant.model import LayerReport, Report

__all__ = ["LayerReport", "Report"]
