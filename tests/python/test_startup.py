"""What `import opkiln` and the command import."""

import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import opkiln
from opkiln._cli import flags
from opkiln._kit.names import check_namespace

COMMANDS = [it.name for it in pkgutil.iter_modules(flags.__path__) if it.name[0] != "_"]
SCRIPT = [Path(sys.executable).with_name("opkiln")]


@pytest.mark.parametrize(
    "arguments",
    [
        [*SCRIPT, "--help"],
        [*SCRIPT, "new", "my_ops"],
        *(["-m", "opkiln", command, "--help"] for command in COMMANDS),
    ],
    ids=["help", "new", *(f"{command}-help" for command in COMMANDS)],
)
def test_help_and_new_import_no_large_library(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", *arguments]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "argparse" in imported
    assert not imported & {"numpy", "torch", "transformers"}


def test_public_names_are_listed():
    assert {"quantize_", "vision", "__version__"} <= set(opkiln.__all__) <= set(dir(opkiln))


def test_no_namespace_can_hide_an_attribute_of_torch_ops():
    for name, value in (vars(type(torch.ops)) | vars(torch.ops)).items():
        if name[0] != "_" and type(value) is not type(torch.ops.aten):
            with pytest.raises(ValueError, match="taken"):
                check_namespace(name)
