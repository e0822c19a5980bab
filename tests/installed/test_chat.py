"""Apps in C and C++ that generate text with the installed package."""

import json
import re
import shutil

import pytest


@pytest.fixture(scope="module")
def turns(user):
    """Exports chat.pte. Returns what opkiln-run answers in two turns."""
    user.run(f'python "{user.root}/tests/python/chat_support.py" chat.pte')
    printed = user.run("printf 'Hello\\nMore\\n' | opkiln-run chat.pte --chat -n 64 --json")
    return [json.loads(line) for line in printed.rstrip().split("\n")]


def build(user, folder):
    user.run(f'cmake -S {folder} -B {folder}/build -DCMAKE_PREFIX_PATH="{user.packages}"')
    user.run(f"cmake --build {folder}/build")


def printed_by(user, command):
    user.run(f"{command} > printed 2>&1")
    return (user.folder / "printed").read_bytes().decode()


def test_the_c_example_holds_a_conversation(user, turns):
    shutil.copytree(user.root / "examples" / "chat", user.folder / "chat")
    build(user, "chat")
    first, second = turns
    counts = f"{second['cached_tokens']} of {len(second['prompt'])} tokens were cached"
    printed = printed_by(user, "chat/build/chat chat.pte Hello More")
    assert printed == f"{first['text']}\n{second['text']}\n{counts}\n"
    assert second["cached_tokens"] >= len(first["prompt"])
    assert not re.search("torch_cpu|python", user.run("ldd chat/build/chat | cut -d= -f1"))


def test_the_guides_cpp_app(user, turns, guide):
    build(user, "ask")
    assert printed_by(user, "ask/build/ask chat.pte Hello") == turns[0]["text"]
