"""Packed weights, the layers that hold them, and quantization of whole models."""
