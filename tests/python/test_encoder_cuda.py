"""The CUDA kernels of the ops that export puts in an encoder, against the CPU's and PyTorch's."""

import random

import pytest
import torch
import torch.nn.functional as F
from test_transformer_cuda import assert_close, each_dtype, on_gpu

from opkiln._ops import ops
from support import FLOATS, needs_cuda, relative_error

pytestmark = needs_cuda


def any_mask(draw, *shape):
    """The first keys are hidden, as left padding is. At times that is every key."""
    shape = [draw.choice([size, 1]) for size in shape[:3]] + [shape[3]]
    hidden = torch.rand(shape) < 0.25
    hidden[..., : draw.randint(0, shape[3])] = True
    dtype = draw.choice([torch.bool, *FLOATS])
    if dtype == torch.bool:
        return ~hidden
    return torch.randn(shape).to(dtype).masked_fill(hidden, -torch.inf)


@each_dtype
@pytest.mark.parametrize("seed", range(48))
def test_sdpa(seed, dtype):
    draw = random.Random(seed)
    batches, key_heads, group = (draw.randint(1, 3) for _ in range(3))
    heads, causal, is_ragged = key_heads * group, seed % 3 == 0, seed % 4 == 0
    queries, keys = draw.choice([1, 17, 64, 130, 450]), draw.choice([1, 33, 128, 197, 700])
    sizes = [5, 26, 67, 131] if is_ragged else [16, 32, 64, 72, 128, 264]
    size, value_size = draw.choice(sizes), draw.choice(sizes)
    starts = [draw.randint(0, 2) * (1 if is_ragged else 8) for _ in range(3)]
    shapes = [(batches, queries, starts[0] + heads * size)]
    for start, width in zip(starts[1:], (size, value_size), strict=True):
        by_head, by_token = (key_heads, keys, start + width), (keys, start + key_heads * width)
        shapes.append((batches, *(by_head if seed % 5 < 2 else by_token)))
    arguments = [torch.randn(shape).to(dtype) for shape in shapes]
    arguments.append(any_mask(draw, batches, heads, queries, keys) if seed % 7 < 4 else None)
    arguments += [heads, key_heads, size, value_size, 2 / size**0.5, causal, *starts, False]
    assert_close(ops._sdpa(*on_gpu(arguments, int(seed % 8 == 1))), ops._sdpa(*arguments), 5e-6)


def sdpa(query, key, value, mask, heads, nan_if_masked=False):
    size = query.shape[-1] // heads
    settings = (heads, heads, size, size, size**-0.5, False, 0, 0, 0, nan_if_masked)
    return ops._sdpa(query, key, value, mask, *settings)


@each_dtype
@pytest.mark.parametrize("kind", [torch.bool, *FLOATS])
def test_sdpa_with_a_mask_of_padding(kind, dtype):
    hidden = (torch.arange(200) == torch.tensor([[-1], [31], [64], [127], [199]]))[:, None, None]
    mask = ~hidden if kind == torch.bool else hidden.to(kind) * torch.finfo(kind).min
    inputs = [*(torch.randn(5, length, 128).to(dtype) for length in (9, 200, 200)), mask]
    assert_close(sdpa(*on_gpu(inputs), 2), sdpa(*inputs, 2), 5e-6)


@pytest.mark.parametrize("batches", [1, 40])
def test_sdpa_keeps_the_precision_of_float32_over_long_rows(batches):
    inputs = torch.randn(3, batches, 1500, 2 * 64, device="cuda") + 1
    split = (it[-1].double().view(1500, 2, 64).transpose(0, 1) for it in inputs)
    expected = F.scaled_dot_product_attention(*split).transpose(0, 1).flatten(1)
    assert relative_error(sdpa(*inputs, None, 2)[-1], expected) < 2e-6


@each_dtype
@pytest.mark.parametrize("keys", [0, 9, 900])
@pytest.mark.parametrize("nan_if_masked", [False, True])
def test_sdpa_of_queries_that_see_no_key(nan_if_masked, keys, dtype):
    """The lowest float hides no key, but swallows its score."""
    inputs = [torch.randn(1, length, 32).to(dtype) for length in (3, keys, keys)]
    mask = torch.tensor([-torch.inf, torch.finfo(torch.float32).min, 0])
    inputs.append(mask[:, None].repeat(1, 1, 1, keys))
    found, expected = (sdpa(*it, 2, nan_if_masked).cpu() for it in (on_gpu(inputs), inputs))
    assert torch.equal(found.isnan(), expected.isnan())
    assert_close(found.nan_to_num(), expected.nan_to_num(), 5e-6)


@each_dtype
@pytest.mark.parametrize("shift", [0, 1])
@pytest.mark.parametrize("shape", [(384,), (3, 70, 768), (5, 37), (2, 20000), (0, 8), (3, 0)])
def test_layer_norm(shape, shift, dtype):
    x, stream = (torch.randn(2, *shape) + 3).to(dtype)
    gains, offsets = torch.randn(2, shape[-1]).to(dtype)
    for arguments in [(x, stream, gains, offsets, 1e-5), (x, None, None, None, 0.5)]:
        normed, total = ops._layer_norm(*on_gpu(arguments, shift))
        expected = ops._layer_norm(*arguments)
        assert_close(normed, expected[0], 2e-6)
        assert torch.equal(total.cpu(), expected[1])
