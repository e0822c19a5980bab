import os
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import PathLike
from opkiln._base.packages import SUFFIX, find_library
from opkiln._ops import registry


def load_library(library: PathLike) -> Any:
    """Registers compiled ops in both runtimes, and returns their ``torch.ops`` namespace.

    Args:
        library: the name of the package that ``opkiln_install_ops`` filled, or the path of a
            shared library that ``opkiln_add_ops`` built. Loading one again does nothing.
    """
    name = os.fspath(library)
    if isinstance(library, str) and name.isidentifier():
        path = find_library(name, f"{name}_ops")
        if path is None:
            raise ImportError(
                f"there is no installed package {name} with lib/lib{name}_ops{SUFFIX}; "
                "run `pip install --no-build-isolation .` in its project"
            )
    else:
        path = Path(name).absolute()
        if not path.is_file():
            raise FileNotFoundError(f"there is no op library {path}")
    ops = registry.load_library(path)
    if not ops:
        raise ImportError(f"{path} has no ops; declare one with OPKILN_OP")
    return getattr(torch.ops, ops[0].library)
