"""Quantization that is guided by example inputs. docs/calibration.md has the method."""
