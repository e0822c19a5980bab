"""Times one linear layer in opkiln and in its peers."""

import dataclasses
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from tqdm.auto import tqdm

from opkiln._bench import engines, ggml
from opkiln._bench.method import Engine, median_seconds, memory_reader
from opkiln._quant.levels import Levels, describe_levels
from opkiln._quant.weight import quantize_weight

# Even one bit keeps the error under this, while a wrong result has an error of 1 or more.
_WORST_ERROR = 0.7


@dataclasses.dataclass(frozen=True)
class Row:
    engine: str
    tokens: int
    milliseconds: float
    bits_per_weight: float
    error: float  # Against the product of the float weights, relative to its norm.
    gigabytes_per_second: float
    share_of_bandwidth: float


def random_weight(rows: int, columns: int) -> torch.Tensor:
    return torch.randn(rows, columns, generator=torch.Generator().manual_seed(0)) / 50


def _installed(name: str, make: Callable[[], Iterable[Engine]]) -> list[Engine]:
    try:
        return list(make())
    except ImportError as error:
        print(f"{name} is left out: {error}", file=sys.stderr)
        return []


def contenders(
    w: torch.Tensor,
    peers: Sequence[str],
    bits: int = 4,
    group_size: int | None = 32,
    activations: str = "int8",
    symmetric: bool = True,
    levels: Levels | None = None,
) -> Iterator[Engine]:
    """opkiln first, then those of ``peers`` that have this width and shape."""
    qw = quantize_weight(w, bits, group_size, symmetric, levels)
    form = "" if symmetric else " with offsets"
    if levels is not None:
        form = f" {describe_levels(levels)}"
    name = f"opkiln {bits}-bit{form}, {activations}"
    yield engines.opkiln_linear(name, qw, activations)
    if "ggml" in peers:
        types = ggml.TYPES_BY_BITS.get(bits, [])
        yield from _installed(
            "ggml", lambda: (it for kind in types for it in ggml.engines(w, kind))
        )
    group = qw.group_size
    has_int4 = bits == 4 and group in (32, 64, 128, 256) and w.shape[1] % group == 0
    if "xnnpack" in peers and has_int4:
        yield from _installed("XNNPACK", lambda: [engines.xnnpack(w, group)])
    if "torch" in peers:
        if has_int4 and len(w) % 16 == 0:
            yield engines.opkiln_int4mv(w, group)
            yield engines.torch_int4(w, group)
        yield engines.torch_dense(w)


def measure(
    w: torch.Tensor, entrants: Iterable[Engine], token_counts: Sequence[int], rounds: int
) -> list[Row]:
    entrants = list(tqdm(entrants, "Preparing", unit=" engines", leave=False, disable=None))
    reader = memory_reader()
    rows = []
    with torch.inference_mode():
        for tokens in tqdm(token_counts, "Timing", leave=False, disable=None):
            x = torch.randn(tokens, w.shape[1])
            exact = x @ w.T
            passes = [engine.prepare(x) for engine in entrants]
            errors = [float((one.run() - exact).norm() / exact.norm()) for one in passes]
            *times, seconds_per_byte = median_seconds([*passes, reader], rounds)
            for engine, error, seconds in zip(entrants, errors, times, strict=True):
                if not error < _WORST_ERROR:
                    raise RuntimeError(f"{engine.name} gave a wrong result: its error is {error}")
                speed = engine.weight_bytes / seconds
                width = engine.weight_bytes * 8 / w.numel()
                share = speed * seconds_per_byte
                rows.append(
                    Row(engine.name, tokens, seconds * 1e3, width, error, speed / 1e9, share)
                )
    return rows


def as_table(rows: Sequence[Row]) -> str:
    """The last column is each time over that of the first engine, which is opkiln."""
    width = max(len(row.engine) for row in rows)
    lines = [f"{'engine':{width}}  tokens        ms   bits  error   GB/s  bandwidth  time ratio"]
    ours: dict[int, float] = {}
    for row in rows:
        ratio = row.milliseconds / ours.setdefault(row.tokens, row.milliseconds)
        lines.append(
            f"{row.engine:{width}}  {row.tokens:6}  {row.milliseconds:8.3f}  "
            f"{row.bits_per_weight:5.2f}  {row.error:5.3f}  {row.gigabytes_per_second:5.1f}  "
            f"{row.share_of_bandwidth:9.0%}  {ratio:10.2f}"
        )
    return "\n".join(lines)
