"""Measures the tables and the plot of docs/performance.md, and writes them there.

Usage: performance.py [SECTION...]. It needs `make test`'s build, llama-cpp-python built from
source, and a machine with nothing else to do.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from matplotlib import pyplot
from native_loop import native_linear

import opkiln
from opkiln._bench import LINEAR_PEERS, engines, ggml
from opkiln._bench.linear import Row, contenders, measure, random_weight
from opkiln._bench.method import Engine
from opkiln._checkpoints.formats.ggml_blocks import BLOCK_TYPES

PAGE = Path(__file__).resolve().parents[1] / "docs" / "performance.md"
THREADS = 2
ROUNDS = 15
TOKENS = (1, 8, 256)
CURVE_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
# Output and input features of each distinct layer.
LAYERS = {
    "Llama-3.2-1B": [(2048, 2048), (512, 2048), (8192, 2048), (2048, 8192)],
    "SmolLM2-135M": [(576, 576), (192, 576), (1536, 576), (576, 1536)],
}

Results = dict[str, dict[int, Row]]


def timed(w: torch.Tensor, entrants: Iterable[Engine], tokens: Sequence[int] = TOKENS) -> Results:
    """By engine, then by the number of tokens."""
    results: Results = {}
    for row in measure(w, entrants, tokens, ROUNDS):
        results.setdefault(row.engine, {})[row.tokens] = row
    return results


def ggml_engines(w: torch.Tensor, bits: int) -> list[Engine]:
    return [it for kind in ggml.TYPES_BY_BITS[bits] for it in ggml.engines(w, kind)]


def speedups(results: Results, ours: str) -> list[str]:
    """Over the fastest of ggml's engines at each number of tokens."""
    peers = [rows for name, rows in results.items() if name.startswith("ggml")]
    best = {m: min(rows[m].milliseconds for rows in peers) for m in TOKENS}
    return [f"{best[m] / results[ours][m].milliseconds:.2f}" for m in TOKENS]


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def plot(results: Results) -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opkiln"})
    figure, axes = pyplot.subplots(figsize=(7, 4.2), layout="constrained")
    for name, rows in results.items():
        style = "o-" if name.startswith("opkiln") else "--"
        axes.loglog(list(rows), [row.milliseconds for row in rows.values()], style, label=name)
    axes.set_xticks(CURVE_TOKENS, map(str, CURVE_TOKENS))
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.set(xlabel="M, tokens", ylabel="milliseconds", title="N = K = 4096, two threads")
    axes.legend(frameon=False, fontsize=8)
    figure.savefig(PAGE.with_name("linear-cpu.svg"), metadata={"Date": None})


def four_bits() -> str:
    w = random_weight(4096, 4096)
    ours, *peers = contenders(w, LINEAR_PEERS)
    exact = engines.opkiln_linear("opkiln 4-bit, float", opkiln.quantize_weight(w), "float")
    results = timed(w, [ours, exact, *peers], CURVE_TOKENS)
    plot(results)
    return table(
        ["Engine", "Bits", "Error", "M = 1", "M = 8", "M = 256", "Bandwidth at M = 1"],
        (
            [
                name,
                f"{rows[1].bits_per_weight:.2f}",
                f"{rows[256].error:.3f}",
                *(f"{rows[m].milliseconds:.3g}" for m in TOKENS),
                f"{rows[1].share_of_bandwidth:.0%}",
            ]
            for name, rows in results.items()
        ),
    )


def widths() -> str:
    w = random_weight(4096, 4096)
    four = engines.opkiln_linear("four", opkiln.quantize_weight(w), "int8")
    lines = []
    for bits in range(1, 9):
        peer_bits = {1: 2, 7: 8}.get(bits, bits)
        # One bit is stored with an offset either way.
        forms = {"plain": True} if bits == 1 else {"plain": True, "offsets": False}
        ours = [
            engines.opkiln_linear(name, opkiln.quantize_weight(w, bits, 32, symmetric), "int8")
            for name, symmetric in forms.items()
        ]
        results = timed(w, [*ours, four, *ggml_engines(w, peer_bits)])
        plain, offsets = results["plain"], results.get("offsets", results["plain"])
        lines.append(
            [
                bits,
                f"{plain[1].milliseconds:.3g}",
                f"{plain[1].share_of_bandwidth:.0%}",
                ", ".join(ggml.TYPES_BY_BITS[peer_bits]),
                " / ".join(speedups(results, "plain")),
                " / ".join(
                    f"{plain[m].milliseconds / results['four'][m].milliseconds:.2f}"
                    for m in TOKENS[1:]
                ),
                f"{plain[1].gigabytes_per_second / offsets[1].gigabytes_per_second - 1:+.0%}",
            ]
        )
    header = ["Bits", "M = 1, ms", "Bandwidth", "ggml's type", "Speed over it, M = 1 / 8 / 256"]
    return table([*header, "Time over 4 bits, M = 8 / 256", "Offsets, time per byte"], lines)


def imports() -> str:
    w = random_weight(4096, 4096)
    lines = []
    for kind in ("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"):
        ours = engines.opkiln_linear("ours", BLOCK_TYPES[kind].pack(ggml.quantize(w, kind)), "int8")
        lines.append([kind, *speedups(timed(w, [ours, *ggml.engines(w, kind)]), "ours")])
    return table(["Type", *(f"M = {m}" for m in TOKENS)], lines)


def layers() -> str:
    lines = []
    for model, shapes in LAYERS.items():
        for rows, columns in shapes:
            w = random_weight(rows, columns)
            ours = native_linear("opkiln", opkiln.quantize_weight(w))
            results = timed(w, [ours, *ggml_engines(w, 4)])
            lines.append([model, f"{rows} by {columns}", *speedups(results, "opkiln")])
    return table(["Model", "N by K", *(f"M = {m}" for m in TOKENS)], lines)


SECTIONS = {it.__name__: it for it in (four_bits, widths, imports, layers)}


def main(names: Sequence[str]) -> None:
    if unknown := set(names) - set(SECTIONS):
        sys.exit(f"unknown section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    ggml.library()
    torch.set_num_threads(THREADS)
    for name in names or SECTIONS:
        text = SECTIONS[name]()
        print(text, end="\n\n", flush=True)
        before, _, after = re.split(f"<!-- /?{name} -->", PAGE.read_text())
        PAGE.write_text(f"{before}<!-- {name} -->\n{text}\n<!-- /{name} -->{after}")


if __name__ == "__main__":
    main(sys.argv[1:])
