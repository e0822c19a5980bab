"""The options that say how to quantize, shared by every command that takes a model."""

import argparse
from typing import Any

_SETTINGS = ("bits", "group_size", "activations", "symmetric", "rules")


def scheme_of(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of ``quantize_`` that the user set."""
    scheme = {name: getattr(options, name) for name in _SETTINGS if hasattr(options, name)}
    if "rules" in scheme:
        scheme["rules"] = {}
        for pattern, settings in options.rules:
            scheme["rules"].setdefault(pattern, settings)
    return scheme
