"""Quantizes a small language model, and streams its answer from PyTorch and from ExecuTorch."""

import functools
import sys
from pathlib import Path
from typing import Any

import torch

import opkiln
from opkiln._base.progress import working_on
from opkiln._cli import hide_import_notices
from opkiln._models.build import build_decoder, export_decoder
from opkiln._text.codecs import codec_of_model
from opkiln._text.constants import stop_tokens, text_constants
from opkiln._text.generation import Stepper, generate
from opkiln._text.program import TextProgram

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
        try:
            return name, opkiln.load_model(name, dtype=torch.float32)
        except (OSError, ValueError) as error:
            print(error, file=sys.stderr)
    sys.exit("The demo needs one of these models, from the Hugging Face Hub or its cache.")


def main() -> None:
    hide_import_notices()
    name, model = open_model()
    codec = codec_of_model(model)
    messages = [{"role": "user", "content": MODELS[name]}]
    prompt = (
        codec.encode_chat(messages) if codec.has_chat_template else codec.encode_raw(MODELS[name])
    )
    stops = stop_tokens(model, codec)
    constants = text_constants(model, codec)
    print(f"Model: {name}\nPrompt: {MODELS[name]}")
    rows = []

    def answer(title: str, decoder: Stepper, size: int) -> None:
        print(f"\n--- {title} ---")
        generate(decoder, prompt, 2)  # So that first calls and page faults are not timed.
        write = functools.partial(print, end="", flush=True)
        result = generate(decoder, prompt, NEW_TOKENS, stop_tokens=stops, codec=codec, write=write)
        print()
        rows.append((title, size, result.decode_rate))

    float_size = sum(weight.nbytes for weight in model.parameters())
    answer("fp32 in PyTorch", build_decoder(model, CONTEXT), float_size)

    report = opkiln.quantize_(model, bits=4, group_size=32)
    print(f"\n{report.summary()}")
    size = float_size - sum(layer.bytes_before - layer.bytes_after for layer in report)
    decoder = build_decoder(model, CONTEXT)
    answer("4 bits in PyTorch", decoder, size)

    PROGRAM.parent.mkdir(exist_ok=True)
    with working_on("Exporting"):
        export_decoder(decoder, PROGRAM, constants)
    answer("4 bits in ExecuTorch", TextProgram(PROGRAM), PROGRAM.stat().st_size)

    print(f"\n{'':22}{'size':>10}{'tokens/s':>10}{'speed':>8}")
    for title, size, rate in rows:
        print(f"{title:22}{size / 1e6:7.1f} MB{rate:10.1f}{rate / rows[0][2]:7.1f}x")


if __name__ == "__main__":
    main()
