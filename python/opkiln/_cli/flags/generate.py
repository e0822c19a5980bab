import argparse
from typing import Any

from opkiln._cli.flags._text import MODEL_HELP, add_answer_options


def _token_ids(text: str) -> list[int]:
    ids = [word.strip() for word in text.split(",")]
    if wrong := [word for word in ids if not word.isdecimal()]:
        raise argparse.ArgumentTypeError(f"expected ids such as 1,2,3, got {wrong[0]!r}")
    return [int(word) for word in ids]


def add_parser(subcommands: Any) -> None:
    parser = subcommands.add_parser("generate", help="stream a language model's answer")
    add = parser.add_argument
    add("model", help=MODEL_HELP)
    # With nargs="?", argparse would take it to be missing as soon as a flag follows the model.
    add("text", metavar="[PROMPT]", help="default: standard input").required = False
    add("-p", "--prompt", help="the same as PROMPT")
    add("--tokens", type=_token_ids, metavar="1,2,3", help="token ids in place of a prompt")
    add("--raw", action="store_true", help="continue the text, with no chat template")
    add("--special", action="store_true", help="the same, and read the control tokens in the text")
    add_answer_options(parser)
