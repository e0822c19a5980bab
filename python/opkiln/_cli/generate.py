import argparse
import sys

from opkiln._cli._text import Answerer, system_messages
from opkiln._text.codec import MAX_PROMPT_BYTES


def _read_prompt(options: argparse.Namespace) -> str | list[int]:
    given = [it for it in (options.text, options.prompt, options.tokens) if it is not None]
    if len(given) > 1:
        raise ValueError("give only one of PROMPT, --prompt and --tokens")
    if options.system is not None and (options.raw or options.special or options.tokens):
        raise ValueError("--system needs the chat template, so not --raw, --special or --tokens")
    if given:
        return given[0]
    if sys.stdin.isatty():
        print("Type the prompt, then Ctrl-D on a line of its own.", file=sys.stderr)
    data = sys.stdin.buffer.read(MAX_PROMPT_BYTES + 1)
    if not data or len(data) > MAX_PROMPT_BYTES:
        raise ValueError(f"the prompt on standard input must be 1 to {MAX_PROMPT_BYTES} bytes")
    return data.decode("utf-8-sig", errors="surrogateescape")


def run(options: argparse.Namespace) -> None:
    prompt = _read_prompt(options)
    answer = Answerer(options)
    if isinstance(prompt, str):
        messages = [*system_messages(options), {"role": "user", "content": prompt}]
        prompt = answer.model.encode(messages, options.raw, options.special)
    answer(prompt)
