"""Finds the shared libraries of installed packages, without importing them."""

import importlib.util
import sys
from pathlib import Path

SUFFIX = ".dylib" if sys.platform == "darwin" else ".so"


def find_library(package: str, name: str) -> Path | None:
    spec = importlib.util.find_spec(package)
    # An editable install has two folders: the sources, and what was compiled.
    folders = spec.submodule_search_locations if spec else None
    paths = (Path(folder) / "lib" / f"lib{name}{SUFFIX}" for folder in folders or [])
    return next((path for path in paths if path.exists()), None)
