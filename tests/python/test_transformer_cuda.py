"""The CUDA kernels of the fused model ops, against the CPU's."""

import random

import pytest
import torch

from opkiln._ops import ops
from support import FLOATS, needs_cuda, relative_error

pytestmark = needs_cuda
each_dtype = pytest.mark.parametrize("dtype", FLOATS)


def on_gpu(arguments, shift=0):
    """With a shift, tensors start that many elements past an aligned address."""

    def move(tensor):
        return tensor.new_empty(tensor.numel() + shift, device="cuda")[shift:].view(tensor.shape)

    return [move(it).copy_(it) if isinstance(it, torch.Tensor) else it for it in arguments]


def assert_close(actual, expected, floor=1e-6):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert relative_error(actual, expected) < max(torch.finfo(actual.dtype).eps, floor)


@each_dtype
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("shape", [(4096,), (3, 2, 576), (5, 37), (2, 20000), (0, 8), (3, 0)])
def test_rms_norm(shape, shift, dtype):
    x, stream = torch.randn(2, *shape).to(dtype)
    gains = torch.randn(shape[-1])
    for arguments in [(x, stream, gains.to(dtype), 1e-5), (x, None, gains, 0.5)]:
        normed, total = ops._rms_norm(*on_gpu(arguments, shift))
        expected = ops._rms_norm(*arguments)
        assert_close(normed, expected[0])
        assert torch.equal(total.cpu(), expected[1])


@each_dtype
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("shape", [(28672,), (3, 2, 74), (70000, 8), (0, 8), (3, 0)])
def test_swiglu(shape, shift, dtype):
    x = (30 * torch.randn(shape)).to(dtype)
    for activation in ("silu", "gelu_tanh"):
        assert_close(ops._swiglu(*on_gpu([x], shift), activation), ops._swiglu(x, activation))


@each_dtype
@pytest.mark.parametrize("stored", FLOATS)
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize(
    ("tokens", "rows", "depth"),
    [
        (1, 1001, 2056),
        (4, 9, 64),
        (5, 130, 72),
        (300, 257, 203),
        (129, 300, 520),
        (0, 8, 8),
        (2, 3, 0),
    ],
)
def test_dense_linear(tokens, rows, depth, shift, stored, dtype):
    x, weight = torch.randn(tokens, depth).to(dtype), torch.randn(rows, depth).to(stored)
    for arguments in [(x, weight, None), (x, weight, torch.randn(rows).half())]:
        assert_close(ops._dense_linear(*on_gpu(arguments, shift)), ops._dense_linear(*arguments))


@each_dtype
def test_glue(dtype):
    x, other = torch.randn(70, 33).to(dtype), torch.randn(70, 5).to(dtype)
    for op, arguments in [
        (ops._take_rows, (x, torch.tensor([[69, 0], [3, 3]]))),
        (ops._take_columns, (x, 4, 21)),
        (ops._concatenate, (x, other)),
        (ops._add, (x, x.flip(0))),
        (ops._scale, (x, 1.7, torch.float32)),
    ]:
        assert torch.equal(op(*on_gpu(arguments)).cpu(), op(*arguments))
    assert not ops._take_rows(*on_gpu((x, torch.tensor([-1, 70])))).any()


@pytest.mark.parametrize("position", [[9], [0]])
def test_take_runs(position):
    arguments = [torch.arange(300) + 3, torch.tensor(position), torch.randperm(300)]
    found, expected = ops._take_runs(*on_gpu(arguments)), ops._take_runs(*arguments)
    assert [it.tolist() for it in found] == [it.tolist() for it in expected]
    arguments[2] = torch.tensor([-1, 300])
    assert ops._take_runs(*on_gpu(arguments))[1].tolist() == [[-1, 0, 1]] * 2


def test_rotary_angles():
    arguments = (torch.zeros(70, dtype=torch.int64), torch.tensor([100_000]), torch.rand(24), 1.5)
    assert_close(ops._rotary_angles(*on_gpu(arguments)), ops._rotary_angles(*arguments))


def attention_arguments(tokens, position, spare, heads, key_heads, size, dtype):
    """What no call has written is NaN."""
    blocks = -(-(position + tokens + spare) // 16)
    keys, values = torch.randn(2, key_heads, 16 * blocks, size).half()
    keys[:, position:] = values[:, position:] = torch.nan
    keys = keys.view(key_heads, blocks, 16, size).transpose(2, 3).contiguous()
    start = torch.tensor([position])
    angles = ops._rotary_angles(torch.arange(tokens), start, torch.rand(size // 2), 1.0)
    qkv = torch.randn(tokens, (heads + 2 * key_heads) * size).to(dtype)
    return [qkv, angles, start, keys, values, heads, 2 * size**-0.5]


@pytest.mark.parametrize("seed", range(100))
def test_attention(seed):
    draw = random.Random(seed)
    tokens = draw.choice([1, 1, 1, 2, 5, 19, 70, 256])
    position, spare = draw.choice([0, 5, 63, 64, 270, 2500, 4700]), draw.choice([0, 0, 1000])
    key_heads, size = draw.choice([1, 2, 8]), draw.choice([16, 48, 64, 80, 128, 128, 256])
    heads = key_heads * draw.choice([1, 3, 4, 7, 8, 12])
    arguments = attention_arguments(
        tokens, position, spare, heads, key_heads, size, draw.choice(FLOATS)
    )
    arguments.append(draw.choice([None, None, 1, 20, 130]))
    if seed % 3 == 0:
        arguments += [torch.rand(size).bfloat16(), torch.rand(size), 1e-6]
    if seed % 6 == 0:
        arguments += [8.0, 2.0, 0.25]  # The scales of queries, keys and values.
    moved = on_gpu(arguments, shift=int(seed % 5 == 0))
    y = ops._attention(*moved)
    assert_close(y, ops._attention(*arguments), floor=1e-3)
    for index in (3, 4):  # The caches.
        torch.testing.assert_close(
            moved[index].cpu(), arguments[index], atol=1e-5, rtol=1e-3, equal_nan=True
        )
    assert torch.equal(ops._attention(*moved), y)


@pytest.mark.parametrize("position", [-1, 207, 2**62])
def test_a_position_past_the_cache_gives_zeros_and_writes_nothing(position):
    arguments = on_gpu(attention_arguments(2, 206, 0, 4, 2, 64, torch.float16))
    arguments[2].fill_(position)
    before = [cache.clone() for cache in arguments[3:5]]
    assert not ops._attention(*arguments).any()
    torch.testing.assert_close(arguments[3:5], before, atol=0, rtol=0, equal_nan=True)
