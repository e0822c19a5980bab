import argparse
import dataclasses
import functools
import json
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch

from opkiln._checkpoints.tokenizer import find_tokenizer
from opkiln._cli._common import (
    add_device_option,
    add_threads_option,
    apply_threads,
    count_up_to,
    find_device,
)
from opkiln._cli._scheme import add_scheme_options, load_quantized, scheme_of
from opkiln._executorch.threads import set_executorch_threads
from opkiln._models.build import MAX_CONTEXT, build_decoder, context_limit
from opkiln._text.codec import MAX_PROMPT_BYTES, Codec, tokenizer_json
from opkiln._text.constants import stop_tokens
from opkiln._text.generation import Stepper, check_prompt, generate
from opkiln._text.program import TextProgram
from opkiln._text.sampling import MAX_SEED, Sampler
from opkiln._text.template import Template, chat_template, raw_template


@dataclasses.dataclass
class _Job:
    decoder: Stepper
    prompt: list[int]
    stop_tokens: list[int]
    codec: Codec | None


def _token_ids(text: str) -> list[int]:
    ids = [word.strip() for word in text.split(",")]
    if wrong := [word for word in ids if not word.isdecimal()]:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, got {wrong[0]!r}")
    return [int(word) for word in ids]


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser("generate", help="stream a language model's answer")
    add = parser.add_argument
    add("model", help="a Hugging Face id, a folder or a GGUF file; or a .pte, for ExecuTorch")
    # With nargs="?", argparse would take it to be missing as soon as a flag follows the model.
    add("text", metavar="[PROMPT]", help="default: standard input").required = False
    add("-p", "--prompt", help="the same as PROMPT")
    add("--tokens", type=_token_ids, metavar="1,2,3", help="token ids in place of a prompt")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("-n", "--max-new-tokens", type=count_up_to(MAX_CONTEXT), default=256, help="default: 256")
    add("--temperature", type=float, help="default: 0, the likeliest token; with --top-p, 1")
    add("--top-p", type=float, help="draw only from the likeliest tokens that hold this share")
    add("--seed", type=count_up_to(MAX_SEED, least=0), help="default: a random one")
    add("--ignore-stop", action="store_true", help="go on past the model's stop tokens")
    add("--json", action="store_true", help="print one JSON object, with timings, at the end")
    add(
        "--context",
        type=count_up_to(MAX_CONTEXT, least=2),
        help="the most tokens of prompt and answer together (default: the model's limit)",
    )
    add_device_option(parser)
    add_threads_option(parser)
    add_scheme_options(parser)
    parser.set_defaults(run=_run)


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


def _encode(
    prompt: str | list[int], codec: Codec | None, template: Template | None, source: str
) -> list[int]:
    if not isinstance(prompt, str):
        return prompt
    if codec is None or template is None:
        raise ValueError(f"{source} has no tokenizer; give the prompt as --tokens 1,2,3")
    return codec.encode_prompt(prompt, template)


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
    template = (None if options.raw else program.chat_template) or program.raw_template
    ids = _encode(prompt, program.codec, template, options.model)
    _check_ids(ids, program.vocabulary_size)
    return _Job(program, ids, program.stop_tokens, program.codec)


def _from_model(options: argparse.Namespace, prompt: str | list[int]) -> _Job:
    device = find_device(options.device)
    model = load_quantized(options, keep_dtype=device.type == "cuda")
    if device.type == "cuda" and model.dtype == torch.float32:
        model.bfloat16()  # The tensor cores take only 16-bit activations.
    codec = template = None
    if (tokenizer := find_tokenizer(options.model)) is not None:
        codec = Codec(tokenizer_json(tokenizer))
        is_chat = isinstance(prompt, str) and not options.raw
        template = (chat_template(tokenizer) if is_chat else None) or raw_template(tokenizer)
    ids = _encode(prompt, codec, template, options.model)
    _check_ids(ids, model.config.get_text_config(decoder=True).vocab_size)
    limit = min(options.context or MAX_CONTEXT, context_limit(model))
    check_prompt(ids, limit)
    stops = stop_tokens(model, tokenizer)
    # The cache need hold no more than this run can fill.
    decoder = build_decoder(model.to(device), min(limit, len(ids) + options.max_new_tokens))
    return _Job(decoder, ids, stops, codec)


def _run(options: argparse.Namespace) -> None:
    start = time.perf_counter()
    top_p, temperature = options.top_p, options.temperature
    if temperature is None:
        temperature = 0.0 if top_p is None else 1.0
    sampler = Sampler(temperature, 1.0 if top_p is None else top_p, options.seed)
    prompt = _read_prompt(options)
    apply_threads(options)
    job = (_from_program if Path(options.model).suffix == ".pte" else _from_model)(options, prompt)
    load_seconds = time.perf_counter() - start

    result = generate(
        job.decoder,
        job.prompt,
        options.max_new_tokens,
        sampler,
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
