"""Option types and options that several commands have."""

import argparse
import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from opkiln._base.limits import ACTIVATIONS, LEVELS, MAX_CALIBRATION_TOKENS, MIN_CALIBRATION_TOKENS

MODEL_HELP = "a folder, a .gguf file or a hub id, in float or quantized"


def count_up_to(most: int, least: int = 1) -> Callable[[str], int]:
    def count(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"must be from {least} to {most}, got {text!r}")
        return int(text)

    return count


def add_threads_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads",
        type=count_up_to(1024),
        help="default: the performance cores, within any CPU quota",
    )


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or mps")


def add_adapter_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--adapter", help="a LoRA adapter to apply: PEFT's folder, or a hub id")


def _group_size(text: str) -> int | None:
    if text.lower() == "row":
        return None
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected 16, a multiple of 32 or 'row', got {text!r}")
    return int(text)


def _levels(text: str) -> str | list[float]:
    if text.lower() in LEVELS:
        return text.lower()
    with contextlib.suppress(ValueError):
        if len(numbers := [float(word) for word in text.split(",")]) == 16:
            return numbers
    raise argparse.ArgumentTypeError(
        f"expected {', '.join(LEVELS)} or 16 numbers with commas between them, got {text!r}"
    )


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
        elif pattern and word in LEVELS:
            settings["levels"] = word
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
    group.add_argument(
        "--levels",
        type=_levels,
        help=f"a table for 4 bits: {', '.join(LEVELS)}, or 16 numbers as --levels=-1,-0.7,...",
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
        _add_calibration_options(group, widths)


def _add_calibration_options(group: Any, sizes: str | None) -> None:
    group.add_argument(
        "--calibrate",
        dest="calibration",
        type=lambda text: text if text == "self" else Path(text),
        nargs="?",
        const="self",
        metavar="FILE",
        help="guide the rounding by a text file, or with none, by text that the model writes",
    )
    group.add_argument(
        "--size-mb",
        type=float,
        nargs=sizes,
        metavar="MB",
        help="choose each layer's width to fill this size; implies --calibrate",
    )
    group.add_argument(
        "--calibration-tokens",
        type=count_up_to(MAX_CALIBRATION_TOKENS, MIN_CALIBRATION_TOKENS),
        metavar="N",
        help="default: 16384, or 8192 for a wide model",
    )
    group.add_argument(
        "--calibration-seed", type=count_up_to(2**63 - 1, 0), metavar="N", help="default: 0"
    )


def add_cache_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cache-dtype",
        choices=["float16", "int8"],
        default="float16",
        help="of keys and values (default: float16). int8 takes about half the memory",
    )
