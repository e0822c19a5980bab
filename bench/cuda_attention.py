"""Times a layer's attention on a GPU, in Llama-3.1-8B's shape, beside PyTorch's.

opkiln rotates, writes a paged cache and attends. PyTorch's scaled_dot_product_attention only
attends, to contiguous keys. Each time is the median replay of a CUDA graph of calls, whose caches
rotate through 500 MB. The engines take turns, and opkiln's results are checked first.
"""

import argparse
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.bias import causal_lower_right

from opkiln._bench.method import ROTATED_BYTES
from opkiln._models.mixers.base import PAGE
from opkiln._ops import ops

HEADS, KEY_HEADS, SIZE = 32, 8, 128
# Sequences, and each one's new tokens and positions in all.
STEPS = ["1,1,576", "1,1,4096", "1,1,32768", "8,1,576", "32,1,576", "32,1,4096"]
STEPS += ["1,512,512", "1,2048,4096"]
ROUNDS = 5
FEWEST_CALLS = 4
MOST_DIFFERENCE = 0.03

Call = Callable[[], torch.Tensor]


def paged(keys: torch.Tensor, values: torch.Tensor, dtype: torch.dtype) -> list[torch.Tensor]:
    """From ``[sequences, key heads, positions, size]``. Each sequence's pages follow the last's."""
    both = F.pad(torch.stack([keys, values]), (0, 0, 0, -keys.shape[2] % PAGE))
    both = both.transpose(1, 2).flatten(2, 3)
    if dtype == torch.float16:
        return [both[0].unflatten(1, (-1, 16)).transpose(2, 3).contiguous(), both[1].clone()]
    scales = both.abs().amax(-1, keepdim=True).float().clamp(min=1e-6) / 127
    codes = (both / scales).round().to(dtype)
    key_scales = scales[0].view(dtype).view(KEY_HEADS, -1, 4, 16)
    return [
        torch.cat([codes[0].unflatten(1, (-1, 16)).transpose(2, 3), key_scales], 2),
        torch.cat([codes[1], scales[1].view(dtype)], -1),
    ]


def rotating(function: Callable[..., torch.Tensor], cache: Sequence[torch.Tensor]) -> list[Call]:
    copies = -(-ROTATED_BYTES // sum(it.nbytes for it in cache))
    calls: list[Call] = [partial(function, *(it.clone() for it in cache)) for _ in range(copies)]
    return calls * -(-FEWEST_CALLS // copies)


def make_engines(sequences: int, tokens: int, positions: int) -> list[list[Call]]:
    random = partial(torch.randn, dtype=torch.float16, device="cuda")
    queries = random(sequences, HEADS, tokens, SIZE)
    keys, values = random(2, sequences, KEY_HEADS, positions, SIZE)
    new = torch.cat([queries, keys[:, :, -tokens:], values[:, :, -tokens:]], 1)
    qkv = new.transpose(1, 2).reshape(sequences * tokens, -1)
    runs = torch.tensor([[it, positions - tokens, tokens] for it in range(sequences)]).cuda()
    pages = torch.arange(sequences * -(-positions // PAGE)).view(sequences, -1).int().cuda()
    angles = ops._rotary_angles(runs.new_zeros(len(qkv)), runs, torch.zeros(SIZE // 2).cuda(), 1.0)
    mask = causal_lower_right(tokens, positions) if tokens > 1 else None

    def own(*cache: torch.Tensor) -> torch.Tensor:
        return ops._attention(qkv, angles, runs, *cache, HEADS, SIZE**-0.5, pages=pages)

    def peer(keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        return F.scaled_dot_product_attention(queries, keys, values, mask, enable_gqa=True)

    engines = [rotating(own, paged(keys, values, dtype)) for dtype in (torch.float16, torch.int8)]
    expected = peer(keys, values).transpose(1, 2).reshape(len(qkv), -1).float()
    for calls in engines:
        if not (difference := (calls[0]() - expected).norm() / expected.norm()) < MOST_DIFFERENCE:
            raise SystemExit(f"the result differs from PyTorch's by {difference:.0%}")
    return [*engines, rotating(peer, (keys, values))]


def median_microseconds(engines: list[list[Call]]) -> list[float]:
    graphs = [torch.cuda.CUDAGraph() for _ in engines]
    for graph, calls in zip(graphs, engines, strict=True):
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    times: list[list[float]] = [[] for _ in engines]
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for _ in range(ROUNDS):
        for graph, calls, found in zip(graphs, engines, times, strict=True):
            graph.replay()  # So that the next is queued before the GPU needs it.
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            found.append(1000 * start.elapsed_time(end) / len(calls))
    return [statistics.median(found) for found in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", nargs="+", default=STEPS, help="sequences,tokens,positions")
    options = parser.parse_args()
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, microseconds")
    print("| Sequences | New tokens | Positions | opkiln | With an int8 cache | PyTorch |")
    print("|--:" * 6 + "|")
    with torch.cuda.stream(torch.cuda.Stream()):
        for step in options.steps:
            sizes = [int(it) for it in step.split(",")]
            times = [f"{it:.1f}" for it in median_microseconds(make_engines(*sizes))]
            print("|", " | ".join([*map(str, sizes), *times]), "|", flush=True)


if __name__ == "__main__":
    main()
