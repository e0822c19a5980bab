"""Programs for a GPU, as a machine without one runs them.

test_cuda_delegate.py runs them on CUDA, and tests/metal in the emulator.
"""

import json
import os
import struct
import subprocess
import sys

import pytest
import torch
from model_support import tiny_model

import opkiln
from opkiln._cli import main
from opkiln._executorch.devices import GPUS
from opkiln._graph.graph import Value
from opkiln._graph.recorder import record
from support import BUILD, LowBitOps, needs_executorch, operators_in, relative_error, run_runner

pytestmark = [needs_executorch, pytest.mark.filterwarnings("ignore:.*but runs on the CPU")]

PROMPT = list(range(3, 40))


@pytest.fixture(scope="module", params=GPUS)
def exported(request, tmp_path_factory):
    """In bfloat16, which an export for CUDA keeps."""
    torch.manual_seed(0)
    model = opkiln.LanguageModel(tiny_model("gemma3").bfloat16())
    model.export(path := tmp_path_factory.mktemp("delegate") / "model.pte", request.param)
    return model, path, GPUS[request.param]


def test_a_language_model_runs_on_the_cpu_and_says_so(exported, monkeypatch):
    model, path, gpu = exported
    if gpu.title == "Metal" and sys.platform == "darwin":
        pytest.skip("it has Metal")
    notice = f"model.pte was exported for {gpu.title}, but runs on the CPU: "
    expected = model.generate(PROMPT, 20, ignore_stop=True).tokens
    if not torch.cuda.is_available():
        with pytest.warns(UserWarning, match=notice):
            loaded = opkiln.LanguageModel(path)
        assert loaded.generate(PROMPT, 20, ignore_stop=True).tokens == expected
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    prompt = ",".join(map(str, PROMPT))
    done = run_runner(path, "--tokens", prompt, "--max-new-tokens", 20, "--ignore-stop", "--json")
    assert json.loads(done.stdout)["tokens"] == expected
    assert notice in done.stderr
    if (app := BUILD / "tests" / "cpp" / "text_app").exists():
        assert (
            notice
            in subprocess.run([app, path, "-"], input=b"", capture_output=True).stderr.decode()
        )


def test_check_lists_what_stays_on_the_cpu(exported, capsys):
    _, path, gpu = exported
    assert main(["check", str(path)]) == 0
    lines = dict(it.split(None, 1) for it in capsys.readouterr().out.splitlines()[:-1])
    assert lines.pop(gpu.delegate) == "ok"
    if gpu.title == "Metal":
        assert lines["opkiln::_attention.out"] == "ok"
        assert lines["opkiln::_one_sequence.out"] == "ok, on the CPU: it has no Metal kernel"
    elif "cuda" in opkiln._ops.registry.find("opkiln::linear").devices:
        assert set(lines.values()) == {"ok"}
    else:
        assert set(lines.values()) == {"ok, on the CPU: this build of opkiln has no CUDA kernels"}


def changed(path, folder, old, new, count=-1):
    without_checksum = path.read_bytes()[:-16]
    (path := folder / "changed.pte").write_bytes(without_checksum.replace(old, new, count))
    return path


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"opkiln::_attention", b"theirs::_attention", "missing operator theirs::_attention.out"),
        (struct.pack("<q", 18) + b"opkiln::_attention", b"\xff" * 26, "truncated or damaged"),
    ],
    ids=["op", "blob"],
)
def test_a_missing_op_and_a_bad_blob_are_named(exported, tmp_path, old, new, message):
    path = changed(exported[1], tmp_path, old, new)
    with pytest.raises(ValueError, match=message):
        opkiln.load_program(path)
    assert message in run_runner(path, "--tokens", "1").stderr


def write_for_cuda(path, function, inputs, state=()):
    from opkiln._executorch.graph_writer import write_graph

    write_graph(record(function, inputs, state), path, {}, "cuda")
    return path


def test_a_missing_weight_is_named_on_cuda(tmp_path):
    x = Value((4,), torch.float32)
    path = write_for_cuda(
        tmp_path / "a.pte", lambda x: torch.ops.opkiln._add(x, torch.ones(4)), [x]
    )
    assert opkiln.load_program(path)(torch.ones(4))[0].tolist() == [2] * 4
    with pytest.raises(ValueError, match="can't be loaded: OpkilnCuda: a weight is missing"):
        opkiln.load_program(changed(path, tmp_path, b"opkiln_", b"theirs_", 1))


def test_out_of_memory_is_named_on_cuda(tmp_path):
    """A petabyte is more than an address space has, whatever the system promises."""
    x, state = Value((4,), torch.float32), [Value((2**38,), torch.float32) for _ in range(1024)]
    path = write_for_cuda(tmp_path / "a.pte", lambda x, *_: torch.ops.opkiln.erfinv(x), [x], state)
    message = f"OpkilnCuda: can't allocate: out of memory, for {2**50} bytes of state"
    with pytest.raises(ValueError, match=message):
        opkiln.load_program(path)
    assert message in run_runner(path).stderr


def test_a_module_for_cuda_takes_any_of_its_sizes(tmp_path):
    model = LowBitOps()
    tokens = {0: torch.export.Dim("tokens", max=9)}
    path = tmp_path / "model.pte"
    opkiln.export(model, model.inputs(2), path, (tokens, tokens), [], device="cuda", check=False)
    assert not operators_in(path)
    program = opkiln.load_program(path)
    for count in (9, 1, 1, 1, 9):
        inputs = model.inputs(count)
        assert max(map(relative_error, program(*inputs), model(*inputs))) < 0.02


def test_a_float32_language_model_gets_16_bit_activations_for_cuda(tmp_path):
    model = opkiln.LanguageModel(tiny_model("llama2"), context=64, activations="float")
    before = model.logits(PROMPT)
    model.export(tmp_path / "model.pte", "cuda")
    assert (
        1e-3
        < relative_error(opkiln.LanguageModel(tmp_path / "model.pte").logits(PROMPT), before)
        < 0.05
    )
    assert model.logits(PROMPT).equal(before)


def test_other_devices_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(ValueError, match="device must be 'cpu', 'cuda' or 'metal', got 'mps'"):
        opkiln.export(torch.nn.ReLU(), torch.ones(2), tmp_path / "model.pte", device="mps")
    with pytest.raises(ValueError, match="must be on the CPU, even with device='cuda'"):
        opkiln.export(torch.nn.ReLU(), torch.ones(2).to("meta"), tmp_path / "a.pte", device="cuda")
    assert not list(tmp_path.iterdir())
