"""The options that say how to quantize, shared by every command that takes a model."""

import argparse
import sys
from typing import Any

import torch

from opkiln._checkpoints.loading import build_model, open_contents
from opkiln._quant.rules import Policy

_SETTINGS = ("bits", "group_size", "activations", "symmetric", "rules")


def scheme_of(options: argparse.Namespace) -> dict[str, Any]:
    """The arguments of ``quantize_`` that the user set."""
    scheme = {name: getattr(options, name) for name in _SETTINGS if hasattr(options, name)}
    if "rules" in scheme:
        scheme["rules"] = {}
        for pattern, settings in options.rules:
            scheme["rules"].setdefault(pattern, settings)
    return scheme


def load_quantized(
    options: argparse.Namespace, keep_dtype: bool = False, lists_layers: bool = False
) -> Any:
    """``options.model`` in float32, quantized as the options say while it is read.

    A checkpoint that is already quantized stays as it is, unless the options ask for more: then
    they apply to the layers that it left in float. With ``keep_dtype`` those stay in 16 bits.
    """
    scheme = scheme_of(options)
    policy = Policy.of(**scheme)
    contents = open_contents(options.model, scheme.get("activations"))
    dtype = None if keep_dtype else torch.float32
    if contents.layers and scheme.keys() <= {"activations"}:
        return build_model(contents, dtype)[0]
    model, report = build_model(contents, dtype, policy)
    assert report is not None
    print(report if lists_layers else report.summary(), file=sys.stderr)
    if contents.layers:
        print("opkiln: the layers that were already quantized keep their values", file=sys.stderr)
    return model
