"""Times the CUDA kernels of encoders and of recurrent layers, the former beside PyTorch's.

Each time is the median replay of a CUDA graph of calls. Inputs stay the same, as a layer's come
from the cache; a decode step's state rotates. Engines take turns, and results are compared first.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch
import torch.nn.functional as F
from cuda_linear import ROUNDS, microseconds

from opkiln._ops import ops

CALLS = 20
STATE_BYTES = 200_000_000  # Four times an H100's L2.
DTYPES = (torch.float32, torch.bfloat16)
# Sequences, queries, keys, heads, their size, and the kind of mask.
ATTENTIONS = {
    "MiniLM, 4 x 104, padded": (4, 104, 104, 12, 32, "padding"),
    "ViT-base, 1 x 197": (1, 197, 197, 12, 64, None),
    "ViT-base, 32 x 197": (32, 197, 197, 12, 64, None),
    "BERT-base, 8 x 512, padded": (8, 512, 512, 12, 64, "padding"),
    "Whisper-tiny's encoder": (1, 1500, 1500, 6, 64, None),
    "Its decoder, 1 query": (1, 1, 1500, 6, 64, None),
    "16 heads of 128, 2048, causal": (1, 2048, 2048, 16, 128, "causal"),
}
Call = Callable[[], torch.Tensor]


def medians(*calls: Call, count: int = CALLS) -> list[float]:
    """Microseconds for one of each."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for call, graph in zip(calls, graphs, strict=True):
        call()
        graph.capture_begin()
        for _ in range(count):
            call()
        graph.capture_end()
    rounds = [[microseconds(graph.replay) for graph in graphs] for _ in range(ROUNDS)]
    return [statistics.median(times) / count for times in zip(*rounds, strict=True)]


def beside(ours: Call, theirs: Call) -> str:
    found, expected = ours(), theirs()
    error = (found - expected.reshape(found.shape)).float().norm() / found.float().norm()
    if not error < max(torch.finfo(found.dtype).eps, 1e-5):
        raise SystemExit(f"the results differ by {error}")
    return "{:.1f} / {:.1f}".format(*medians(ours, theirs))


def attention(name: str, dtype: torch.dtype) -> str:
    batches, queries, keys, heads, size, kind = ATTENTIONS[name]
    shapes = [(batches, length, heads * size) for length in (queries, keys, keys)]
    inputs = [torch.randn(shape, dtype=dtype) for shape in shapes]
    by_head = [it.unflatten(2, (heads, size)).transpose(1, 2) for it in inputs]
    mask = None
    if kind == "padding":
        mask = torch.zeros(batches, 1, 1, keys, dtype=dtype)
        mask[1:, ..., -9:] = -torch.inf
    causal = kind == "causal"
    settings = (heads, heads, size, size, size**-0.5, causal, 0, 0, 0, False)
    return beside(
        lambda: ops._sdpa(*inputs, mask, *settings),
        lambda: F.scaled_dot_product_attention(*by_head, mask, is_causal=causal).transpose(1, 2),
    )


def layer_norm(rows: int, width: int, dtype: torch.dtype) -> str:
    x, stream = torch.randn(2, rows, width, dtype=dtype)
    gains, offsets = torch.randn(2, width, dtype=dtype)
    return beside(
        lambda: ops._layer_norm(x, stream, gains, offsets, 1e-5)[0],
        lambda: F.layer_norm(x + stream, (width,), gains, offsets),
    )


def delta_net(heads: int, runs: int, tokens: int) -> list[float]:
    """The convolution and the recurrence of a layer of Qwen 3.5, in bfloat16."""
    key_heads, size = 16, 128
    widths = ((2 * key_heads + heads) * size, heads * size, 2 * heads)
    inputs = [torch.randn(runs * tokens, width, dtype=torch.bfloat16) for width in widths]
    slots = STATE_BYTES // (heads * size * size * 4) // runs * runs if tokens == 1 else runs
    table = torch.tensor([(slot, 64, tokens) for slot in range(slots)])
    steps = itertools.cycle(table.split(runs))
    history, filters = torch.randn(slots, 3, widths[0]), torch.randn(4, widths[0])
    state = torch.randn(slots, heads, size, size)
    settings = (key_heads, torch.rand(heads) / 9, torch.randn(heads), torch.randn(size), 1e-6)
    return medians(
        lambda: ops._causal_conv(inputs[0], next(steps), history, filters, None, "silu"),
        lambda: ops._gated_delta(*inputs, next(steps), state, *settings),
        count=max(CALLS, slots // runs),
    )


def encoders() -> None:
    print("| opkiln / PyTorch | float32 | bfloat16 |\n|---|--:|--:|")
    for name in ATTENTIONS:
        print(f"| {name} | {' | '.join(attention(name, it) for it in DTYPES)} |", flush=True)
    for rows, width in [(416, 384), (6304, 768)]:
        times = " | ".join(layer_norm(rows, width, it) for it in DTYPES)
        print(f"| Sum and layer norm, {rows} x {width} | {times} |", flush=True)


def recurrent() -> None:
    print(
        "| Heads | Sequences | Tokens each | _causal_conv | _gated_delta |\n|--:|--:|--:|--:|--:|"
    )
    for heads, step in itertools.product((16, 32), [(1, 1), (32, 1), (1, 512), (1, 2048)]):
        times = " | ".join(f"{it:.1f}" for it in delta_net(heads, *step))
        print(f"| {heads} | {step[0]} | {step[1]} | {times} |", flush=True)


TABLES = {"encoders": encoders, "recurrent": recurrent}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, microseconds")
    with torch.device("cuda"), torch.cuda.stream(torch.cuda.Stream()):
        for name in options.tables:
            TABLES[name]()


if __name__ == "__main__":
    main()
