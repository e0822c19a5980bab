"""Times a whole language model in opkiln and in its peers."""

import contextlib
import dataclasses
import random
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from opkiln._bench import ggml, model_files, model_worker
from opkiln._bench.method import median_seconds, memory_reader
from opkiln._bench.model_engines import Generate, ModelEngine, runner, worker
from opkiln._bench.model_files import OwnProgram
from opkiln._bench.random_gguf import GgufShape

_RUNNER = "opkiln-run"
_IN_PYTORCH: dict[str, Any] = {
    "opkiln in PyTorch": model_worker.language_model,
    "model.generate after fuse_": model_worker.fused_generate,
}
_WARM_UP_TOKENS = 8
_SCALE_BITS = 16


@dataclasses.dataclass(frozen=True)
class Job:
    source: str
    scheme: dict[str, Any]
    prompt_tokens: int
    new_tokens: int
    threads: int
    device: str = "cpu"

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens


@dataclasses.dataclass(frozen=True)
class Row:
    engine: str
    prefill_tps: float
    decode_tps: float
    first_token_seconds: float
    peak_memory_bytes: int
    bytes_per_second: float  # Of weights and cache, while decoding.
    share_of_bandwidth: float
    profile: dict[str, list[dict[str, Any]]] | None


class Unavailable(Exception):
    """A peer has nothing like this model or scheme."""


def measure(job: Job, peers: Sequence[str], rounds: int) -> list[Row]:
    with model_files.scratch_folder() as folder, contextlib.ExitStack() as processes:
        path = Path(folder) / "model.pte"
        program = model_files.own_program(job.source, job.scheme, job.context, path)
        prompt = random.Random(0).choices(range(program.vocabulary_size), k=job.prompt_tokens)
        engines = list(_contenders(job, program, peers, processes))
        for engine in engines:
            engine.generate(prompt[:_WARM_UP_TOKENS], 2)
        profiled = runner(program.path, job.threads, "--profile")(prompt, job.new_tokens)
        reader = memory_reader()
        runs: list[list[dict[str, Any]]] = [[] for _ in engines]
        seconds_per_byte = []
        for _ in tqdm(range(rounds), "Timing", leave=False, disable=None):
            for engine, results in zip(engines, runs, strict=True):
                seconds_per_byte += median_seconds([reader], 3)
                results.append(engine.generate(prompt, job.new_tokens))
                if engine.name in (_RUNNER, *_IN_PYTORCH) and program.is_fused:
                    _check_same_tokens(engine.name, results[-1], profiled)
    bandwidth = 1 / statistics.median(seconds_per_byte)
    rows = [_row(job, *pair, bandwidth) for pair in zip(engines, runs, strict=True)]
    return [dataclasses.replace(rows[0], profile=_profile(profiled)), *rows[1:]]


def _check_same_tokens(name: str, result: dict[str, Any], expected: dict[str, Any]) -> None:
    if result["tokens"] != expected["tokens"]:
        raise RuntimeError(f"{name} gave other tokens than {_RUNNER} did")


def _contenders(
    job: Job, program: OwnProgram, peers: Sequence[str], processes: contextlib.ExitStack
) -> Iterator[ModelEngine]:
    sizes = (program.weight_bytes_read, program.cache_bytes_per_token)
    yield ModelEngine(_RUNNER, runner(program.path, job.threads), *sizes)
    for name, engine in _IN_PYTORCH.items() if "pytorch" in peers else ():
        settings = {"source": job.source, "scheme": job.scheme, "context": job.context}
        process = worker(engine, threads=job.threads, **settings)
        yield ModelEngine(name, processes.enter_context(process), *sizes)
    for name, start in (("llama.cpp", _llama_cpp), ("xnnpack", _xnnpack)):
        try:
            if name in peers:
                yield from start(job, program, processes)
        except (ImportError, Unavailable) as error:
            print(f"{name} is left out: {error}", file=sys.stderr)


def llama_cpp_workers(
    job: Job, shape: GgufShape | None, engine: Callable[..., Any], **settings: Any
) -> Iterator[tuple[str, contextlib.AbstractContextManager[Generate]]]:
    """Both of its attention kernels, since neither is always the faster."""
    ggml.library()
    bits = job.scheme.get("bits", 4)
    if bits not in model_files.GGUF_TYPES:
        raise Unavailable(f"it is timed only at {list(model_files.GGUF_TYPES)} bits")
    if shape is None:
        raise Unavailable("opkiln can't write a GGUF of this architecture")
    if not shape.fits_blocks():
        raise Unavailable("it needs groups of 32 to divide each row")
    path = str(model_files.gguf_file(shape, model_files.GGUF_TYPES[bits]))
    settings |= {"path": path, "context": job.context, "threads": job.threads}
    for name, flash in (("llama.cpp", True), ("llama.cpp, no flash attention", False)):
        yield name, worker(engine, flash_attention=flash, **settings)


def _llama_cpp(
    job: Job, program: OwnProgram, processes: contextlib.ExitStack
) -> Iterator[ModelEngine]:
    shape = program.gguf_shape
    for name, process in llama_cpp_workers(job, shape, model_worker.llama_cpp):
        assert shape is not None
        weights = shape.bytes_read(job.scheme.get("bits", 4) + _SCALE_BITS / 32)
        cached = program.cache_bytes_per_token  # Its cache is float16 too.
        yield ModelEngine(name, processes.enter_context(process), weights, cached)


def _xnnpack(
    job: Job, program: OwnProgram, processes: contextlib.ExitStack
) -> Iterator[ModelEngine]:
    group_size = job.scheme.get("group_size", 32)
    if job.scheme.get("bits", 4) != 4 or group_size in (None, 16):
        raise Unavailable("it is timed only at 4 bits, in groups of 32 or more")
    if (shape := program.shape) is None:
        raise Unavailable("the model is not of the Llama family")
    if any(columns % group_size for _, columns in shape.matrices().values()):
        raise Unavailable(f"it needs groups of {group_size} to divide each row")
    weights = sum(rows * columns for rows, columns in shape.matrices().values())
    cached = 2 * shape.n_layers * shape.n_kv_heads * shape.head_dim  # In float32.
    sizes = weights * (4 + _SCALE_BITS / group_size) / 8, 4 * cached
    path = str(model_files.xnnpack_program(shape, group_size, job.context))
    process = worker(model_worker.xnnpack, path=path, threads=job.threads)
    yield ModelEngine("XNNPACK 8da4w", processes.enter_context(process), *sizes)


def _row(job: Job, engine: ModelEngine, runs: list[dict[str, Any]], bandwidth: float) -> Row:
    first_token = statistics.median(run["prefill_seconds"] for run in runs)
    rate = statistics.median(run["decode_steps"] / run["decode_seconds"] for run in runs)
    cached = engine.cache_bytes_per_token * (job.prompt_tokens + job.new_tokens / 2)
    speed = (engine.weight_bytes_read + cached) * rate
    peak = max(run["peak_rss_bytes"] for run in runs)
    prefill_rate = job.prompt_tokens / first_token
    return Row(engine.name, prefill_rate, rate, first_token, peak, speed, speed / bandwidth, None)


def _profile(run: dict[str, Any]) -> dict[str, list[dict[str, Any]]]:
    profile = {}
    for phase in ("prefill", "decode"):
        ops, total = run[f"{phase}_ops"], run[f"{phase}_seconds"]
        rest = {
            "op": "between ops",
            "calls": 0,
            "seconds": total - sum(it["seconds"] for it in ops),
        }
        profile[phase] = [op | {"share": op["seconds"] / total} for op in [*ops, rest]]
    return profile


def as_table(rows: Sequence[Row]) -> str:
    """Beside each speed is that of the first engine, which is opkiln-run, over it."""
    width, ours = max(len(row.engine) for row in rows), rows[0]
    lines = [
        f"{'engine':{width}}  prefill tok/s  ratio  decode tok/s  ratio  first token  "
        "peak memory   GB/s  bandwidth"
    ]
    lines += [
        f"{row.engine:{width}}  {row.prefill_tps:13.1f}  {ours.prefill_tps / row.prefill_tps:5.2f}"
        f"  {row.decode_tps:12.1f}  {ours.decode_tps / row.decode_tps:5.2f}"
        f"  {row.first_token_seconds * 1e3:8.0f} ms  {row.peak_memory_bytes / 1e6:8.0f} MB"
        f"  {row.bytes_per_second / 1e9:5.1f}  {row.share_of_bandwidth:9.0%}"
        for row in rows
    ]
    for phase, ops in (ours.profile or {}).items():
        lines += ["", f" share        ms   calls  op of {ours.engine}'s {phase}"]
        lines += [
            f"{op['share']:6.1%}  {op['seconds'] * 1e3:8.1f}  {op['calls'] or '':6}  {op['op']}"
            for op in ops
        ]
    return "\n".join(lines)
