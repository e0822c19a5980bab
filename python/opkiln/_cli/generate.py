import argparse
import dataclasses
import functools
import json
import resource
import sys
import time
from pathlib import Path

import torch

from opkiln._base.limits import MAX_CONTEXT
from opkiln._cli._common import (
    apply_threads,
    find_device,
)
from opkiln._cli._scheme import load_quantized, scheme_of
from opkiln._executorch.threads import set_executorch_threads
from opkiln._models.build import build_decoder, context_limit
from opkiln._text.codec import MAX_PROMPT_BYTES, Codec
from opkiln._text.codecs import codec_of_model
from opkiln._text.constants import stop_tokens
from opkiln._text.generation import Stepper, check_prompt, generate
from opkiln._text.penalties import Penalties
from opkiln._text.program import TextProgram
from opkiln._text.sampling import Sampler, Sampling


@dataclasses.dataclass
class _Job:
    decoder: Stepper
    prompt: list[int]
    stop_tokens: list[int]
    codec: Codec | None


def _read_prompt(options: argparse.Namespace) -> str | list[int]:
    given = [it for it in (options.text, options.prompt, options.tokens) if it is not None]
    if len(given) > 1:
        raise ValueError("give only one of PROMPT, --prompt and --tokens")
    if given:
        return given[0]
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D on a line of its own.", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if not data or len(data) > MAX_PROMPT_BYTES:
        raise ValueError(f"the prompt on standard input must be 1 to {MAX_PROMPT_BYTES} bytes")
    return data.decode(errors="surrogateescape")


def _encode(prompt: str | list[int], codec: Codec | None, options: argparse.Namespace) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    if codec is None:
        raise ValueError(f"{options.model} has no tokenizer; give the prompt as --tokens 1,2,3")
    if options.raw or not codec.has_chat_template:
        return codec.encode_raw(prompt)
    return codec.encode_chat([{"role": "user", "content": prompt}])


def _check_ids(ids: list[int], vocabulary_size: int) -> None:
    if ids and max(ids) >= vocabulary_size:
        raise ValueError(f"token {max(ids)} is outside the vocabulary of {vocabulary_size}")


def _from_program(options: argparse.Namespace, prompt: str | list[int]) -> _Job:
    if scheme_of(options) or options.context or options.device != "cpu":
        raise ValueError(
            f"{options.model} runs on the CPU, with the context and quantization of its export"
        )
    if options.threads:
        set_executorch_threads(options.threads)
    program = TextProgram(options.model)
    ids = _encode(prompt, program.codec, options)
    _check_ids(ids, program.vocabulary_size)
    return _Job(program, ids, program.stop_tokens, program.codec)


def _from_model(options: argparse.Namespace, prompt: str | list[int]) -> _Job:
    device = find_device(options.device)
    model = load_quantized(options, keep_dtype=device.type == "cuda")
    if device.type == "cuda" and model.dtype == torch.float32:
        model.bfloat16()  # The tensor cores take only 16-bit activations.
    codec = codec_of_model(model)
    ids = _encode(prompt, codec, options)
    _check_ids(ids, model.config.get_text_config(decoder=True).vocab_size)
    limit = min(options.context or MAX_CONTEXT, context_limit(model))
    check_prompt(ids, limit)
    stops = stop_tokens(model, codec)
    # The cache need hold no more than this run can fill.
    decoder = build_decoder(model.to(device), min(limit, len(ids) + options.max_new_tokens))
    return _Job(decoder, ids, stops, codec)


def run(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    top_p, temperature = options.top_p, options.temperature
    if temperature is None:
        temperature = 0.0 if top_p is None else 1.0
    sampling = Sampling(temperature, 1.0 if top_p is None else top_p, seed=options.seed)
    prompt = _read_prompt(options)
    apply_threads(options)
    job = (_from_program if Path(options.model).suffix == ".pte" else _from_model)(options, prompt)
    load_seconds = time.perf_counter() - start

    result = generate(
        job.decoder,
        job.prompt,
        options.max_new_tokens,
        Sampler(sampling, Penalties(), job.prompt),
        () if options.ignore_stop else job.stop_tokens,
        job.codec,
        (lambda _: None) if options.json else functools.partial(print, end="", flush=True),
    )
    if options.json:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        peak *= 1 if sys.platform == "darwin" else 1024
        facts = dataclasses.asdict(result) | {"load_seconds": load_seconds, "peak_rss_bytes": peak}
        print(json.dumps(facts))
        return
    print(flush=True)
    if result.stop_reason == "context":
        print(f"stopped at the context limit of {job.decoder.context} tokens", file=sys.stderr)
    print(result.summary(), file=sys.stderr)
