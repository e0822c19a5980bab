"""Times a language model on many sequences at once, in opkiln and in llama.cpp."""

import contextlib
import dataclasses
import random
import statistics
import sys
from collections.abc import Sequence
from typing import Any

from tqdm.auto import tqdm

from opkiln._bench import model_files, model_worker
from opkiln._bench.model import Job, Unavailable, llama_cpp_workers
from opkiln._bench.model_engines import worker
from opkiln._bench.random_gguf import GgufShape

_WARM_UP_TOKENS = 2


@dataclasses.dataclass(frozen=True)
class Row:
    """The speeds are those of all sequences together."""

    engine: str
    batch: int
    prefill_tps: float
    decode_tps: float


def measure(job: Job, batches: Sequence[int], peers: Sequence[str], rounds: int) -> list[Row]:
    config = model_files.open_config(job.source, job.scheme)
    tokens, chance = range(config.get_text_config().vocab_size), random.Random(0)
    prompts = [chance.choices(tokens, k=job.prompt_tokens) for _ in range(max(batches))]
    settings = {"source": job.source, "scheme": job.scheme, "context": job.context}
    settings |= {"threads": job.threads, "device": job.device}
    own = worker(model_worker.language_model_batch, sequences=len(prompts), **settings)
    workers: dict[str, Any] = {"opkiln": own}
    try:
        if "llama.cpp" in peers:
            shape, engine = GgufShape.of(config), model_worker.llama_cpp_batch
            workers |= llama_cpp_workers(job, shape, engine, sequences=len(prompts))
    except (ImportError, Unavailable) as error:
        print(f"llama.cpp is left out: {error}", file=sys.stderr)

    runs: dict[tuple[str, int], list[dict[str, Any]]] = {
        (name, batch): [] for batch in batches for name in workers
    }
    with contextlib.ExitStack() as processes:
        engines = {name: processes.enter_context(it) for name, it in workers.items()}
        for generate in engines.values():
            generate([prompt[:_WARM_UP_TOKENS] for prompt in prompts], 2)
        for _ in tqdm(range(rounds), "Timing", leave=False, disable=None):
            for (name, batch), results in runs.items():
                results.append(engines[name](prompts[:batch], job.new_tokens))
    return [_row(job, *key, results) for key, results in runs.items()]


def _row(job: Job, engine: str, batch: int, runs: list[dict[str, Any]]) -> Row:
    prefill = statistics.median(job.prompt_tokens / run["prefill_seconds"] for run in runs)
    decode = statistics.median(run["decode_steps"] / run["decode_seconds"] for run in runs)
    return Row(engine, batch, batch * prefill, batch * decode)


def as_table(rows: Sequence[Row]) -> str:
    """Beside each speed is opkiln's over it."""
    width = max(len(row.engine) for row in rows)
    lines = [f"{'engine':{width}}  batch  prefill tok/s  ratio  decode tok/s  ratio"]
    for row in rows:
        ours = next(it for it in rows if it.batch == row.batch)
        lines.append(
            f"{row.engine:{width}}  {row.batch:5}"
            f"  {row.prefill_tps:13.1f}  {ours.prefill_tps / row.prefill_tps:5.2f}"
            f"  {row.decode_tps:12.1f}  {ours.decode_tps / row.decode_tps:5.2f}"
        )
    return "\n".join(lines)
