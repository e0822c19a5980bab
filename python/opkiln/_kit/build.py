"""Builds ops on the spot, through the same CMake function that a package uses."""

import hashlib
import os
import platform
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import PathLike, replacing, user_cache
from opkiln._base.packages import SUFFIX
from opkiln._kit.libraries import load_library
from opkiln._kit.names import check_namespace
from opkiln._ops import native

Sources = PathLike | Iterable[PathLike] | Mapping[str, str]

_SUFFIXES = (".cpp", ".cc", ".cxx", ".cu", ".metal", ".h", ".hpp", ".cuh")
_TOOLCHAIN_VARIABLES = ("CXX", "CXXFLAGS", "LDFLAGS", "CUDACXX", "CUDAFLAGS", "CUDAARCHS")
_LOCAL_INCLUDE = re.compile(rb'^[ \t]*#[ \t]*include[ \t]*"([^"\n]+)"', re.MULTILINE)

_PROJECT = """\
cmake_minimum_required(VERSION 3.24)
project(ops LANGUAGES CXX)
find_package(opkiln REQUIRED)
opkiln_add_ops(${NAME} SOURCES ${SOURCES})
"""


def load(sources: Sources, name: str | None = None) -> Any:
    """Compiles ops, registers them in both runtimes and returns their ``torch.ops`` namespace.

    The library is cached, in ``$OPKILN_CACHE`` or ``~/.cache/opkiln``, until a source or a header
    that it includes in quotes changes. A failed build raises RuntimeError with the compiler's text.

    Args:
        sources: C++ source text, one or more paths, or a mapping from file names to source text.
        name: the namespace. By default it is made from the sources' hash, so that an edited op can
            be loaded again in the same process. Name it if you will keep a .pte.
    """
    paths, texts = _gather(sources)
    package = native.packaged_library("opkiln_ops").parent / "cmake" / "opkiln"
    has_cuda = any(str(file).endswith(".cu") for file in (*paths, *texts))
    cuda = has_cuda and torch.cuda.is_available()
    digest = _fingerprint(paths, texts, package, cuda)
    name = f"ops_{digest[:12]}" if name is None else check_namespace(name)
    library = _cache_folder() / f"lib{name}_{digest[:32]}{SUFFIX}"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
            built = _build(name, paths, texts, package, cuda, Path(folder))
            with replacing(library) as file:
                file.write(built.read_bytes())
    return load_library(library)


def _gather(sources: Sources) -> tuple[list[Path], dict[str, str]]:
    if isinstance(sources, str) and ("\n" in sources or "OPKILN_OP" in sources):
        sources = {"ops.cpp": sources}
    paths: list[Path] = []
    texts: dict[str, str] = {}
    if isinstance(sources, Mapping):
        texts = dict(sources)
        for file, text in texts.items():
            if not re.fullmatch(r"\w[\w.-]*", file) or not isinstance(text, str):
                raise ValueError(f"sources must map plain file names to text, got {file!r}")
    else:
        given = [sources] if isinstance(sources, str | os.PathLike) else sources
        paths = list(dict.fromkeys(Path(path).resolve() for path in given))
    for path in paths:
        if not path.is_file():
            raise FileNotFoundError(f"sources: there is no file {path}")
        if re.search(r'[;"\\$\[\]\n]', str(path)):
            raise ValueError(
                f"sources: CMake can't take a path with ; \" \\ $ [ or ], as in {path}"
            )
    files = [*map(str, paths), *texts]
    if wrong := [file for file in files if not file.endswith(_SUFFIXES)]:
        raise ValueError(f"sources must end in one of {' '.join(_SUFFIXES)}, got {wrong[0]}")
    if not files:
        raise ValueError("sources is empty")
    return paths, texts


def _fingerprint(paths: list[Path], texts: dict[str, str], package: Path, cuda: bool) -> str:
    kit = [*package.iterdir(), *(package.parents[2] / "include").rglob("*.*")]
    contents = {path: path.read_bytes() for path in sorted(kit)}
    pending = list(paths)
    while pending:
        path = pending.pop().resolve()
        if path not in contents and path.is_file():
            contents[path] = path.read_bytes()
            included = _LOCAL_INCLUDE.findall(contents[path])
            pending += [path.parent / os.fsdecode(file) for file in included]
    settings = [os.environ.get(variable) for variable in _TOOLCHAIN_VARIABLES]
    system = (platform.machine(), platform.libc_ver(), cuda)
    names = [path.name for path in paths]
    facts = (names, list(contents.values()), texts, settings, system)
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _cache_folder() -> Path:
    return Path(os.environ.get("OPKILN_CACHE") or user_cache()).absolute()


def _tool(name: str) -> str:
    # Beside this Python first, since a notebook's environment is rarely activated.
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise RuntimeError(f"building ops needs {name}; install it with `pip install {name}`")
    return found


def _build(
    name: str, paths: list[Path], texts: dict[str, str], package: Path, cuda: bool, folder: Path
) -> Path:
    (folder / "CMakeLists.txt").write_text(_PROJECT)
    for file, text in texts.items():
        (folder / file).write_text(text, encoding="utf-8")
    options = {
        "NAME": name,
        "SOURCES": ";".join([*map(str, paths), *texts]),
        "opkiln_DIR": package,
        "OPKILN_CUDA": "ON" if cuda else "OFF",
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_MAKE_PROGRAM": _tool("ninja"),
    }
    build = folder / "build"
    defines = [f"-D{key}={value}" for key, value in options.items()]
    for command in (
        [_tool("cmake"), "-S", folder, "-B", build, "-GNinja", *defines],
        [_tool("cmake"), "--build", build, "--target", f"{name}_ops"],
    ):
        result = subprocess.run(
            [str(word) for word in command],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode != 0:
            raise RuntimeError(f"the ops failed to build:\n{_diagnostics(result.stdout, folder)}")
    return build / f"lib{name}_ops{SUFFIX}"


def _diagnostics(log: str, folder: Path) -> str:
    """The compiler's own text, without progress lines and command lines."""
    log = re.sub(r"^FAILED: .*\n.*\n|^(\[\d+/\d+\]|--|ninja:) .*\n", "", log, flags=re.MULTILINE)
    return log.replace(f"{folder}{os.sep}", "").strip()
