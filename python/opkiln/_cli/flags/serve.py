from typing import Any

from opkiln._base.limits import MAX_CACHE_TOKENS, MAX_CONTEXT, MAX_SEQUENCES
from opkiln._cli.flags._common import add_scheme_options, count_up_to
from opkiln._cli.flags._text import MODEL_HELP, add_model_options


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser("serve", help="serve a language model with OpenAI's API")
    add = parser.add_argument
    add("model", help=MODEL_HELP)
    add("--host", default="127.0.0.1", help="default: 127.0.0.1; beyond loopback, it needs a key")
    add("--port", type=count_up_to(65535, 0), default=8000, help="default: 8000; 0 for any")
    add("--name", help="the model's name in the API (default: as it is given here)")
    add("--api-key", metavar="KEY", help="default: $OPKILN_API_KEY, which other users can't see")
    add_model_options(parser)

    def add_limit(flag: str, most: int, least: int, default: int | None, meaning: str) -> None:
        text = meaning if default is None else f"{meaning} (default: {default})"
        limits.add_argument(
            flag, type=count_up_to(most, least), default=default, metavar="N", help=text
        )

    limits = parser.add_argument_group("limits")
    add_limit("--max-sequences", MAX_SEQUENCES, 1, None, "answers in a batch (default: 64 or 4)")
    add_limit("--max-queue", 2**16, 0, 256, "answers that may wait beyond those")
    add_limit("--cache-tokens", MAX_CACHE_TOKENS, 2, None, "of all answers (default: by memory)")
    add_limit("--max-new-tokens", MAX_CONTEXT, 1, None, "tokens of an answer, within the context")
    add_limit("--max-body-mb", 1024, 1, 4, "MiB of a request's body")
    add_scheme_options(parser)
