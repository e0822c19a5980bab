"""The options that say how to quantize, shared by every command that takes a model."""

import argparse
import sys
from typing import Any

import torch

from opkiln._base.checks import ACTIVATIONS
from opkiln._checkpoints.loading import build_model, open_contents
from opkiln._quant.rules import Policy

MODEL_HELP = "a folder, a .gguf file or a hub id, in float or quantized"
_SETTINGS = ("bits", "group_size", "activations", "symmetric", "rules")


def _group_size(text: str) -> int | None:
    if text.lower() == "row":
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 16, a multiple of 32 or 'row', got {text!r}")
    return int(text)


def _rule(text: str) -> tuple[str, dict[str, Any] | None]:
    pattern, _, words = (part.strip() for part in text.partition("="))
    if pattern and words.lower() == "float":
        return pattern, None
    settings: dict[str, Any] = {}
    for word in map(str.strip, words.lower().split(",")):
        if pattern and word.isdecimal():
            settings["bits"] = int(word)
        elif word in ("symmetric", "asymmetric"):
            settings["symmetric"] = word == "symmetric"
        elif word.startswith("group="):
            settings["group_size"] = _group_size(word.removeprefix("group="))
        elif word.startswith("activations="):
            settings["activations"] = word.removeprefix("activations=")
        else:
            raise argparse.ArgumentTypeError(
                f"expected lm_head=float or down_proj=5,asymmetric,group=64, got {text!r}"
            )
    return pattern, settings


def add_scheme_options(
    parser: argparse.ArgumentParser, has_layers: bool = True, many_widths: bool = False
) -> None:
    # Left out of the namespace unless given, so the defaults are those of quantize_.
    group = parser.add_argument_group("quantization", argument_default=argparse.SUPPRESS)
    widths = "+" if many_widths else None
    group.add_argument("--bits", type=int, nargs=widths, choices=range(1, 9), help="default: 4")
    group.add_argument(
        "--group-size", type=_group_size, help="16, a multiple of 32 or 'row' (default: 32)"
    )
    group.add_argument("--activations", choices=ACTIVATIONS, help="default: int8")
    group.add_argument(
        "--asymmetric", dest="symmetric", action="store_false", help="give each group an offset"
    )
    if has_layers:
        group.add_argument(
            "--rule",
            dest="rules",
            type=_rule,
            action="append",
            metavar="PATTERN=SETTINGS",
            help="for some layers, as in lm_head=float or down_proj=5,asymmetric,group=64; "
            "the first that matches wins",
        )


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
