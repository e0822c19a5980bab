from pathlib import Path
from typing import Any


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "check",
        help="list what a .pte needs, or test every op on a device",
        description="With a program: lists the operators and delegates that it needs, and what to "
        "import or link for each one that is missing. With --device: runs every op against its "
        "reference, and prints a report to paste into a bug. For mps it also times a small "
        "language model beside the CPU. Exits with 1 if anything is wrong.",
    )
    subject = parser.add_mutually_exclusive_group(required=True)
    subject.add_argument("program", nargs="?", type=Path, help="a .pte file")
    subject.add_argument("--device", choices=["cpu", "cuda", "mps"])
    parser.add_argument(
        "--ops",
        action="append",
        default=[],
        metavar="LIBRARY",
        help="also load these ops: an installed package's name, or a library's path",
    )
