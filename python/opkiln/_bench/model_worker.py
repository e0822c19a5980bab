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
# The same for prompts of one length. The tokens are the first one's.
BatchEngine = Callable[[list[list[int]], int], tuple[list[int], float, float]]


def _open_llama_cpp(
    path: str, context: int, threads: int, flash_attention: bool, sequences: int = 1
) -> tuple[Any, Any, int]:
    """The package, a context and the size of the vocabulary."""
    import llama_cpp as llama

    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(path.encode(), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx, settings.n_seq_max = context * sequences, sequences
    settings.n_batch = max(context, sequences)
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = int(flash_attention)
    state = model and llama.llama_init_from_model(model, settings)
    if not state:
        raise RuntimeError(f"llama.cpp can't load {path}")
    return llama, state, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))


def llama_cpp(**settings: Any) -> Engine:
    llama, state, size = _open_llama_cpp(**settings)

    def step(tokens: list[int], position: int) -> NDArray[np.float32]:
        if position == 0:
            llama.llama_memory_clear(llama.llama_get_memory(state), False)
        ids = (ctypes.c_int32 * len(tokens))(*tokens)
        if llama.llama_decode(state, llama.llama_batch_get_one(ids, len(tokens))) != 0:
            raise RuntimeError("llama_decode failed")
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(state, -1), (size,))

    return _greedy(step)


def llama_cpp_batch(**settings: Any) -> BatchEngine:
    """The calls that llama-batched-bench makes."""
    llama, state, size = _open_llama_cpp(**settings)
    batch = llama.llama_batch_init(max(settings["context"], settings["sequences"]), 0, 1)

    def step(texts: dict[int, list[int]], position: int) -> list[int]:
        ends, at = [], 0
        for sequence, tokens in texts.items():
            for offset, token in enumerate(tokens):
                batch.token[at], batch.pos[at] = token, position + offset
                batch.n_seq_id[at], batch.seq_id[at][0] = 1, sequence
                batch.logits[at] = offset == len(tokens) - 1
                at += 1
            ends.append(at - 1)
        batch.n_tokens = at
        if llama.llama_decode(state, batch) != 0:
            raise RuntimeError("llama_decode failed")
        rows = (llama.llama_get_logits_ith(state, end) for end in ends)
        return [int(np.ctypeslib.as_array(row, (size,)).argmax()) for row in rows]

    def generate(prompts: list[list[int]], count: int) -> tuple[list[int], float, float]:
        llama.llama_memory_clear(llama.llama_get_memory(state), False)
        start = time.perf_counter()
        made = [[step({at: prompt}, 0)[0] for at, prompt in enumerate(prompts)]]
        middle = time.perf_counter()
        for position in range(len(prompts[0]), len(prompts[0]) + count - 1):
            made.append(step({at: [token] for at, token in enumerate(made[-1])}, position))
        return [tokens[0] for tokens in made], middle - start, time.perf_counter() - middle

    return generate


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

    return lone_engine(opkiln.LanguageModel(_open(source, scheme, threads), context=context))


def lone_engine(model: Any) -> Engine:
    from opkiln._text.language_model import parts_of

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        parts_of(model)[1].pool.forget()  # Or the last round's prompt would be cached.
        done = model.generate(prompt, count, ignore_stop=True, repetition_penalty=1)
        return done.tokens, done.prefill_seconds, done.decode_seconds

    return generate


def language_model_batch(
    source: str, scheme: dict[str, Any], context: int, threads: int, sequences: int, device: str
) -> BatchEngine:
    import opkiln
    from opkiln._base.limits import MAX_CACHE_TOKENS

    limits: dict[str, Any] = {"max_sequences": sequences, "cache_tokens": MAX_CACHE_TOKENS}
    model = _open(source, scheme, threads, device)
    return batch_engine(opkiln.LanguageModel(model, device, context, **limits))


def batch_engine(opened: Any) -> BatchEngine:
    """``generate_batch``, but no answer goes on until all prompts are in, so each part is timed."""
    from opkiln._text.answer import Answer
    from opkiln._text.generation import Generation, Request
    from opkiln._text.language_model import parts_of

    model, scheduler = parts_of(opened)

    def generate(prompts: list[list[int]], count: int) -> tuple[list[int], float, float]:
        scheduler.pool.forget()
        request = Request(model, count, repetition_penalty=1, ignore_stop=True)
        answers = [Answer(request, Generation(prompt)) for prompt in prompts]

        def have_begun() -> bool:
            for answer in answers:
                answer.is_paused = bool(answer.result.tokens)
            return all(answer.is_paused or answer.is_done for answer in answers)

        start = time.perf_counter()
        with scheduler.serving(answers):
            scheduler.pool.runs_ahead = False  # Or each answer would get two tokens.
            scheduler.wait(have_begun)
            scheduler.pool.runs_ahead = model.decoder.runs_ahead
            middle = time.perf_counter()
            for answer in answers:
                answer.is_paused = False
            scheduler.wait(lambda: all(answer.is_done for answer in answers))
        end = time.perf_counter()
        if error := next((answer.error for answer in answers if answer.error), None):
            raise error
        return answers[0].result.tokens, middle - start, end - middle

    return generate


def fused_generate(source: str, scheme: dict[str, Any], context: int, threads: int) -> Engine:
    import opkiln

    return transformers_engine(opkiln.fuse_(_open(source, scheme, threads)))


def transformers_engine(model: Any) -> Engine:
    """For any model. After ``fuse_``, it first forgets the last prompt."""
    import torch

    class Clock(list[float]):
        def put(self, _tokens: object) -> None:
            self.append(time.perf_counter())

        def end(self) -> None: ...

    def generate(prompt: list[int], count: int) -> tuple[list[int], float, float]:
        for scheduler in getattr(model.generate, "_idle", ()):
            scheduler.pool.forget()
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


def _open(source: str, scheme: dict[str, Any], threads: int, device: str = "cpu") -> Any:
    import torch

    from opkiln._bench.model_files import open_model

    torch.set_num_threads(threads)
    return open_model(source, scheme, device)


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
        generate = globals()[engine](**json.loads(settings))
        for line in sys.stdin:
            print(json.dumps(_facts(*generate(*json.loads(line)))), file=answers, flush=True)


if __name__ == "__main__":
    _serve(*sys.argv[1:])
