from pathlib import Path
from typing import Any

from opkiln._cli.flags._common import (
    MODEL_HELP,
    add_adapter_option,
    add_scheme_options,
    add_threads_option,
)


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "quantize", help="quantize or import a model, and save it as a Hugging Face folder"
    )
    parser.add_argument("model", help=MODEL_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, help="the folder to write")
    parser.add_argument("--report", action="store_true", help="list what became of each layer")
    parser.add_argument("--device", default="cpu", help="where to calibrate: cpu or cuda")
    add_adapter_option(parser)
    add_threads_option(parser)
    add_scheme_options(parser)
