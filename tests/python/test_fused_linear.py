"""Products with their norm and gate folded in, and the pass that makes them."""

import random

import pytest
import torch
from test_cuda import FORMS, HALVES, stored_weight

import opkiln
from opkiln._graph.executor import Executor
from opkiln._graph.folding import fold_products
from opkiln._graph.graph import Value
from opkiln._graph.recorder import record
from opkiln._graph.replay import CudaGraphs
from opkiln._ops import ops
from support import FLOATS, needs_cuda, relative_error

GATES = [(0, "silu"), (1, "silu"), (1, "gelu_tanh")]


def separately(x, gated, activation, _next_codes, *product):
    y = ops.linear(x, *product)
    return ops._swiglu(y, activation) if gated else y


def both_ways(qw, tokens, dtype, gate, draw, activations="float"):
    """Each result of both ops, beside that of the ops that they stand for."""
    x, residual = torch.randn(2, *tokens, qw.in_features, dtype=dtype, device=qw.device) / 8
    gains = torch.randn(qw.in_features, dtype=draw.choice(FLOATS), device=qw.device) / 8
    bias = draw.choice([None, torch.randn(qw.out_features, device=qw.device).half()])
    norm = (x, draw.choice([residual, residual, None]), gains, draw.choice([1e-5, 0.5]))
    other = stored_weight(draw.choice([0, 40]), draw.choice([0, 96]), 3).to(qw.device)
    upcoming = draw.choice([None, qw.codes, other.codes])
    product = (*gate, upcoming, bias, activations, *qw.op_arguments())
    normed, total = ops._rms_norm(*norm)
    found = [ops._fused_linear(x, *product), *ops._norm_fused_linear(*norm, *product)]
    return found, [separately(x, *product), separately(normed, *product), normed, total]


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_cpu_gives_the_bits_of_the_separate_ops(isa, dtype):
    draw, qw = random.Random(0), stored_weight(70, 100)
    for gate, tokens in zip(GATES, [(1,), (2, 20), (3,)], strict=True):
        torch.testing.assert_close(
            *both_ways(qw, tokens, dtype, gate, draw, "int8"), rtol=0, atol=0
        )


def test_gates_need_their_ups():
    weight = stored_weight(7, 32).op_arguments()
    with pytest.raises(RuntimeError, match="out_features must be even if gated, got 7"):
        ops._fused_linear(torch.ones(32), 1, "silu", None, None, "float", *weight)


def check_on_cuda(qw, tokens, dtype, gate, draw, activations="float"):
    found, expected = both_ways(qw, (tokens,), dtype, gate, draw, activations)
    assert torch.equal(found[3], expected[3])
    assert torch.equal(found[2], expected[2]) or qw.in_features > 8192
    # Only the order of the sums differs, so few values round the other way.
    for actual, wanted in zip(found, expected, strict=True):
        errors = list(map(relative_error, actual, wanted))
        assert max(errors) < max(torch.finfo(dtype).eps, 1e-5), (qw, tokens, dtype, gate)


@needs_cuda
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_cuda_takes_every_form(bits, form):
    draw = random.Random(f"{bits} {form}")
    groups = [16, 32, 128, 256] if form == "super" else [16, 32, 64, 96, 128, 384, 4096]
    for tokens in (1, 1, 1, 2, 2, 3):
        n, k = draw.choice([32, 130, 4800]), draw.choice([8, 160, 1000, 1001, 2304, 4640])
        qw = stored_weight(n, k, bits, draw.choice(groups), form).to("cuda")
        for dtype in FLOATS:
            check_on_cuda(qw, tokens, dtype, draw.choice(GATES), draw)


@needs_cuda
@pytest.mark.parametrize(
    ("n", "k"), [(6144, 4096), (28672, 2048), (4096, 14336), (64, 10240), (64, 40000), (70016, 64)]
)
def test_cuda_takes_layers_of_real_models(n, k):
    draw, qw = random.Random(n), stored_weight(n, k).to("cuda")
    for tokens in (1, 2):
        for dtype, gate in zip([*HALVES, torch.bfloat16], GATES, strict=True):
            check_on_cuda(qw, tokens, dtype, gate, draw)
    check_on_cuda(qw, 1, torch.bfloat16, GATES[0], draw, "int8_per_token")


def layers(width, device):
    """Its products have each kind of neighbour."""
    gains = torch.randn(width, device=device)
    square, wide = (
        opkiln.quantize_weight(torch.randn(rows, width) / width**0.5).to(device)
        for rows in (width, 2 * width)
    )

    def run(x, bias):
        normed, residual = ops._rms_norm(x, None, gains, 1e-5)
        unfolded = opkiln.linear(normed, square, bias)  # Its bias is no constant.
        first, second = opkiln.linear(normed, square), opkiln.linear(normed, wide)
        x = opkiln.linear(ops._add(ops._add(first, ops._swiglu(second)), unfolded), square)
        normed, residual = ops._rms_norm(x, residual, gains, 1e-5)
        x = ops._swiglu(opkiln.linear(normed, wide), "gelu_tanh")
        kept = opkiln.linear(ops._rms_norm(x, residual, bias, 1e-5)[0], wide)
        return kept, ops._swiglu(kept)

    return run, record(run, [Value(shape, torch.bfloat16) for shape in [(9, width), (width,)]])


def test_folding_changes_no_result():
    run, graph = layers(64, "cpu")
    folded = fold_products(graph)
    assert [call.op.name for call in folded.calls] == [
        *("_norm_fused_linear", "linear", "_fused_linear", "_add", "_add", "_fused_linear"),
        *("_norm_fused_linear", "_rms_norm", "_fused_linear", "_swiglu"),
    ]
    products = [it.op.bind(it.operands) for it in folded.calls if "fused" in it.op.name]
    assert [it["next_codes"] for it in products] == [*(it["codes"] for it in products[1:]), None]
    inputs = (torch.randn(3, 64).bfloat16(), torch.randn(64).bfloat16())
    found = Executor(folded, torch.device("cpu")).prepare(*inputs)()
    torch.testing.assert_close(found, list(run(*inputs)), rtol=0, atol=0)


@needs_cuda
@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_overlapping_cuda_kernels_give_the_same_bits_on_every_run(tokens):
    device = torch.device("cuda", 0)
    run, graph = layers(2304, device)
    inputs = [torch.randn(shape, device=device).bfloat16() for shape in [(tokens, 2304), (2304,)]]
    replay = CudaGraphs(device).replaying(Executor(graph, device).prepare(*inputs))
    for _ in range(3):
        inputs[0].normal_()
        first = [it.clone() for it in replay()]
        assert max(map(relative_error, first, run(*inputs))) < 2e-2
        assert all(all(map(torch.equal, replay(), first)) for _ in range(20))
