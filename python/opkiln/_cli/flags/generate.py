import argparse
from typing import Any

from opkiln._base.limits import MAX_CONTEXT, MAX_SEED
from opkiln._cli.flags._common import (
    add_device_option,
    add_scheme_options,
    add_threads_option,
    count_up_to,
)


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
