"""A .pte that changes or is damaged, and the files that opkiln-run writes."""

import io
import os
import shutil
import signal
import stat
import subprocess
import sys

import damage
import numpy as np
import pytest
import torch
from checkpoint_support import DATA
from torch.testing import assert_close

import opkiln
from support import RUNNER, needs_executorch, run_runner, save_npy

pytestmark = needs_executorch


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    torch.manual_seed(0)
    return damage.new_program(tmp_path_factory.mktemp("new"))


@pytest.fixture
def files(new, tmp_path):
    """A program, its input's file and the input."""
    ((path, (x,)),) = new.items()
    return shutil.copy(path, tmp_path / "model.pte"), save_npy(tmp_path / "x.npy", x), x


def test_a_loaded_program_keeps_its_weights_when_the_file_changes(files):
    path, _, x = files
    program, mapped = opkiln.load_program(path), opkiln.load_program(path, mmap=True)
    expected = program(x)
    assert_close(mapped(x), expected, rtol=0, atol=0)
    for contents in (bytes(path.stat().st_size), b""):
        path.write_bytes(contents)
        assert_close(program(x), expected, rtol=0, atol=0)
        with pytest.raises(RuntimeError, match="changed while it was memory-mapped"):
            mapped(x)


def test_damage_kills_neither_runner(new, tmp_path):
    results = list(damage.try_seeds(range(50), tmp_path, damage.frozen_programs() | new))
    assert [result for result in results if not {*result[2:]} <= {0, 1}] == []
    assert {result[3] for result in results} == {0, 1}


def test_any_change_to_the_structure_of_a_new_file_is_refused(files):
    path = files[0]
    whole = path.read_bytes()
    size = int.from_bytes(whole[16:24], "little")
    assert whole.index(b"XH00") < size
    for at in range(0, size, 23):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :])
        with pytest.raises(ValueError, match=r"model\.pte is truncated or damaged"):
            opkiln.load_program(path)


def test_a_failed_check_in_executorch_is_an_error_and_prints_nothing(tmp_path, capfd):
    from executorch.exir import schema
    from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary

    file = deserialize_pte_binary((damage.DATA / "text_v1.pte").read_bytes())
    plan = next(it for it in file.program.execution_plan if it.name == "forward")
    calls = (it.instr_args for it in plan.chains[0].instructions)
    call = next(it for it in calls if plan.operators[it.op_index].name == "aten::select_copy")
    plan.values.append(schema.EValue(schema.String("no tensor")))
    call.args[0] = len(plan.values) - 1
    (tmp_path / "wrong.pte").write_bytes(bytes(serialize_pte_binary(file)))
    program = opkiln.load_program(tmp_path / "wrong.pte")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"wrong\.pte: forward"):
            program(torch.tensor([1]), torch.tensor([0]))
    assert capfd.readouterr().err == ""


def test_loading_prints_nothing(files):
    code = "import opkiln, sys; opkiln.load_program(sys.argv[1])"
    result = subprocess.run([sys.executable, "-c", code, files[0]], capture_output=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize("changes", [True, False])
def test_a_crash_under_a_changed_mapping_is_an_error(changes, tmp_path):
    path = shutil.copyfile(DATA / "text_v1.pte", tmp_path / "model.pte")
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([RUNNER, path], cwd=tmp_path, **pipes) as runner:
        runner.stdin.write(bytes(2**21))  # More than a pipe holds, so it has loaded the program.
        if changes:
            os.truncate(path, 100)
        runner.send_signal(signal.SIGSEGV)
        message = runner.communicate()[1]
    assert runner.returncode == (1 if changes else -signal.SIGSEGV)
    assert (b"changed while it was memory-mapped" in message) == changes


def test_the_runner_spares_what_it_reads(files):
    path, x, _ = files
    folder, before = path.parent, (path.read_bytes(), x.read_bytes())
    (folder / "soft").symlink_to(path.name)
    (folder / "hard").hardlink_to(x)
    for output in (path, x, folder / "soft", folder / "hard", f"{folder}/../{folder.name}/x.npy"):
        result = run_runner(path, x, "-o", output)
        assert (result.returncode, "this run reads it" in result.stderr) == (1, True)
    assert (path.read_bytes(), x.read_bytes()) == before


def test_a_replaced_output_keeps_its_mode_and_its_link(files):
    path, x, tensor = files
    output, link = path.with_name("y.npy"), path.with_name("link")
    output.write_text("old")
    output.chmod(0o640)
    link.symlink_to(output.name)
    assert run_runner(path, x, "-o", link, "--no-mmap").returncode == 0
    assert link.is_symlink() and stat.S_IMODE(output.stat().st_mode) == 0o640
    assert_close([torch.from_numpy(np.load(output))], opkiln.load_program(path)(tensor))
    assert len(list(path.parent.iterdir())) == 4


def test_the_runner_writes_through_a_pipe(files):
    path, x, _ = files
    os.mkfifo(pipe := path.with_name("pipe"))
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert run_runner(path, x, "-o", pipe).returncode == 0
        written = reader.read()
    assert pipe.is_fifo() and np.load(io.BytesIO(written)).shape == (2, 8)
    command = [RUNNER, path, x, "-o", "/dev/stdout"]
    assert subprocess.run(command, capture_output=True).stdout == written
