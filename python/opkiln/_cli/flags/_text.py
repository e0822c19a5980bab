"""The flags of the commands that generate."""

import argparse

from opkiln._base.limits import MAX_CONTEXT, MAX_SEED
from opkiln._cli.flags._common import (
    add_adapter_option,
    add_cache_option,
    add_device_option,
    add_scheme_options,
    add_threads_option,
    count_up_to,
)

MODEL_HELP = "a Hugging Face id, a folder or a GGUF file; or a .pte, for ExecuTorch"


def add_model_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--context",
        type=count_up_to(MAX_CONTEXT, least=2),
        help="the most tokens of prompt and answer together (default: the model's limit)",
    )
    add_device_option(parser)
    add_cache_option(parser)
    add_adapter_option(parser)
    add_threads_option(parser)


def add_answer_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--system", metavar="TEXT", help="a system prompt")
    add("-n", "--max-new-tokens", type=count_up_to(MAX_CONTEXT), default=256, help="default: 256")
    add("--stop", action="append", metavar="TEXT", help="end the answer at this; may be repeated")
    add("--ignore-stop", action="store_true", help="go on past the model's stop tokens")
    add("--json", action="store_true", help="print each answer as a JSON object, with timings")
    add_model_options(parser)

    add = parser.add_argument_group("sampling").add_argument
    add("--temperature", type=float, help="default: 0, the likeliest token; with the next three, 1")
    add("--top-p", type=float, help="draw only from the likeliest tokens that hold this share")
    add("--top-k", type=count_up_to(2**31 - 1, least=0), help="draw only from this many")
    add("--min-p", type=float, help="draw only from tokens with this share of the best's chance")
    add("--seed", type=count_up_to(MAX_SEED, least=0), help="default: a random one")
    add("--repetition-penalty", type=float, help="as in transformers (default: the model's)")
    add("--presence-penalty", type=float, help="taken from the logit of each token in the answer")
    add("--frequency-penalty", type=float, help="the same, for each time that it is there")
    add_scheme_options(parser)
