"""Builds the wheel, and installs it in an environment that knows nothing of the checkout."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


class User:
    """Someone in an empty folder, with a new environment activated."""

    def __init__(self, home):
        self.root = ROOT
        self.folder = home / "work"
        self.folder.mkdir()
        self.prefix = home / "env"
        self.packages = Path(sysconfig.get_path("platlib", vars={"platbase": self.prefix}))
        self.variables = os.environ | {
            "PATH": os.pathsep.join([str(self.prefix / "bin"), os.defpath]),
            "PIP_NO_INDEX": "1",
            "CCACHE_BASEDIR": str(home),
        }
        self.variables.pop("CMAKE_GENERATOR", None)
        if ccache := shutil.which("ccache"):
            self.variables["CMAKE_CXX_COMPILER_LAUNCHER"] = ccache

    def run(self, script, status=0):
        """Returns what a shell script printed."""
        result = subprocess.run(
            ["bash", "-ec", script],
            cwd=self.folder,
            env=self.variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert result.returncode == status, f"{script}\n{result.stdout}"
        return result.stdout

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def follow(self, page):
        """Runs each sh block of a page, and saves each block whose first line names a file."""
        printed = ""
        text = (ROOT / "docs" / page).read_text()
        for language, block in re.findall(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
            if language == "sh":
                printed += self.run(block)
            elif name := re.match(r"(?://|#) (\S+)\n", block):
                self.write(name[1], block)
        return printed


def borrow_dependencies(user):
    """Links to this environment's packages, since installing torch again would take minutes."""
    venv.create(user.prefix, symlinks=True)
    for package in Path(sysconfig.get_path("platlib")).iterdir():
        if "opkiln" not in package.name:
            (user.packages / package.name).symlink_to(package)
    for tool in ("cmake", "pip", "pytest"):
        script = user.prefix / "bin" / tool
        script.write_text(f'#!/bin/sh\nexec "{user.prefix}/bin/python" -P -m {tool} "$@"\n')
        script.chmod(0o755)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """From the build that `make test` left, so that nothing is compiled again."""
    folder = tmp_path_factory.mktemp("dist")
    options = ["--quiet", "--no-deps", "--no-build-isolation", "-Cbuild-dir=build/dev"]
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = [sys.executable, "-m", "pip", "wheel", *options, "--wheel-dir", folder, "."]
    subprocess.run(command, cwd=ROOT, check=True, env=os.environ | {"PATH": path})
    return next(folder.glob("opkiln-*.whl"))


@pytest.fixture(scope="session")
def user(wheel):
    with tempfile.TemporaryDirectory(prefix="opkiln-") as home:
        user = User(Path(home).resolve())
        borrow_dependencies(user)
        user.run(f'pip install --quiet "{wheel}"')
        yield user


@pytest.fixture(scope="session")
def tutorial(user):
    """Installs my_ops and exports model.pte. Returns what the tutorial printed."""
    return user.follow("first-op.md")


@pytest.fixture(scope="session")
def guide(user, tutorial):
    return user.follow("apps.md")


@pytest.fixture(scope="session")
def snake_ops(user):
    ignore = shutil.ignore_patterns("build")
    shutil.copytree(ROOT / "examples" / "snake_ops", user.folder / "snake_ops", ignore=ignore)
    user.run("pip install --quiet --no-build-isolation ./snake_ops")
