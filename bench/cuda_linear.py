"""Times linear layers on a GPU: opkiln beside dense, tinygemm, Humming and GemLite.

Each time is the median replay of a CUDA graph of calls, whose weights rotate through 500 MB.
Engines take turns, and each result is checked first. Every combination of the options is run.
Humming (humming-kernels on PyPI) and GemLite are left out unless they are installed.
"""

import argparse
import copy
import dataclasses
import functools
import importlib.util
import itertools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

import opkiln
from opkiln._bench.method import ROTATED_BYTES
from opkiln._checkpoints.formats.fp4 import with_row_factors

SHAPES = ["4096x4096", "14336x4096", "4096x14336", "28672x8192"]
TOKENS = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096]
ROUNDS = 5
# Past this many tokens the arithmetic dominates, and a shorter rotation saves time.
MEMORY_BOUND_TOKENS = 128
FEWEST_CALLS = 24
TABLES = {"mxfp4": "fp4", "nvfp4": "fp4", "iq4_xs": "iq4", "nf4": "nf4"}


@dataclasses.dataclass(frozen=True)
class Layer:
    """Random codes and scales, which every engine can hold exactly."""

    n: int
    k: int
    bits: int
    group_size: int
    dtype: torch.dtype
    symmetric: bool

    @functools.cached_property
    def codes(self) -> torch.Tensor:
        return torch.randint(2**self.bits, (self.n, self.k), dtype=torch.uint8, device="cuda")

    @functools.cached_property
    def scales(self) -> torch.Tensor:
        scales = (1 + torch.rand(self.n, self.k // self.group_size, device="cuda")) / 2**self.bits
        return (scales / 16).bfloat16()

    @functools.cached_property
    def offsets(self) -> torch.Tensor:
        return self.scales * (0 if self.symmetric else 0.5)

    @functools.cached_property
    def dense(self) -> torch.Tensor:
        centered = self.codes.view(self.n, -1, self.group_size).float() - 2 ** (self.bits - 1)
        return (centered * self.scales[..., None] + self.offsets[..., None]).flatten(1)

    def scales_and_zeros(self) -> torch.Tensor:
        return torch.stack([self.scales.T, self.offsets.T], -1).contiguous().to(self.dtype)


class Engine:
    def __init__(
        self,
        weight: Any,
        size: int,
        multiply: Callable[..., torch.Tensor],
        dense: torch.Tensor | None = None,
    ) -> None:
        self.size = size
        self.dense = dense  # If it isn't the layer's.
        self.multiply = multiply
        self.weights = [copy.deepcopy(weight) for _ in range(-(-ROTATED_BYTES // size))]

    def capture(self, x: torch.Tensor) -> tuple[torch.cuda.CUDAGraph, int]:
        calls = max(len(self.weights), FEWEST_CALLS)
        calls = max(calls * MEMORY_BOUND_TOKENS // max(len(x), MEMORY_BOUND_TOKENS), 3)
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        for weight in itertools.islice(itertools.cycle(self.weights), calls):
            self.multiply(x, weight)
        graph.capture_end()
        return graph, calls


def opkiln_linear(layer: Layer) -> Engine:
    offsets = None if layer.symmetric else layer.offsets.half()
    qw = opkiln.pack_weight(layer.codes, layer.scales.half(), offsets, layer.bits, layer.group_size)
    return Engine(qw, qw.nbytes, opkiln.linear)


def table(name: str, layer: Layer) -> Engine:
    """The layer's codes under a table of levels, with scales stored as that format has them."""
    scales = layer.scales.float() if name == "nf4" else layer.scales.half()
    qw = opkiln.pack_weight(layer.codes, scales, None, 4, layer.group_size, levels=TABLES[name])
    if name in ("nvfp4", "iq4_xs"):
        qw = with_row_factors(qw, torch.full((layer.n,), 2.0**-12, device="cuda"))
    if name == "iq4_xs":
        assert qw.super_scales is not None
        steps = (qw.scales * 2**12).char()
        qw = dataclasses.replace(qw, scales=steps, super_scales=qw.super_scales.half())
    return Engine(qw, qw.nbytes, opkiln.linear, qw.dequantize())


def int4mv(layer: Layer) -> Engine:
    weight = (layer.codes[:, 0::2] | layer.codes[:, 1::2] << 4, layer.scales_and_zeros())
    size = sum(part.nbytes for part in weight)
    return Engine(weight, size, lambda x, w: opkiln.int4mv(x, w[0], layer.group_size, w[1]))


def dense(layer: Layer) -> Engine:
    weight = layer.dense.to(layer.dtype)
    return Engine(weight, weight.nbytes, F.linear)


def tinygemm(layer: Layer) -> Engine:
    nibbles = layer.codes[:, 0::2] << 4 | layer.codes[:, 1::2]
    weight = (torch._convert_weight_to_int4pack(nibbles, 8), layer.scales_and_zeros())
    size = sum(part.nbytes for part in weight)
    return Engine(
        weight, size, lambda x, w: torch._weight_int4pack_mm(x, w[0], layer.group_size, w[1])
    )


def gemlite(layer: Layer) -> Engine:
    from gemlite.helper import A16Wn

    zeros = 2 ** (layer.bits - 1) - layer.offsets / layer.scales
    module = A16Wn(dtype=layer.dtype).from_weights(
        layer.codes, layer.scales.view(-1, 1), zeros.view(-1, 1), layer.bits, layer.group_size
    )
    size = module.W_q.nbytes + module.scales.nbytes + module.zeros.nbytes
    return Engine(module, size, lambda x, w: w(x))


def humming(layer: Layer) -> Engine:
    """With its default tuning."""
    from humming import ops
    from humming.forward import humming_forward
    from humming.layer import HummingLayer

    config = {"dtype": f"int{layer.bits}", "group_size": layer.group_size}
    with torch.device("cuda"):
        module = HummingLayer(layer.n, layer.k, config, torch_dtype=layer.dtype)
    codes = ops.pack_weight(layer.codes, layer.bits)
    module.load_from_tensors({"weight": codes, "weight_scale": layer.scales})
    module.transform()
    weight = (module.weight.data, module.weight_scale.data)
    size = sum(part.nbytes for part in weight)
    return Engine(
        weight, size, lambda x, w: humming_forward(module.humming_config, x, *w, locks=module.locks)
    )


ENGINES: dict[str, Callable[[Layer], Engine]] = {
    "opkiln": opkiln_linear,
    "int4mv": int4mv,
    "dense": dense,
    "tinygemm": tinygemm,
    "gemlite": gemlite,
    "humming": humming,
    **{name: functools.partial(table, name) for name in TABLES},
}


def supports(name: str, layer: Layer) -> bool:
    if name == "tinygemm":
        return layer.bits == 4 and layer.dtype == torch.bfloat16 and 32 <= layer.group_size <= 256
    if name == "gemlite":
        return layer.bits in (1, 2, 4, 8) and importlib.util.find_spec("gemlite") is not None
    if name == "humming":
        takes = layer.symmetric and layer.dtype != torch.float32
        return takes and importlib.util.find_spec("humming") is not None
    if name in TABLES:
        return layer.bits == 4 and layer.symmetric
    return name != "int4mv" or layer.bits == 4


def microseconds(run: Callable[[], object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    run()  # It keeps the GPU busy while the timed run is queued.
    start.record()
    run()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


def bytes_per_microsecond() -> float:
    """Of a large copy, counting what is read and what is written."""
    source, target = torch.rand(2, 2**28, device="cuda")
    times = [microseconds(lambda: target.copy_(source)) for _ in range(ROUNDS)]
    return 2 * source.nbytes / statistics.median(times)


def measure(layer: Layer, engines: dict[str, Engine], tokens: int) -> dict[str, dict[str, float]]:
    x = torch.randn(tokens, layer.k, dtype=layer.dtype, device="cuda")
    errors = {}
    for name, engine in engines.items():
        exact = x[-16:].float() @ (layer.dense if engine.dense is None else engine.dense).T
        y = engine.multiply(x, engine.weights[0])[-16:]
        errors[name] = float((y - exact).norm() / exact.norm())
        if not errors[name] < 0.1:  # GemLite sums one token in 16 bits.
            raise SystemExit(f"{name} gave a wrong result: its error is {errors[name]}")
    graphs = {name: engine.capture(x) for name, engine in engines.items()}
    times: dict[str, list[float]] = {name: [] for name in engines}
    for _, (name, (graph, calls)) in itertools.product(range(ROUNDS), graphs.items()):
        times[name].append(microseconds(graph.replay) / calls)
    return {
        name: {"us": statistics.median(times[name]), "error": errors[name], "bytes": engine.size}
        for name, engine in engines.items()
    }


def shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", type=shape, nargs="+", default=[*map(shape, SHAPES)], metavar="NxK"
    )
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--bits", type=int, nargs="+", choices=range(1, 9), default=[4])
    parser.add_argument("--group-sizes", type=int, nargs="+", default=[128])
    dtypes = ["bfloat16", "float16", "float32"]
    parser.add_argument("--dtypes", nargs="+", choices=dtypes, default=dtypes[:1])
    forms = ["symmetric", "offsets"]
    parser.add_argument("--forms", nargs="+", choices=forms, default=forms[:1])
    defaults = ["opkiln", "dense", "tinygemm", "humming", "gemlite"]
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=defaults)
    parser.add_argument("--json", type=Path, help="also write the rows here, for plot_cuda.py")
    options = parser.parse_args()
    if any(k % size for _, k in options.shapes for size in options.group_sizes):
        parser.error("each of --group-sizes must divide each K")
    if not torch.cuda.is_available():
        parser.error("there is no CUDA GPU")
    return options


def main() -> None:
    options = parse_options()
    torch.cuda.set_stream(torch.cuda.Stream())  # The default stream can't be captured.
    bandwidth = bytes_per_microsecond()
    gpu = torch.cuda.get_device_name()
    print(f"{gpu}, torch {torch.__version__}; a copy moves {bandwidth / 1e6:.2f} TB/s")
    print("For each engine: microseconds, share of that bandwidth, error")
    rows = []
    for (n, k), bits, size, dtype, form in itertools.product(
        options.shapes, options.bits, options.group_sizes, options.dtypes, options.forms
    ):
        layer = Layer(n, k, bits, size, getattr(torch, dtype), form == "symmetric")
        engines = {name: ENGINES[name](layer) for name in options.engines if supports(name, layer)}
        title = f"{n} x {k}, {bits} bits, group {size}, {dtype}, {form}"
        print(f"\n{title}\ntokens" + "".join(f"{name:>24}" for name in engines))
        for tokens in options.tokens:
            results = measure(layer, engines, tokens)
            cells = (
                f"{it['us']:12.1f}{it['bytes'] / it['us'] / bandwidth:5.0%}{it['error']:7.4f}"
                for it in results.values()
            )
            print(f"{tokens:6}" + "".join(cells))
            rows.append({"gpu": gpu, "layer": title, "tokens": tokens, "engines": results})
        if options.json:  # After each layer, so that a run that is cut short keeps its rows.
            options.json.write_text(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
