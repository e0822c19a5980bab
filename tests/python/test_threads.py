"""The default number of threads, in a mock container. tests/cpp/cpus_test.cpp has the rules."""

import os
import sys

import pytest
import torch

import opkiln
from opkiln._cli import main
from support import needs_executorch, run_python, run_runner, save_npy

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's cgroups")


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Half a CPU."""
    for name, text in {
        "proc/self/cgroup": "0::/app",
        "proc/self/mountinfo": "30 22 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
        "sys/fs/cgroup/app/cpu.max": "50000 100000",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setenv("OPKILN_FSROOT", str(tmp_path))
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    path = tmp_path_factory.mktemp("threads") / "layer.pte"
    opkiln.export(torch.nn.Linear(8, 8), (torch.randn(2, 8),), path)
    return path


@pytest.mark.parametrize(("chosen", "threads"), [("", 1), ("3", 3)])
def test_commands_obey_the_quota_unless_told(container, monkeypatch, capsys, chosen, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", chosen)
    main(["info"])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert f"cpus allowed: {len(os.sched_getaffinity(0))}, quota: 0.5" in lines
    assert f"threads {threads}" in lines


@needs_executorch
def test_the_runner_obeys_the_quota_unless_told(container, program, tmp_path):
    x = save_npy(tmp_path / "x.npy", torch.randn(2, 8))
    assert ", 1 threads" in run_runner(program, x).stdout
    assert ", 3 threads" in run_runner(program, x, "--threads", 3).stdout


@needs_executorch
@pytest.mark.parametrize(("chosen", "threads"), [(0, 1), (3, 3)])
def test_load_program_fits_only_a_pool_that_it_starts(container, program, chosen, threads):
    code = """
        import sys, torch, opkiln
        from executorch.extension.pybindings import portable_lib

        torch.set_num_threads(5)
        if chosen := int(sys.argv[2]):
            portable_lib._unsafe_reset_threadpool(chosen)
        opkiln.load_program(sys.argv[1])(torch.randn(2, 8))
        print(portable_lib._threadpool_get_thread_count(), torch.get_num_threads())
    """
    assert run_python(code, program, chosen).split() == [str(threads), "5"]
