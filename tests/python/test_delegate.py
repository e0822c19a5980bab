"""Programs for Metal, on a machine that has none. tests/metal runs them in the emulator."""

import json
import struct
import sys

import pytest
import torch
from model_support import tiny_model

import opkiln
from opkiln._cli import main
from support import needs_executorch, run_runner

pytestmark = [needs_executorch, pytest.mark.skipif(sys.platform == "darwin", reason="it has Metal")]

NOTICE = "was exported for Metal, but runs on the CPU: this is no Apple system"
PROMPT = list(range(3, 40))


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    model = opkiln.LanguageModel(tiny_model("gemma3"))
    model.export(path := tmp_path_factory.mktemp("delegate") / "model.pte", device="metal")
    return model, path


def test_a_language_model_runs_on_the_cpu_and_says_so(exported):
    model, path = exported
    expected = model.generate(PROMPT, 20, ignore_stop=True).tokens
    with pytest.warns(UserWarning, match=NOTICE):
        assert opkiln.LanguageModel(path).generate(PROMPT, 20, ignore_stop=True).tokens == expected
    prompt = ",".join(map(str, PROMPT))
    done = run_runner(path, "--tokens", prompt, "--max-new-tokens", 20, "--ignore-stop", "--json")
    assert json.loads(done.stdout)["tokens"] == expected
    assert NOTICE in done.stderr


def test_check_lists_what_stays_on_the_cpu(exported, capsys):
    assert main(["check", str(exported[1])]) == 0
    lines = dict(it.split(None, 1) for it in capsys.readouterr().out.splitlines())
    assert lines["OpkilnMetal"] == lines["opkiln::_attention.out"] == "ok"
    assert lines["opkiln::_one_sequence.out"] == "ok, on the CPU: it has no Metal kernel"


@pytest.mark.filterwarnings("ignore:.*exported for Metal")
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"opkiln::_swiglu", b"theirs::_swiglu", "missing operator theirs::_swiglu.out: in Python"),
        (struct.pack("<q", 15) + b"opkiln::_swiglu", b"\xff" * 23, "graph is truncated or damaged"),
    ],
)
def test_a_missing_op_and_a_bad_blob_are_named(exported, tmp_path, old, new, message):
    without_checksum = exported[1].read_bytes()[:-16]
    (path := tmp_path / "changed.pte").write_bytes(without_checksum.replace(old, new))
    with pytest.raises(ValueError, match=message):
        opkiln.load_program(path)


def test_other_devices_are_refused_before_anything_is_written(exported, tmp_path):
    with pytest.raises(ValueError, match="can't run on CUDA"):
        exported[0].export(tmp_path / "model.pte", device="cuda")
    with pytest.raises(ValueError, match="device must be 'cpu' or 'metal', got 'mps'"):
        opkiln.export(torch.nn.ReLU(), torch.ones(2), tmp_path / "model.pte", device="mps")
    assert not list(tmp_path.iterdir())
