"""What several test files share."""

import ctypes
import importlib.util
import os
import platform
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import pytest
import torch

import opkiln

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build" / "dev"
RUNNER = Path(os.environ.get("OPKILN_SCRIPTS") or sysconfig.get_path("scripts")) / "opkiln-run"
FLOATS = [torch.float32, torch.float16, torch.bfloat16]

needs_executorch = pytest.mark.skipif(
    importlib.util.find_spec("executorch") is None, reason="ExecuTorch is not installed"
)
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
needs_glibc = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc", reason="it asks glibc for its heap"
)


class Calls(torch.nn.Module):
    """A function as a module, for export."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class LowBitOps(torch.nn.Module):
    """Each low-bit op, with an output for every mode of activations and several widths."""

    ROWS, COLUMNS = 40, 96

    def __init__(self):
        super().__init__()
        w, bias = torch.randn(self.ROWS, self.COLUMNS), torch.randn(self.ROWS)
        self.layers = torch.nn.ModuleList(
            opkiln.QuantizedLinear(opkiln.quantize_weight(w, bits, group, bits > 3), bias, mode)
            for bits, group, mode in [
                (4, 32, "int8"),
                (3, 16, "int8"),
                (8, None, "int8_per_token"),
                (5, 64, "float"),
            ]
        )
        self.table = opkiln.QuantizedEmbedding(opkiln.quantize_weight(w, 2), torch.float16)
        nibbles = torch.randint(256, (self.ROWS, self.COLUMNS // 2), dtype=torch.uint8)
        self.register_buffer("nibbles", nibbles)
        self.register_buffer("pairs", torch.randn(self.COLUMNS // 32, self.ROWS, 2))

    def forward(self, x, indices):
        products = (layer(x) for layer in self.layers)
        return *products, opkiln.int4mv(x, self.nibbles, 32, self.pairs), self.table(indices)

    def inputs(self, tokens):
        return torch.randn(tokens, self.COLUMNS), torch.randint(self.ROWS, (tokens,))

    def export(self, path, most_tokens):
        tokens = {0: torch.export.Dim("tokens", max=most_tokens)}
        opkiln.export(self, self.inputs(2), path, dynamic_shapes=(tokens, tokens))
        return path


def operators_in(path):
    from executorch.exir._serialize._program import deserialize_pte_binary

    plans = deserialize_pte_binary(path.read_bytes()).program.execution_plan
    return {operator.name for plan in plans for operator in plan.operators}


def heap_in_use():
    class Info(ctypes.Structure):
        _fields_ = (("counts", ctypes.c_size_t * 10),)

    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = Info
    counts = mallinfo().counts
    return counts[4] + counts[7]  # Mapped blocks, and those of the arenas.


def run_python(code, *arguments, **environment):
    """Runs `code` in a fresh process and returns what it printed."""
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_runner(*arguments, runner=(RUNNER,)):
    return subprocess.run([*runner, *map(str, arguments)], capture_output=True, text=True)


def save_npy(path, tensor):
    as_bytes = tensor.dtype == torch.bfloat16
    np.save(path, tensor.view(torch.int16).numpy().view("V2") if as_bytes else tensor.numpy())
    return path


def load_npy(path):
    array = np.load(path)
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def runner_outputs(program, inputs, *options, count=1, runner=(RUNNER,)):
    """The first `count` outputs of `program` in opkiln-run."""
    files = [save_npy(program.with_name(f"in{i}.npy"), x) for i, x in enumerate(inputs)]
    outputs = [program.with_name(f"out{i}.npy") for i in range(count)]
    flags = [word for path in outputs for word in ("--output", path)]
    result = run_runner(program, *files, *flags, *options, runner=runner)
    assert result.returncode == 0, result.stderr
    return [load_npy(path) for path in outputs]


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
