"""The options that say how to quantize, shared by every command that takes a model."""

import argparse
from typing import Any

_SETTINGS = ("bits", "group_size", "activations", "symmetric", "levels", "rules")
_CALIBRATION = ("calibration", "size_mb", "calibration_tokens")


def scheme_of(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of ``quantize_`` that the user set."""
    names = (*_SETTINGS, *_CALIBRATION)
    scheme = {name: getattr(options, name) for name in names if hasattr(options, name)}
    if hasattr(options, "calibration_seed"):  # --seed is the sampler's.
        scheme["seed"] = options.calibration_seed
    if "rules" in scheme:
        scheme["rules"] = {}
        for pattern, settings in options.rules:
            scheme["rules"].setdefault(pattern, settings)
    return scheme
