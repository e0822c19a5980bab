"""Quantizes a model with auto-round, from PyPI, to a GPTQ checkpoint. quality.py runs it."""

import argparse
from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("windows", type=Path, help="a tensor of token ids, [windows, tokens]")
    parser.add_argument("output", type=Path)
    parser.add_argument("--bits", type=int, default=4)
    options = parser.parse_args()
    windows = torch.load(options.windows)
    has_gpu = torch.cuda.is_available()
    tuner = AutoRound(
        AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(options.model),
        bits=options.bits,
        group_size=32,
        dataset=list(windows.split(1)),
        nsamples=len(windows),
        seqlen=windows.shape[1],
        batch_size=len(windows) // 16,  # Its default is 8 of 128 windows.
        amp=has_gpu,  # Most CPUs only emulate bfloat16.
        device_map="cuda" if has_gpu else "cpu",
    )
    tuner.quantize_and_save(str(options.output), format="auto_gptq")


if __name__ == "__main__":
    main()
