from typing import Any


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser(
        "new",
        help="start a package of your own ops",
        description="Writes the folder NAME: a package with the op torch.ops.NAME.scale, which "
        "runs in PyTorch and ExecuTorch, and its tests.",
    )
    parser.add_argument("name", metavar="NAME", help="the package and its namespace, as in my_ops")
