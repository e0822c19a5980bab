"""How engines are timed: in turns, on the same data, from memory, with their results checked."""

import dataclasses
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial

import torch

from opkiln._kit.libraries import load_library
from opkiln._ops import native

# Decoding reads each weight once, so it must come from memory, not from a cache.
ROTATED_BYTES = 500_000_000
# From here on the arithmetic dominates, and a long rotation would only make the run slow.
_COMPUTE_BOUND_TOKENS = 16
# Long enough for the last engine's idle threads to stop spinning.
_PAUSE_SECONDS = 0.02
# Streams, lines in a burst, and bytes prefetched ahead. A Zen 3 likes the first, a Xeon the last.
_READ_PATTERNS = ((4, 4, 0), (4, 1, 1024), (8, 1, 1024))


@dataclasses.dataclass(frozen=True)
class Pass:
    """``run`` makes ``count`` products, and returns the last."""

    run: Callable[[], torch.Tensor]
    count: int


@dataclasses.dataclass(frozen=True)
class Engine:
    name: str
    weight_bytes: int
    prepare: Callable[[torch.Tensor], Pass]


def copies_for(weight_bytes: int, tokens: int = 1) -> int:
    rotated = -(-ROTATED_BYTES // weight_bytes)
    return rotated if tokens <= _COMPUTE_BOUND_TOKENS else max(2, rotated * 8 // tokens)


def each_of(items: Sequence[object], function: Callable[..., torch.Tensor]) -> Pass:
    def run() -> torch.Tensor:
        for item in items:
            result = function(item)
        return result

    return Pass(run, len(items))


def memory_reader() -> Pass:
    """The fastest plain read. A product is one byte, so its time is the bandwidth's inverse."""
    words = torch.ones(ROTATED_BYTES >> 20, 4096, 64, dtype=torch.int32)
    read = partial(load_library(native.packaged_library("opkiln_bench_ops")).read_memory, words)
    readers = [Pass(partial(read, *pattern), words.nbytes) for pattern in _READ_PATTERNS]
    seconds = median_seconds(readers, rounds=11)
    return readers[seconds.index(min(seconds))]


def median_seconds(passes: Sequence[Pass], rounds: int) -> list[float]:
    """Each pass's time for one product. Taking turns lets a busy machine slow them all alike."""
    times: list[list[float]] = [[] for _ in passes]
    for _ in range(rounds):
        for samples, one in zip(times, passes, strict=True):
            time.sleep(_PAUSE_SECONDS)
            start = time.perf_counter()
            one.run()
            samples.append((time.perf_counter() - start) / one.count)
    return [statistics.median(samples) for samples in times]
