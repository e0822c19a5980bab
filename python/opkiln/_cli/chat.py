import argparse
import sys
from collections.abc import Iterator

from opkiln._cli._text import Answerer, system_messages
from opkiln._text.codec import MAX_PROMPT_BYTES


def _turns() -> Iterator[str]:
    """The lines of standard input that hold anything."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.buffer.readline(MAX_PROMPT_BYTES + 1)
        if not line:
            return
        if len(line) > MAX_PROMPT_BYTES:
            raise ValueError(f"a line of standard input must be at most {MAX_PROMPT_BYTES} bytes")
        text = line.decode("utf-8-sig", errors="surrogateescape").rstrip("\r\n")
        if text.strip(" \t"):
            yield text


def run(options: argparse.Namespace) -> None:
    answer = Answerer(options)
    if not answer.model.has_chat_template:
        raise ValueError(f"{options.model} has no chat template; use `opkiln generate`")
    if sys.stdin.isatty():
        print("Each line is a message. Ctrl-D ends the conversation.", file=sys.stderr)
    messages = system_messages(options)
    for turn in _turns():
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": answer(messages).text or ""})
