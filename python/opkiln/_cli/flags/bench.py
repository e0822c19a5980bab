from typing import Any

from opkiln._base.shapes import SHAPES
from opkiln._bench import LINEAR_PEERS, MODEL_PEERS
from opkiln._cli.flags._common import (
    MODEL_HELP,
    add_scheme_options,
    add_threads_option,
    count_up_to,
)


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser("bench", help="time opkiln beside its peers on this machine")
    kinds = parser.add_subparsers(required=True, dest="what", metavar="WHAT")

    layer = kinds.add_parser("linear", help="one linear layer, with its weights read from memory")
    features = count_up_to(2**18, least=256)
    layer.add_argument("--n", type=features, default=4096, help="output features (default: 4096)")
    layer.add_argument("--k", type=features, default=4096, help="input features (default: 4096)")
    layer.add_argument(
        "--m", type=count_up_to(4096), nargs="+", default=[1, 8, 256], help="default: 1 8 256"
    )
    layer.add_argument(
        "--peers", nargs="*", choices=LINEAR_PEERS, default=LINEAR_PEERS, help="default: all"
    )
    layer.add_argument("--rounds", type=count_up_to(1000), default=11, help="default: 11")
    layer.add_argument("--json", action="store_true", help="print a list of rows")
    add_threads_option(layer)
    add_scheme_options(layer, has_layers=False)

    whole = kinds.add_parser("model", help="a language model's prefill and decode, and each op")
    add = whole.add_argument
    add("model", help=f"{MODEL_HELP}; or, with random weights, {', '.join(SHAPES)}")
    add("--prompt-tokens", type=count_up_to(2**14), default=512, help="default: 512")
    add("--new-tokens", type=count_up_to(2**14, least=2), default=128, help="default: 128")
    add(
        "--batch",
        type=count_up_to(256),
        nargs="*",
        metavar="N",
        help="time so many sequences at once (default: 32), in PyTorch and llama.cpp",
    )
    add(
        "--peers",
        nargs="*",
        choices=MODEL_PEERS,
        help="on a CPU; default: all but xnnpack, whose first export takes many minutes",
    )
    add("--device", default="cpu", help="cpu (the default), or cuda, for opkiln in PyTorch alone")
    add("--rounds", type=count_up_to(1000), default=3, help="default: 3")
    add("--json", action="store_true", help="print a list of rows")
    add_threads_option(whole)
    add_scheme_options(whole, has_layers=False)
