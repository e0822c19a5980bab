"""One engine in a process of its own, so that its memory and threads are its own.

It is run by its path, with its settings as JSON, since importing opkiln would bring in PyTorch. For
each line that it reads, a prompt and a count, it generates and writes a line like opkiln-run's.
"""

import contextlib
import ctypes
import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Takes tokens and the position of the first, and gives the logits after the last.
Step = Callable[[list[int], int], NDArray[np.float32]]
# Takes a prompt and a count. Gives the tokens, and the seconds of prefill and of decode.
Engine = Callable[[list[int], int], tuple[list[int], float, float]]


def llama_cpp(path: str, context: int, threads: int, flash_attention: bool) -> Engine:
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = context
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash_attention)
    state = model and llama.llama_init_from_model(model, settings)
    if not state:
        raise RuntimeError(f"llama.cpp can't load {path}")
    size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def step(tokens: list[int], position: int) -> NDArray[np.float32]:
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(state), False)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama.llama_decode(state, llama.llama_batch_get_one(ids, len(tokens))) != 0:
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(state, -1), (size,))

    return _greedy(step)


def xnnpack(path: str, threads: int) -> Engine:
    import executorch.extension.llm.custom_ops.custom_ops
    import executorch.kernels.quantized  # noqa: F401
    import torch
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    portable_lib._unsafe_reset_threadpool(threads)
    torch.set_num_threads(1)  # So that no idle thread of PyTorch's spins beside XNNPACK's.
    program = Runtime.get().load_program(Path(path))
    method = program.load_method("forward")

    def step(tokens: list[int], position: int, _alive: object = program) -> NDArray[np.float32]:
        inputs = [torch.tensor([tokens]), torch.tensor([position])]
        return method.execute(inputs, clone_outputs=False)[0].numpy().ravel()

    return _greedy(step)


def language_model(source: str, scheme: dict[str, Any], context: int, threads: int) -> Engine:
    import opkiln
    from opkiln._text.language_model import parts_of

    model = opkiln.LanguageModel(_open(source, scheme, threads), context=context)

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        parts_of(model)[1].pool.forget()  # Or the last round's prompt would be cached.
        done = model.generate(prompt, count, ignore_stop=True, repetition_penalty=1)
        return done.tokens, done.prefill_seconds, done.decode_seconds

    return generate


def fused_generate(source: str, scheme: dict[str, Any], context: int, threads: int) -> Engine:
    import opkiln

    model = opkiln.fuse_(_open(source, scheme, threads))
    engine = transformers_engine(model)

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        for scheduler in model.generate._idle:
            scheduler.pool.forget()
        return engine(prompt, count)

    return generate


def transformers_engine(model: Any) -> Engine:
    import torch

    class Clock(list[float]):
        def put(self, _tokens: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None: ...

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        ids, clock = torch.tensor([prompt], device=model.device), Clock()
        start = time.perf_counter()
        text = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            eos_token_id=None,
            repetition_penalty=1.0,
            streamer=clock,
        )
        # The streamer gets the prompt, then each token.
        return text[0, len(prompt) :].tolist(), clock[1] - start, clock[-1] - clock[1]

    return generate


def _open(source: str, scheme: dict[str, Any], threads: int) -> Any:
    import torch

    from opkiln._bench.model_files import open_model

    torch.set_num_threads(threads)
    return open_model(source, scheme)


def peak_resident_bytes() -> int:
    """On Linux, getrusage would count the process that started this one."""
    with contextlib.suppress(OSError, ValueError):
        words = Path("/proc/self/status").read_text().split()
        return int(words[words.index("VmHWM:") + 1]) * 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _greedy(step: Step) -> Engine:
    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        start = time.perf_counter()
        logits = step(prompt, 0)
        tokens = [int(logits.argmax())]
        middle = time.perf_counter()
        for position in range(len(prompt), len(prompt) + count - 1):
            logits = step(tokens[-1:], position)
            tokens.append(int(logits.argmax()))
        end = time.perf_counter()
        if not np.isfinite(logits).all() or logits.min() == logits.max():
            raise RuntimeError("its logits are constant or not finite")
        return tokens, middle - start, end - middle

    return generate


def _facts(tokens: list[int], prefill_seconds: float, decode_seconds: float) -> dict[str, Any]:
    return {
        "tokens": tokens,
        "prefill_seconds": prefill_seconds,
        "decode_seconds": decode_seconds,
        "decode_steps": len(tokens) - 1,
        "peak_rss_bytes": peak_resident_bytes(),
    }


def _serve(engine: str, settings: str) -> None:
    # Libraries print to stdout too, so the answers get a copy of it to themselves.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        engines: dict[str, Callable[..., Engine]] = {
            it.__name__: it for it in (llama_cpp, xnnpack, language_model, fused_generate)
        }
        generate = engines[engine](**json.loads(settings))
        for line in sys.stdin:
            print(json.dumps(_facts(*generate(*json.loads(line)))), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
