"""Gives seeded damaged programs to Python and to opkiln-run, and reports each that kills one.

`python tests/python/damage.py 2000` runs that many; test_program_files.py runs the first few.
"""

import contextlib
import os
import random
import signal
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from chat_support import chat_model
from safetensors.torch import load_file

import opkiln
from support import ROOT, RUNNER, save_npy

DATA = ROOT / "tests" / "data"
SECONDS = 20  # Of CPU time.


def frozen_programs():
    """Each program that has no checksum, with its inputs."""
    stored = load_file(DATA / "v1.expected")
    tokens = torch.tensor([3, 1, 4, 1, 5, 9, 2, 6])
    programs = {path: (tokens, torch.tensor([0])) for path in sorted(DATA.glob("text*_v1.pte"))}
    return programs | {DATA / "tensor_v1.pte": (stored["x"], tokens[None], stored["boxes"])}


def new_program(folder):
    layers = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 3, padding=1),
        torch.nn.MaxPool2d(2),
        torch.nn.Flatten(),
        torch.nn.Linear(64, 32),
        torch.nn.LayerNorm(32),
        torch.nn.Linear(32, 8),
    )
    opkiln.quantize_(layers, rules={"5": None})
    inputs = (torch.randn(2, 3, 8, 8),)
    shapes = ({0: torch.export.Dim("batch", max=4)},)
    opkiln.export(layers, inputs, folder / "new.pte", shapes)
    return {folder / "new.pte": inputs}


def new_text_program(folder):
    chat_model()[0].export(folder / "text_new.pte")
    return {folder / "text_new.pte": (torch.tensor([[3, 1, 4]]), torch.tensor([0]))}


def damaged(whole, seed):
    chance, data = random.Random(seed), bytearray(whole)
    kind = chance.choices(["bit", "byte", "run", "cut"], [4, 4, 1, 1])[0]
    if kind == "cut":
        return data[: chance.randrange(len(data))]
    # Mostly in the structure, since a changed weight harms nothing but the result.
    end = struct.unpack_from("<Q", whole, 16)[0] if chance.random() < 0.8 else len(data)
    for _ in range(chance.choice([1, 1, 1, 2, 4])):
        at = chance.randrange(end)
        if kind == "bit":
            data[at] ^= 1 << chance.randrange(8)
        else:
            size = min(1 if kind == "byte" else 8, len(data) - at)
            data[at : at + size] = chance.randbytes(size)
    return data


def status_in_python(path, inputs, is_text):
    """0 if it ran, 1 if it was refused, and anything else if the process died."""
    if (child := os.fork()) == 0:
        status = 2
        try:
            signal.setitimer(signal.ITIMER_PROF, SECONDS)
            status = 1
            with contextlib.suppress(ValueError, TypeError, RuntimeError):
                opkiln.load_program(path)(*inputs)
                if is_text:
                    opkiln.LanguageModel(path).generate([3, 1, 4], 3)
                status = 0
        except BaseException:
            status = 2
        finally:
            os._exit(status)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def status_in_runner(path, arguments):
    command = ["sh", "-c", f'ulimit -t {SECONDS}; exec "$@"', "sh", RUNNER, path, *arguments]
    return subprocess.run(command, capture_output=True).returncode


def try_seeds(seeds, folder, programs):
    """For each seed: the program's name, and the status in Python and in opkiln-run."""
    arguments = {}
    for program, inputs in programs.items():
        files = [save_npy(folder / f"{program.stem}{i}.npy", x) for i, x in enumerate(inputs)]
        text = ["a cab"] if program.stem in ("text_v1", "text_new") else ["--tokens", "3,1,4"]
        arguments[program] = [*text, "-n", "3"] if program.stem.startswith("text") else files
        opkiln.load_program(program)(*inputs)
        assert status_in_runner(program, arguments[program]) == 0
    assert opkiln.LanguageModel  # Imported once, and not by each child.
    path = folder / "damaged.pte"
    for seed in seeds:
        program = list(programs)[seed % len(programs)]
        path.write_bytes(damaged(program.read_bytes(), seed))
        in_python = status_in_python(path, programs[program], program.stem.startswith("text"))
        yield seed, program.name, in_python, status_in_runner(path, arguments[program])


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as name:
        every = frozen_programs() | new_program(Path(name)) | new_text_program(Path(name))
        results = list(try_seeds(range(int(sys.argv[1])), Path(name), every))
    deaths = [result for result in results if not {*result[2:]} <= {0, 1}]
    refused = sum(result[3] == 1 for result in results)
    print(*deaths, f"{len(results)} files: {refused} refused, {len(deaths)} deaths", sep="\n")
    sys.exit(bool(deaths))
