"""The ``opkiln`` command.

A subcommand is ``flags/NAME.py``, with ``add_parser(subcommands)``, and ``NAME.py``, with
``run(options)``. The second may import torch, and is imported only to run.
"""

import argparse
import importlib
import logging
import os
import pkgutil
import sys
import warnings
from collections.abc import Sequence

from opkiln._base.files import cleaning_up_on_sigterm
from opkiln._cli import flags
from opkiln._version import __version__


def hide_import_notices() -> None:
    """transformers imports torchao, which then logs deprecations that a user can't act on."""
    logger = logging.getLogger("torch.utils._pytree")
    logger.addFilter(lambda record: "register_constant()" not in record.getMessage())


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="opkiln", description="Fast custom kernels for PyTorch and ExecuTorch."
    )
    parser.add_argument("--version", action="version", version=f"opkiln {__version__}")
    subcommands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")
    for module in pkgutil.iter_modules(flags.__path__):
        if not module.name.startswith("_"):
            importlib.import_module(f"{flags.__name__}.{module.name}").add_parser(subcommands)
    options = parser.parse_args(arguments)
    hide_import_notices()
    warnings.formatwarning = lambda message, *_, **__: f"opkiln: warning: {message}\n"
    try:
        command = importlib.import_module(f"{__name__}.{options.command}")
        with cleaning_up_on_sigterm():
            status = int(command.run(options) or 0)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # The reader has had enough, as `head` does. Python would flush again at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ImportError, OSError, RuntimeError, TypeError, ValueError) as error:
        print(f"opkiln: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
