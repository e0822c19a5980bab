from typing import Any


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser("info", help="show versions, the instruction set and the ops")
    parser.add_argument(
        "--reference",
        nargs="?",
        const="opkiln",
        metavar="LIBRARY",
        help="instead, write the ops' reference page in Markdown: opkiln's, or a package's",
    )
