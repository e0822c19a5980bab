"""A temporary CMake project of ops. It calls the same function as a package of ops does."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from opkiln._base.packages import SUFFIX

_LISTS = """\
cmake_minimum_required(VERSION 3.24)
project(ops LANGUAGES CXX)
find_package(opkiln REQUIRED)
opkiln_add_ops(${NAME} SOURCES ${SOURCES})
"""
_FOLDER = "<project>"  # Stands for the folder in a command, so that a later project can run it.


class Project:
    def __init__(
        self, folder: Path, paths: list[Path], texts: dict[str, str], package: Path, cuda: bool
    ) -> None:
        self.paths, self.texts, self.package, self.cuda = paths, texts, package, cuda
        self.sources = [*paths, *(folder / file for file in texts)]
        self._folder, self._build = folder, folder / "build"
        self._build.mkdir()
        (folder / "CMakeLists.txt").write_text(_LISTS)
        for file, text in texts.items():
            (folder / file).write_text(text, encoding="utf-8")

    def build(self, name: str) -> Path:
        self._configure(name)
        self._run([_tool("cmake"), "--build", self._build, "--target", f"{name}_ops"])
        return self._build / f"lib{name}_ops{SUFFIX}"

    def compile_commands(self, name: str) -> list[list[str]]:
        """Those of the given sources, without their outputs."""
        self._configure(name)
        commands = []
        for entry in json.loads((self._build / "compile_commands.json").read_bytes()):
            if Path(entry["file"]) in self.sources:
                words = shlex.split(entry["command"])
                del words[words.index("-o") : words.index("-o") + 2]
                words.remove("-c")
                commands.append([word.replace(str(self._folder), _FOLDER) for word in words])
        return commands

    def dependencies(self, commands: list[list[str]]) -> list[Path]:
        """Every file that those commands, and the shaders, would read now."""
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            rules = [*pool.map(self._ask_compiler, commands, range(len(commands)))]
        rules += [self._join_shader(it) for it in self.sources if it.suffix == ".metal"]
        files = (self._build / file for rule in rules for file in _prerequisites(rule))
        return list(dict.fromkeys(files))

    def _ask_compiler(self, command: list[str], number: int) -> bytes:
        rule = self._build / f"{number}.d"
        words = [word.replace(_FOLDER, str(self._folder)) for word in command]
        self._run([*words, "-M", "-MT", "ops", "-MF", rule])
        return rule.read_bytes()

    def _join_shader(self, source: Path) -> bytes:
        include = self.package.parents[2] / "include"
        options = [f"-DSOURCE={source}", "-DJOINED=shader", f"-DFOLDERS={include}"]
        self._run([_tool("cmake"), *options, "-P", self.package / "OpkilnMetal.cmake"])
        return (self._build / "shader.d").read_bytes()

    def _configure(self, name: str) -> None:
        options = {
            "NAME": name,
            "SOURCES": ";".join(map(str, self.sources)),
            "opkiln_DIR": self.package,
            "OPKILN_CUDA": "ON" if self.cuda else "OFF",
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_EXPORT_COMPILE_COMMANDS": "ON",
            "CMAKE_MAKE_PROGRAM": _tool("ninja"),
        }
        defines = [f"-D{key}={value}" for key, value in options.items()]
        self._run([_tool("cmake"), "-S", self._folder, "-B", self._build, "-GNinja", *defines])

    def _run(self, command: Sequence[str | Path]) -> None:
        result = subprocess.run(
            command,
            cwd=self._build,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode != 0:
            raise RuntimeError(f"the ops failed to build:\n{self._diagnostics(result.stdout)}")

    def _diagnostics(self, log: str) -> str:
        """The compiler's own text, without progress lines and command lines."""
        noise = r"^FAILED: .*\n.*\n|^(\[\d+/\d+\]|--|ninja:) .*\n"
        log = re.sub(noise, "", log, flags=re.MULTILINE)
        return log.replace(f"{self._folder}{os.sep}", "").strip()


def _prerequisites(rule: bytes) -> Iterator[str]:
    """The files in a rule of Make's, where a backslash escapes a space or a #."""
    text = os.fsdecode(rule).replace("\\\n", " ").partition(":")[2]
    for word in re.findall(r"(?:\\[ #]|[^ \t\n])+", text):
        yield re.sub(r"\\([ #:])", r"\1", word).replace("$$", "$")


def _tool(name: str) -> str:
    # Beside this Python first, since a notebook's environment is rarely activated.
    found = shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name)
    if found is None:
        raise RuntimeError(f"building ops needs {name}; install it with `pip install {name}`")
    return found
