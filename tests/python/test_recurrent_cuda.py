"""The CUDA kernels of Qwen 3.5's, LFM2's and Gemma's own ops, against the CPU's."""

import pytest
import torch
from test_transformer_cuda import assert_close, each_dtype, on_gpu

from opkiln._ops import ops
from support import needs_cuda, relative_error

pytestmark = needs_cuda
SLOTS = 40
# A lone position and its tokens, or each run's slot, position and tokens.
STEPS = {
    "first_token": (0, 1),
    "token": (9, 1),
    "few": (2, 5),
    "prompt": (0, 203),
    "later_prompt": (64, 64),
    "decode": [(slot, slot % 3, 1) for slot in reversed(range(37))],
    "mixed": [(3, 7, 1), (0, 0, 70), (9, 5, 0), (5, 1, 2), (2, 33, 17), (7, 0, 33), (8, 1, 11)],
    "late_prompts": [(slot, 4, 1 if slot < 30 else slot) for slot in range(36)],
}
each_step = pytest.mark.parametrize("step", STEPS)


def position_and_state(step, *shape):
    """Also the tokens. A run at position 0 must not read its state."""
    runs = torch.tensor(step if isinstance(step, list) else [(0, *step)])
    state = torch.randn(SLOTS if isinstance(step, list) else 2, *shape)
    state[runs[runs[:, 1] == 0, 0]] = torch.nan
    return runs if isinstance(step, list) else runs[0, 1:2], state, int(runs[:, 2].sum())


def convolution(step, dtype, form="silu", taps=4, channels=520):
    position, history, tokens = position_and_state(step, taps - 1, channels)
    x = torch.randn(tokens, channels * (3 if form == "gated" else 1) + 4 * (taps % 2)).to(dtype)
    bias = torch.randn(channels) if taps % 2 == 0 else None
    return [x, position, history, torch.randn(taps, channels), bias, form]


def delta(step, dtype, key_heads=1, heads=2, keys=128, values=128):
    position, state, tokens = position_and_state(step, heads, keys, values)
    widths = (2 * key_heads * keys + heads * values, heads * values + 16, 2 * heads + 3)
    # With an offset the keys overlap, as they do after a SiLU.
    inputs = [(torch.randn(tokens, width) + 0.5).to(dtype) for width in widths]
    vectors = (torch.logspace(-3, 2, heads), torch.randn(heads), torch.randn(values))
    return [*inputs, position, state, key_heads, *vectors, 1e-6, 8, 2]


def assert_same_step(op, arguments, state_at, limit, shift=0):
    moved = on_gpu(arguments, shift)
    errors = [relative_error(op(*moved), op(*arguments))]
    errors += map(relative_error, moved[state_at], arguments[state_at])
    assert all(it < limit for it in errors), errors


def delta_limit(dtype):
    return max(2 * torch.finfo(dtype).eps, 1e-5)


@each_dtype
@each_step
@pytest.mark.parametrize("form", ["silu", "gated"])
def test_causal_conv(form, step, dtype):
    limit = max(torch.finfo(dtype).eps, 1e-6)
    for taps, channels, shift in [(4, 520, 0), (3, 64, 0), (2, 64, 1), (8, 131, 0), (5, 8, 0)]:
        arguments = convolution(STEPS[step], dtype, form, taps, channels)
        assert_same_step(ops._causal_conv, arguments, 2, limit, shift)


@each_dtype
@each_step
@pytest.mark.parametrize(
    ("sizes", "shift"),
    [((2, 4, 128, 128), 0), ((1, 1, 128, 128), 1), ((3, 3, 16, 80), 0), ((1, 1, 256, 144), 0)],
)
def test_gated_delta(sizes, shift, step, dtype):
    arguments = delta(STEPS[step], dtype, *sizes)
    assert_same_step(ops._gated_delta, arguments, 4, delta_limit(dtype), shift)


@each_dtype
def test_gated_delta_of_one_token_repeated_for_long(dtype):
    arguments = delta((0, 2000), dtype)
    arguments[0][:, :256] = arguments[0][0, :256].clone()
    assert_same_step(ops._gated_delta, arguments, 4, 2 * delta_limit(dtype))


@each_dtype
def test_a_cut_at_a_chunk_changes_no_bit(dtype):
    *inputs, position, state, settings = (*(it := on_gpu(delta((0, 150), dtype)))[:5], it[5:])
    whole = ops._gated_delta(*inputs, position, state, *settings)
    pieces = zip((0, 64, 96), *(it.tensor_split((64, 96)) for it in inputs), strict=True)
    parts = [ops._gated_delta(*it, position + at, state, *settings) for at, *it in pieces]
    assert torch.equal(torch.cat(parts), whole)


each_op = pytest.mark.parametrize(
    ("op", "make", "state_at"),
    [(ops._causal_conv, convolution, 2), (ops._gated_delta, delta, 4)],
    ids=["conv", "delta"],
)


@each_op
@pytest.mark.parametrize("tokens", [1, 40])
def test_rows_without_a_slot_get_zeros_and_write_nothing(op, make, state_at, tokens):
    arguments = make([(1, 3, tokens)] * 5, torch.bfloat16)
    runs = [(-1, 0, tokens), (1, 3, tokens), (SLOTS, 1, tokens), (2, -1, tokens), (3, 1, -5)]
    for bad in (runs, [*runs, (2**40, 0, 2**40), (4, 1, 9)]):
        moved = on_gpu(arguments)
        moved[state_at - 1] = torch.tensor(bad, device="cuda")
        parts = op(*moved).view(5, tokens, -1).abs().sum((1, 2))
        assert (parts != 0).tolist() == [False, True, False, False, False]
        changed = (moved[state_at].cpu() != arguments[state_at]).flatten(1).any(1)
        assert changed.nonzero().tolist() == [[1]]


@each_op
def test_a_cuda_graph_follows_its_runs(op, make, state_at):
    steps = [[(0, 1, 30), (1, 1, 1), (2, 1, 29)], [(2, 30, 2), (0, 31, 58), (1, 2, 0)]]
    arguments = make(steps[0], torch.float16)
    moved = on_gpu(arguments)
    op(*on_gpu(arguments))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = op(*moved)
    for runs in steps:
        moved[state_at - 1].copy_(arguments[state_at - 1].copy_(torch.tensor(runs)))
        graph.replay()
        assert relative_error(y, op(*arguments)) < delta_limit(y.dtype)


@each_dtype
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    ("tokens", "heads", "size", "rest"),
    [(1, 8, 256, 1024), (70000, 1, 8, 0), (5, 3, 7, 9), (0, 1, 8, 8)],
)
def test_output_gates(tokens, heads, size, rest, shift, dtype):
    projected = (40 * torch.randn(tokens, 2 * heads * size + rest)).to(dtype)
    found = ops._split_gates(*on_gpu([projected], shift), heads, size)
    expected = ops._split_gates(projected, heads, size)
    assert all(map(torch.equal, (it.cpu() for it in found), expected))
    pair = [torch.randn_like(expected[1]), expected[1]]
    assert_close(ops._sigmoid_gate(*on_gpu(pair, shift)), ops._sigmoid_gate(*pair))


@pytest.mark.parametrize("shape", [(3, 70001), (1,), (0, 5)])
def test_soft_cap(shape):
    x = 100 * torch.randn(shape)
    assert_close(ops._soft_cap(x.cuda(), 30.0).cpu(), 30 * torch.tanh(x / 30))
