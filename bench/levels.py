"""Times linear on each imported form of table, over plain 4 bits with the same groups.

    python bench/levels.py [THREADS]

It prints the table of docs/performance.md, and takes 1.2 GB.
"""

import dataclasses
import sys
from collections.abc import Iterator

import torch

import opkiln
from opkiln._bench.engines import opkiln_linear
from opkiln._bench.linear import random_weight
from opkiln._bench.method import median_seconds
from opkiln._checkpoints.formats.fp4 import with_row_factors

SIZE = 4096
CASES = [(1, "int8"), (256, "int8"), (1, "float"), (256, "float")]


def forms(w: torch.Tensor) -> Iterator[tuple[str, opkiln.PackedWeight]]:
    yield "MXFP4", opkiln.quantize_weight(w, levels="fp4")
    nvfp4 = opkiln.quantize_weight(w, group_size=16, levels="fp4")
    yield "NVFP4", with_row_factors(nvfp4, torch.ones(SIZE))
    yield "IQ4_NL", (iq4 := opkiln.quantize_weight(w, levels="iq4"))
    factors = iq4.scales.unflatten(1, (-1, 8)).abs().amax(dim=2, keepdim=True) / 31
    steps = (iq4.scales.unflatten(1, (-1, 8)) / factors).round().flatten(1, 2).char()
    yield "IQ4_XS", dataclasses.replace(iq4, scales=steps, super_scales=factors)
    nf4 = opkiln.quantize_weight(w, group_size=64, levels="nf4")
    yield "bitsandbytes' NF4", dataclasses.replace(nf4, scales=nf4.scales.float())
    yield "Plain 8 bits", opkiln.quantize_weight(w, bits=8)


def ratios(qw: opkiln.PackedWeight, plain: opkiln.PackedWeight) -> Iterator[float]:
    for tokens, activations in CASES:
        x = torch.randn(tokens, SIZE)
        passes = [opkiln_linear("", it, activations).prepare(x) for it in (qw, plain)]
        own, other = median_seconds(passes, rounds=15 if tokens == 1 else 7)
        yield own / other


@torch.inference_mode()
def main() -> None:
    torch.set_num_threads(int(sys.argv[1]) if sys.argv[1:] else 2)
    w = random_weight(SIZE, SIZE)
    plain = {size: opkiln.quantize_weight(w, group_size=size) for size in (16, 32, 64)}
    print("| |", " | ".join(f"M = {tokens}, {mode}" for tokens, mode in CASES), "|")
    print("|---|" + "--:|" * len(CASES))
    for name, qw in forms(w):
        cells = " | ".join(f"{ratio:.2f}" for ratio in ratios(qw, plain[qw.group_size]))
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
