from typing import Any

from opkiln._cli.flags._text import MODEL_HELP, add_answer_options


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser("chat", help="talk to a language model, a line for each turn")
    parser.add_argument("model", help=MODEL_HELP)
    add_answer_options(parser)
