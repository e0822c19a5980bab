"""Quantizes a small language model, and streams its answer from PyTorch and from ExecuTorch."""

import functools
import logging
import sys
import time
from pathlib import Path
from typing import Any

import torch

import opkiln

# The first that can be had, and a prompt that suits it.
MODELS = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "What is gravity?",
    "openai-community/gpt2": "The history of the steam engine begins",
}
PROGRAM = Path(__file__).resolve().parents[1] / "build" / "demo.pte"
CONTEXT = 1024
NEW_TOKENS = 96


def open_model() -> tuple[str, Any]:
    for name in MODELS:
        print(f"Opening {name}", flush=True)
        try:
            return name, opkiln.load_model(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            print(error, file=sys.stderr)
    sys.exit("The demo needs one of these models, from the Hugging Face Hub or its cache.")


def answer(title: str, model: opkiln.LanguageModel, prompt: str) -> float:
    """Streams the answer, and gives its tokens a second."""
    print(f"\n--- {title} ---")
    model.generate([0], 2)  # So that first calls and page faults are not timed.
    done = model.generate(prompt, NEW_TOKENS, on_text=functools.partial(print, end="", flush=True))
    print()
    return done.decode_rate


def transformers_rate(model: Any, prompt: list[int]) -> float:
    """The tokens a second of transformers' own generate, less the time of its prompt."""
    ids, seconds = torch.tensor([prompt]), []
    for count in (1, 1, 25):
        start = time.perf_counter()
        model.generate(
            ids, attention_mask=torch.ones_like(ids), min_new_tokens=count, max_new_tokens=count
        )
        seconds.append(time.perf_counter() - start)
    return 24 / (seconds[2] - seconds[1])


def main() -> None:
    logging.disable(logging.WARNING)  # The dependencies' notices, which nobody can act on.
    name, model = open_model()
    prompt = MODELS[name]
    quantized = opkiln.LanguageModel(model, context=CONTEXT, bits=4)  # `model` stays in float.
    print(f"{quantized.report.summary()}\nPrompt: {prompt}")
    float_size = sum(weight.nbytes for weight in model.parameters())
    size = float_size - sum(layer.bytes_before - layer.bytes_after for layer in quantized.report)
    rows = [("4 bits in PyTorch", size, answer("4 bits in PyTorch", quantized, prompt))]

    print(f"\nExporting {PROGRAM}", flush=True)
    PROGRAM.parent.mkdir(exist_ok=True)
    quantized.export(PROGRAM)
    rate = answer("4 bits in ExecuTorch", opkiln.LanguageModel(PROGRAM), prompt)
    rows.append(("4 bits in ExecuTorch", PROGRAM.stat().st_size, rate))

    print("\nTiming the float model in transformers", flush=True)
    float_rate = transformers_rate(model, quantized.encode(prompt))
    print(f"\n{'':22}{'size':>10}{'tokens/s':>10}{'speed':>8}")
    for title, size, rate in [("fp32 in transformers", float_size, float_rate), *rows]:
        print(f"{title:22}{size / 1e6:7.1f} MB{rate:10.1f}{rate / float_rate:7.1f}x")


if __name__ == "__main__":
    main()
