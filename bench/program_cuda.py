"""Times generation on a GPU at batch 1, from a .pte and from PyTorch.

All run the same random 4-bit model, in bfloat16, greedily, on the same prompts. Each figure is the
median round. opkiln-run is a new process each time, so its figures include loading the kernels.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import opkiln
from opkiln._base.shapes import SHAPES
from opkiln._models.shapes import named_config, random_model

# From a prompt, the fields of `opkiln-run --json`.
Engine = Callable[[list[int]], dict[str, Any]]


def in_python(model: opkiln.LanguageModel, count: int) -> Engine:
    return lambda prompt: vars(model.generate(prompt, count, ignore_stop=True))


def in_runner(path: Path, count: int) -> Engine:
    def generate(prompt: list[int]) -> Any:
        flags = ["--tokens", ",".join(map(str, prompt)), "-n", str(count), "--ignore-stop"]
        return json.loads(subprocess.check_output(["opkiln-run", path, *flags, "--json"]))

    return generate


def export(options: argparse.Namespace, path: Path) -> opkiln.LanguageModel:
    config = named_config(options.model)
    model = random_model(config, 4, options.group_size, "float", device="cuda").bfloat16()
    source = opkiln.LanguageModel(model, context=options.prompt + options.new_tokens)
    source.export(path, device="cuda")
    return source


def measure(name: str, engine: Engine, prompts: list[list[int]], expected: list[Any]) -> None:
    """The first engine's answers go into ``expected``."""
    runs = list(map(engine, prompts))
    expected += [] if expected else [it["tokens"] for it in runs]
    same = sum(it["tokens"] == tokens for it, tokens in zip(runs, expected, strict=False))
    prefill = statistics.median(len(it["prompt"]) / it["prefill_seconds"] for it in runs)
    decode = statistics.median((len(it["tokens"]) - 1) / it["decode_seconds"] for it in runs)
    print(f"| {name} | {prefill:.0f} | {decode:.0f} | {same} of {len(runs)} |")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="Llama-3.1-8B")
    parser.add_argument("--group-size", type=int, choices=[32, 64, 128, 256], default=128)
    parser.add_argument("--prompt", type=int, default=512, help="its length")
    parser.add_argument("--new-tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    torch.manual_seed(0)
    prompts = torch.randint(30_000, (options.rounds, options.prompt)).tolist()
    count, expected = options.new_tokens, list[Any]()
    with tempfile.TemporaryDirectory(prefix="opkiln-") as folder:
        source = export(options, path := Path(folder) / "model.pte")
        program = opkiln.LanguageModel(path)
        print(f"{torch.cuda.get_device_name()}, {options.model}, tokens/s after {options.prompt}")
        print(f"| Engine | Prefill | Decode | Answers that are PyTorch's |\n{'|---' * 4}|")
        measure("PyTorch", in_python(source, count), prompts, expected)
        measure(".pte, from Python", in_python(program, count), prompts, expected)
        del program
        measure(".pte, in opkiln-run", in_runner(path, count), prompts, expected)


if __name__ == "__main__":
    main()
