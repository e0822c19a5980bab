import sys
from pathlib import Path


def is_the_command() -> bool:
    """Whether this process was started as ``opkiln`` or ``python -m opkiln``."""
    if sys.argv[:1] == ["-m"]:  # Python is still looking for the module.
        return sys.orig_argv[-len(sys.argv)] in ("opkiln", "-mopkiln")
    return bool(sys.argv) and Path(sys.argv[0]).name == "opkiln"
