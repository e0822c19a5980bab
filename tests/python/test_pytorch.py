"""The low-bit ops under PyTorch's own checks, its compiler and its allocator."""

import dataclasses

import pytest
import torch
from torch.testing import assert_close

import opkiln
from support import LowBitOps, heap_in_use, needs_glibc


def test_opcheck(device):
    qw = opkiln.quantize_weight(torch.randn(24, 80), symmetric=False).to(device)
    x = torch.randn(3, 80, device=device, requires_grad=True)
    bias = torch.randn(24, device=device, requires_grad=True)
    nibbles = torch.randint(256, (24, 32), dtype=torch.uint8, device=device)
    for op, arguments in {
        "linear": (x, bias, "int8", *qw._arguments()),
        "embedding": (torch.tensor([[1, 23]], device=device), torch.float16, *qw._arguments()),
        "int4mv": (x.detach()[:, :64], nibbles, 32, torch.randn(2, 24, 2, device=device)),
    }.items():
        results = torch.library.opcheck(getattr(torch.ops.opkiln, op).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


def test_inductor_compiles_one_graph_for_every_size(device):
    model = LowBitOps().to(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.no_grad():
        for tokens, stance in [(5, "default"), (19, "fail_on_recompile")]:
            inputs = [x.to(device) for x in model.inputs(tokens)]
            with torch.compiler.set_stance(stance):
                assert_close(compiled(*inputs), model(*inputs), rtol=0, atol=0)


def test_an_adapter_trains_on_top_of_a_quantized_model():
    frozen = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 8))
    opkiln.quantize_(frozen)
    x, shift = torch.randn(64, 32), torch.zeros(32, requires_grad=True)
    target = frozen(x + 0.5).detach()
    optimizer = torch.optim.Adam([shift], lr=0.05)
    losses = []
    for _ in range(60):
        optimizer.zero_grad()
        loss = (frozen(x + shift) - target).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 20


def test_a_warm_call_allocates_only_its_output_and_scratch():
    qw, x = opkiln.quantize_weight(torch.randn(1024, 1024)), torch.randn(1, 1024)
    opkiln.linear(x, qw, None, "int8")
    with torch.inference_mode(), torch.profiler.profile(profile_memory=True) as profile:
        y = opkiln.linear(x, qw, None, "int8")
    allocated = [max(0, event.self_cpu_memory_usage) for event in profile.events()]
    assert y.nbytes <= sum(allocated) <= y.nbytes + x.nbytes


@needs_glibc
@pytest.mark.parametrize("columns", [32, 31], ids=["right", "refused"])
def test_calls_leak_nothing(columns):
    qw, x = opkiln.quantize_weight(torch.randn(16, 32)), torch.randn(columns, 2).T

    def call(times):
        for _ in range(times):
            try:
                opkiln.linear(x, qw, None, "int8")
            except RuntimeError:
                assert columns != 32

    calls = 50_000 if columns == 32 else 3000
    call(100)
    before = heap_in_use()
    call(calls)
    assert heap_in_use() - before < 8 * calls


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_subclasses_and_modes_see_the_call(mode):
    seen = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    qw, x = opkiln.quantize_weight(torch.randn(16, 32)), torch.randn(2, 32)
    watched = dataclasses.replace(qw, scales=qw.scales.as_subclass(Watched))
    with mode():
        assert type(opkiln.linear(x.as_subclass(Watched), qw)) is Watched
        assert type(opkiln.linear(x, watched)) is Watched
        with Watching():
            opkiln.linear(x, qw)
    assert seen.count(torch.ops.opkiln.linear.default) == 3
