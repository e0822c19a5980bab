"""How much a long context slows a decode step in opkiln-run, beside a plain read of its cache."""

import random
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from opkiln._bench.method import median_seconds, memory_reader
from opkiln._bench.model_engines import runner
from opkiln._bench.model_files import own_program

SHAPES = ("SmolLM2-135M", "Llama-3.2-1B")
SHORT, LONG, NEW_TOKENS = 64, 4096, 64
THREADS = 2
ROUNDS = 9
COLUMNS = (
    "After 64 tokens",
    "After 4,096",
    "Growth",
    "Of which attention",
    "A plain read",
    "Attention's speed over it",
    "Peak memory, MB",
)


def rounds(shape: str, folder: Path) -> Iterator[tuple[float, ...]]:
    """Each round's COLUMNS. Runs and reads take turns, so a busy machine slows them alike."""
    program = own_program(shape, {"bits": 4}, LONG + NEW_TOKENS, folder / "model.pte")
    generate = runner(program.path, THREADS, "--profile")
    added_bytes = program.cache_bytes_per_token * (LONG - SHORT)
    reader = memory_reader()

    def decode(length: int) -> tuple[float, float, float]:
        prompt = random.Random(0).choices(range(program.vocabulary_size), k=length)
        facts = generate(prompt, NEW_TOKENS)
        attention = sum(op["seconds"] for op in facts["decode_ops"] if "attention" in op["op"])
        per_step = 1e3 / facts["decode_steps"]
        return facts["decode_seconds"] * per_step, attention * per_step, facts["peak_rss_bytes"]

    for _ in range(ROUNDS):
        short, short_attention, _ = decode(SHORT)
        long, long_attention, peak = decode(LONG)
        read = median_seconds([reader], rounds=9)[0] * added_bytes * 1e3
        attention = long_attention - short_attention
        yield short, long, long - short, attention, read, read / attention, peak / 1e6


def main() -> None:
    torch.set_num_threads(THREADS)
    print("| Shape |", " | ".join(COLUMNS), "|\n|---|" + "--:|" * len(COLUMNS))
    for shape in SHAPES:
        with tempfile.TemporaryDirectory() as folder:
            columns = list(zip(*rounds(shape, Path(folder)), strict=True))
        *times, share, peak = map(statistics.median, columns)
        shares = f"{share:.0%} ({min(columns[-2]):.0%} to {max(columns[-2]):.0%})"
        cells = [shape, *(f"{time:.1f}" for time in times), shares, f"{peak:.0f}"]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
