from pathlib import Path
from typing import Any

from opkiln._base.limits import EXPORT_CONTEXT, MAX_CONTEXT
from opkiln._cli.flags._common import (
    add_adapter_option,
    add_cache_option,
    add_scheme_options,
    add_threads_option,
    count_up_to,
)


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "export", help="write a language model as a .pte that generates text by itself"
    )
    parser.add_argument("model", help="a Hugging Face id, a folder or a GGUF file")
    parser.add_argument("-o", "--output", type=Path, required=True, help="the .pte to write")
    parser.add_argument(
        "--context",
        type=count_up_to(MAX_CONTEXT, least=2),
        help=f"the most tokens of prompt and answer together (default: {EXPORT_CONTEXT}, "
        "or the model's limit if that is lower)",
    )
    parser.add_argument(
        "--device",
        dest="target",
        choices=["cpu", "cuda", "metal"],
        default="cpu",
        help="where the program runs (default: cpu). One for a GPU runs on the CPU if it must",
    )
    add_cache_option(parser)
    add_adapter_option(parser)
    add_threads_option(parser)
    add_scheme_options(parser)
