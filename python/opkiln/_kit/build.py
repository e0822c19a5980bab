"""Builds ops on the spot, and keeps the library until something that it was built from changes."""

import contextlib
import hashlib
import json
import os
import platform
import re
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from opkiln._base.files import PathLike, replacing, user_cache
from opkiln._base.packages import SUFFIX
from opkiln._kit.cmake import Project
from opkiln._kit.libraries import load_library
from opkiln._kit.names import check_namespace
from opkiln._ops import native

Sources = PathLike | Iterable[PathLike] | Mapping[str, str]

_SUFFIXES = (".cpp", ".cc", ".cxx", ".cu", ".metal", ".h", ".hpp", ".cuh")
_TOOLCHAIN_VARIABLES = ("CXX", "CXXFLAGS", "LDFLAGS", "CUDACXX", "CUDAFLAGS", "CUDAARCHS")


def load(sources: Sources, name: str | None = None) -> Any:
    """Compiles ops, registers them in both runtimes and returns their ``torch.ops`` namespace.

    The library is cached, in ``$OPKILN_CACHE`` or ``~/.cache/opkiln``. Each call asks the compiler
    which files the sources read, and builds again if one has changed. A failed build raises
    RuntimeError with the compiler's text.

    Args:
        sources: C++ source text, one or more paths, or a mapping from file names to source text.
        name: the namespace. By default it is made from the sources' hash, so that an edited op can
            be loaded again in the same process. Name it if you will keep a .pte.
    """
    paths, texts = _gather(sources)
    if name is not None:
        check_namespace(name)
    package = native.packaged_library("opkiln_ops").parent / "cmake" / "opkiln"
    has_cuda = any(str(file).endswith(".cu") for file in (*paths, *texts))
    cuda = has_cuda and torch.cuda.is_available()
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        project = Project(Path(folder), paths, texts, package, cuda)
        digest = _fingerprint(project, name)
        namespace = name or f"ops_{digest[:12]}"
        library = _cache_folder() / f"lib{namespace}_{digest[:32]}{SUFFIX}"
        if not library.exists():
            built = project.build(namespace)
            if _fingerprint(project, name) != digest:
                raise RuntimeError("a source or header changed during the build; load them again")
            _store(library, built.read_bytes())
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


def _fingerprint(project: Project, name: str | None) -> str:
    """A hash of all that decides the library, but not of where its files lie."""
    kit = [*sorted(project.package.iterdir()), project.package.parents[1] / "libopkiln_ops.a"]
    settings = [os.environ.get(variable) for variable in _TOOLCHAIN_VARIABLES]
    system = (platform.machine(), platform.libc_ver(), project.cuda)
    setup = _hash([[*map(_hash_file, kit)], settings, system])
    commands = _commands(project, name or "unnamed", setup)
    files = [*project.sources, *project.dependencies(commands)]
    return _hash([setup, [(file.name, _hash_file(file)) for file in files]])


def _commands(project: Project, name: str, setup: str) -> list[list[str]]:
    """The compiler's command lines. They are cached, since CMake takes a second to write them."""
    where = [str(project.package), os.environ.get("PATH"), *map(str, project.paths)]
    stored = _cache_folder() / "commands" / f"{_hash([setup, name, where, [*project.texts]])}.json"
    with contextlib.suppress(FileNotFoundError, ValueError):
        commands = json.loads(stored.read_bytes())
        if all(Path(command[0]).exists() for command in commands):
            return commands
    commands = project.compile_commands(name)
    _store(stored, json.dumps(commands).encode())
    return commands


def _hash(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _store(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(data)


def _cache_folder() -> Path:
    return Path(os.environ.get("OPKILN_CACHE") or user_cache()).absolute()
