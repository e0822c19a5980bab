from pathlib import Path
from typing import Any

from opkiln._base.limits import MAX_CONTEXT
from opkiln._cli.flags._common import (
    add_device_option,
    add_scheme_options,
    add_threads_option,
    count_up_to,
)

DEFAULT_CONTEXT = 512


_MAX_TOKENS = 2**22


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "eval", help="measure perplexity, KL divergence and top-1 agreement against a float model"
    )
    add = parser.add_argument
    add("model", help="the float model: a folder, a .gguf file or a hub id")
    add("--text", type=Path, required=True, help="the text file to score")
    add(
        "--compare",
        nargs="+",
        action="extend",
        default=[],
        metavar="CHECKPOINT",
        help="quantized checkpoints of the same model, in any format",
    )
    add("--max-tokens", type=count_up_to(_MAX_TOKENS), default=2**14, help="default: %(default)s")
    add(
        "--context",
        type=count_up_to(MAX_CONTEXT, least=2),
        help=f"tokens in each window (default: {DEFAULT_CONTEXT})",
    )
    add("--plot", type=Path, help="draw KL divergence against size in a .png, .svg or .pdf")
    add("--json", action="store_true", help="print a list of rows")
    add_device_option(parser)
    add_threads_option(parser)
    add_scheme_options(parser, many_widths=True)
