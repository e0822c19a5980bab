"""Writes a new package of ops from the files in template/."""

import importlib.metadata
import importlib.resources
import importlib.util
import shutil
import sys
from pathlib import Path

from opkiln._base.packages import find_library
from opkiln._kit.names import check_namespace
from opkiln._version import __version__

# Where each template goes.
_FILES = {
    "CMakeLists.txt.in": "CMakeLists.txt",
    "README.md.in": "README.md",
    "__init__.py.in": "src/@NAME@/__init__.py",
    "gitignore.in": ".gitignore",
    "pyproject.toml.in": "pyproject.toml",
    "scale.cpp.in": "ops/scale.cpp",
    "test_scale.py.in": "tests/test_scale.py",
}
# The project's tests import these, or are imported as these.
_NEEDED_MODULES = {"pytest", "test", "test_scale"}


def create_project(name: str, parent: Path) -> Path:
    """Makes the folder ``parent / name``, whole or not at all."""
    _check_package_name(check_namespace(name))
    folder = parent / name
    try:
        folder.mkdir()
    except FileExistsError:
        raise FileExistsError(f"{folder} already exists; choose another name") from None
    templates = importlib.resources.files("opkiln._kit") / "template"
    try:
        for template, target in _FILES.items():
            text = (templates / template).read_text(encoding="utf-8")
            path = folder / target.replace("@NAME@", name)
            path.parent.mkdir(parents=True, exist_ok=True)
            text = text.replace("@NAME@", name).replace("@VERSION@", __version__)
            path.write_text(text, encoding="utf-8")
    except BaseException:
        shutil.rmtree(folder)
        raise
    return folder


def _check_package_name(name: str) -> None:
    """pip would replace a package of the same name, in upper or lower case, without asking."""
    for spelling in {name, name.lower()}:
        spec = importlib.util.find_spec(spelling)
        is_module = spec is not None and spec.origin is not None
        is_taken = is_module or _is_installed(spelling) or spelling in sys.stdlib_module_names
        is_earlier_build = find_library(spelling, f"{spelling}_ops") is not None
        if spelling in _NEEDED_MODULES or (is_taken and not is_earlier_build):
            raise ValueError(f"name can't be {name}, since a Python package has that name")


def _is_installed(distribution: str) -> bool:
    return any(True for _ in importlib.metadata.distributions(name=distribution))
