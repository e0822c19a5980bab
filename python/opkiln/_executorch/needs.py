"""The operators and delegates that a .pte needs, and which of them this process lacks."""

import dataclasses
from pathlib import Path

import numpy as np

from opkiln._executorch.quiet import quiet_dependencies
from opkiln._ops import native
from opkiln._ops.registry import register_with_executorch


@dataclasses.dataclass(frozen=True)
class Need:
    name: str
    is_registered: bool
    remedy: str
    is_delegated: bool  # Only the graphs of opkiln's delegate call it.


def register_kernels() -> None:
    """Registers the imported op libraries, and ExecuTorch's own kernels and delegates."""
    register_with_executorch()
    with quiet_dependencies():
        import executorch.runtime  # noqa: F401


def find_needs(path: Path) -> list[Need]:
    register_kernels()
    if path.stat().st_size == 0 and path.is_file():
        raise ValueError(f"{path} is empty")
    data = np.memmap(path, mode="r")
    listed = native.executorch_adapter().opkiln_executorch_list_needs(data.ctypes.data, data.size)
    error, *lines = listed.decode().split("\n")
    if error:
        raise ValueError(f"{path} {error}")
    rows = (line.split("\t") for line in lines)
    return [Need(name, known == "1", remedy, inside == "1") for name, known, inside, remedy in rows]
