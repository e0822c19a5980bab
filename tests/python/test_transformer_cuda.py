"""The CUDA kernels of the fused model ops, against the CPU's."""

import itertools
import random

import pytest
import torch

import opkiln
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
        (13, 13000, 72),
        (30, 20, 2056),
        (50, 300, 328),
        (300, 257, 203),
        (129, 300, 520),
        (20, 3, 0),
        (0, 8, 8),
        (2, 3, 0),
    ],
)
def test_dense_linear(tokens, rows, depth, shift, stored, dtype):
    x, weight = torch.randn(tokens, depth).to(dtype), torch.randn(rows, depth).to(stored)
    for arguments in [(x, weight, None), (x, weight, torch.randn(rows).half())]:
        assert_close(ops._dense_linear(*on_gpu(arguments, shift)), ops._dense_linear(*arguments))


@each_dtype
@pytest.mark.parametrize(("tokens", "rows"), [(1, 37), (300, 264), (0, 8)])
def test_linear_activation(tokens, rows, dtype):
    weight = opkiln.quantize_weight(torch.randn(rows, 96) / 2).op_arguments()
    x, *product = on_gpu([torch.randn(tokens, 96).to(dtype), torch.randn(rows), "float", *weight])
    y = ops.linear(x, *product).cpu().double()
    for function, expected in {
        "relu": y.relu(),
        "gelu": torch.nn.functional.gelu(y),
        "gelu_tanh": torch.nn.functional.gelu(y, approximate="tanh"),
        "quick_gelu": y * torch.sigmoid(1.702 * y),
        "silu": y * torch.sigmoid(y),
    }.items():
        found = ops._linear_activation(x, function, *product)
        torch.testing.assert_close(found.cpu(), expected.to(dtype))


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


@pytest.mark.parametrize("position", [[9], [[2, 7, 1], [5, 0, 0], [0, 40, 299]]])
def test_take_runs(position):
    arguments = [torch.arange(300) + 3, torch.tensor(position), torch.randperm(300)]
    found, expected = ops._take_runs(*on_gpu(arguments)), ops._take_runs(*arguments)
    assert [it.tolist() for it in found] == [it.tolist() for it in expected]
    arguments[2] = torch.tensor([-1, 300])
    assert ops._take_runs(*on_gpu(arguments))[1].tolist() == [[-1, 0, 1]] * 2


@pytest.mark.parametrize(
    "position",
    [[100_000], [[2, 7, 1], [0, 0, 0], [1, 900, 69]], [[i, 3 * i, 1] for i in range(70)]],
)
def test_rotary_angles(position):
    arguments = (torch.zeros(70, dtype=torch.int64), torch.tensor(position), torch.rand(100), 1.5)
    assert_close(ops._rotary_angles(*on_gpu(arguments)), ops._rotary_angles(*arguments))


def attention_arguments(draw, runs, key_heads, group, size, *, paged, int8=False, **options):
    """For runs of (position, tokens). What no call has written is NaN, and pages lie anywhere."""
    width = -(-max(sum(run) for run in runs) // 128) + draw.choice([0, 0, 8, 70])
    slots = draw.sample(range(len(runs)), len(runs))
    counts = [-(-sum(run) // 128) for run in runs]
    free = draw.sample(range(sum(counts)), sum(counts)) if paged else list(range(width))
    is_written = torch.zeros(len(free), 128, dtype=torch.bool)
    pages = torch.full((len(runs), width), -1, dtype=torch.int32)
    for slot, count, (position, tokens) in zip(slots, counts, runs, strict=True):
        first = max(position - (options.get("window") or 2**31) + 1, 0) * paged
        end = position + tokens * options.get("only_reads", False)
        for index in range(first // 128, count):
            pages[slot, index] = page = free.pop(0)
            is_written[page, : max(end - 128 * index, 0)] = True
    is_written = is_written.flatten()[: None if paged else -(-sum(runs[0]) // 16) * 16 + 80]

    shape = (2, key_heads, len(is_written))
    if int8:
        keys, values = torch.randint(-127, 128, (*shape, size), dtype=torch.int8)
        scales = (0.01 + torch.rand(shape) / 100).masked_fill_(~is_written, torch.nan)
        values = torch.cat([values, scales[1, ..., None].view(torch.int8)], -1)
    else:
        keys, values = (
            torch.randn(*shape, size).half().masked_fill_(~is_written[:, None], torch.nan)
        )
    keys = keys.view(key_heads, -1, 16, size).transpose(2, 3).contiguous()
    if int8:
        keys = torch.cat([keys, scales[0].view(torch.int8).view(key_heads, -1, 4, 16)], 2)

    listed = [[slot, *run] for slot, run in zip(slots, runs, strict=True)]
    position = torch.tensor(listed if paged else runs[0][:1])
    tokens, heads = sum(run[1] for run in runs), key_heads * group
    pairs = draw.choice([size // 2, size // 2, size // 8, 0])
    columns = (heads + (0 if options.get("only_reads") else 2 * key_heads)) * size
    return {
        "qkv": torch.randn(tokens, columns).to(draw.choice(FLOATS)),
        "angles": ops._rotary_angles(torch.arange(tokens), position, torch.rand(pairs), 1.0),
        "position": position,
        "key_cache": keys,
        "value_cache": values,
        "heads": heads,
        "scale": 2 * size**-0.5,
        "pages": pages if paged else None,
        **options,
    }


def random_attention(draw, runs, paged):
    key_heads, group = draw.choice([1, 2, 3]), draw.choice([1, 3, 4, 7, 8, 12])
    size = draw.choice([16, 48, 64, 80, 128, 128, 128, 256, 272, 512])
    forms = [
        {"window": draw.choice([1, 20, 130, 1000])},
        {"query_norm": torch.rand(size).bfloat16(), "key_norm": torch.rand(size), "eps": 1e-6},
        {"query_scale": 8.0, "key_scale": 2.0, "value_scale": 0.25},
        {"sinks": 4 * torch.randn(key_heads * group)},
        {"soft_cap": draw.choice([0.5, 50.0])},
        {"norms_values": True},
        {"only_reads": True},
        {"query_growth": 0.1, "growth_period": 100},
        {"int8": True},
    ]
    options = {name: it for form in forms if draw.random() < 0.25 for name, it in form.items()}
    return attention_arguments(draw, runs, key_heads, group, size, paged=paged, **options)


def named_on_gpu(arguments, shift=0):
    return dict(zip(arguments, on_gpu(arguments.values(), shift), strict=True))


def cached(arguments):
    """The keys and values, as float32."""
    keys, values = arguments["key_cache"].cpu(), arguments["value_cache"].cpu()
    if keys.dtype == torch.float16:
        return keys.float(), values.float()
    key_scales = keys[:, :, -4:].clone().flatten(2).view(torch.float32)[:, :, None]
    value_scales = values[..., -4:].clone().view(torch.float32)
    return keys[:, :, :-4] * key_scales, values[..., :-4] * value_scales


def assert_attention_matches(arguments, moved):
    y, expected = ops._attention(**moved), ops._attention(**arguments)
    # A tie may round to another code.
    is_int8 = arguments["key_cache"].dtype == torch.int8
    assert_close(y, expected, floor=2e-3 if is_int8 else 1e-3)
    for found, wanted in zip(cached(moved), cached(arguments), strict=True):
        is_close = torch.isclose(found, wanted, atol=1e-5, rtol=1e-3, equal_nan=True)
        assert (~is_close).sum() <= is_int8 * (1 + len(y))
    assert torch.equal(ops._attention(**moved), y)


@pytest.mark.parametrize("seed", range(100))
def test_attention_of_one_sequence(seed):
    draw = random.Random(seed)
    tokens = draw.choice([1, 1, 1, 1, 2, 4, 5, 19, 70, 256])
    position = draw.choice([0, 5, 63, 64, 127, 128, 270, 2500, 4700])
    arguments = random_attention(draw, [(position, tokens)], paged=seed % 2 == 0)
    assert_attention_matches(arguments, named_on_gpu(arguments, shift=int(seed % 7 == 0)))


@pytest.mark.parametrize("seed", range(60))
def test_attention_of_a_batch(seed):
    draw = random.Random(seed)
    lengths = draw.choice([[1], [1], [1, 1, 1, 2, 40], [0, 0, 0, 1, 6], [3, 33]])
    count = draw.choice([2, 3, 9, 9, 35])
    runs = [(draw.randrange(4000 // count), draw.choice(lengths)) for _ in range(count - 1)]
    arguments = random_attention(draw, [*runs, (draw.choice([0, 700]), 1)], paged=True)
    assert_attention_matches(arguments, named_on_gpu(arguments, shift=int(seed % 7 == 0)))


@pytest.mark.parametrize("runs", [[(40_000, 1)], [(9000, 1)] + [(5, 1)] * 33, [(7, 9), (9000, 1)]])
def test_attention_to_a_long_text(runs):
    arguments = attention_arguments(random.Random(0), runs, 8 if runs[2:] else 1, 4, 64, paged=True)
    assert_attention_matches(arguments, named_on_gpu(arguments))


@pytest.mark.parametrize("size", [128, 512])
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "unused", [(-1, 0, 1), (3, 0, 1), (1, -1, 1), (1, 2**62, 1), (1, 2**31 - 1, 1), (1, 0, 2**62)]
)
def test_a_bad_run_gives_zeros_and_writes_nothing(unused, tokens, size):
    runs = [(300, 1), (140, tokens)]
    arguments = attention_arguments(random.Random(0), runs, 2, 4, size, paged=True)
    padded = named_on_gpu(arguments)
    for name in ("qkv", "angles"):  # The second row is in no run.
        padded[name] = torch.cat([padded[name], padded[name][:2]])
    more = torch.tensor([unused, (0, 0, 0)], device="cuda")
    padded["position"] = torch.cat([padded["position"], more])
    y = ops._attention(**padded)
    assert not y[-2:].any()
    assert_close(y[:-2], ops._attention(**arguments), floor=1e-3)
    torch.testing.assert_close(
        cached(padded), cached(arguments), atol=1e-5, rtol=1e-3, equal_nan=True
    )


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("page", [-1, 3, 2**31 - 1])
def test_a_page_outside_the_cache_reads_as_zeros_and_is_not_written(page, tokens):
    arguments = attention_arguments(random.Random(0), [(300, tokens)], 2, 4, 64, paged=True)
    moved, lost = named_on_gpu(arguments), int(arguments["pages"][0, 1])
    moved["pages"][0, 1] = page
    for name in ("key_cache", "value_cache"):
        arguments[name].view(2, 3, -1)[:, lost] = 0
    assert_close(ops._attention(**moved), ops._attention(**arguments), floor=1e-3)
    before = cached(moved)
    moved["qkv"] += 1
    moved["pages"].fill_(page)
    assert ops._attention(**moved).isfinite().all()
    torch.testing.assert_close(cached(moved), before, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("tokens", [2, 20])
def test_a_position_past_the_cache_gives_zeros_and_writes_nothing(tokens):
    arguments = attention_arguments(random.Random(0), [(206, tokens)], 2, 2, 64, paged=False)
    arguments["position"].fill_(arguments["value_cache"].shape[1] - tokens + 1)
    moved = named_on_gpu(arguments)
    assert not ops._attention(**moved).any()
    torch.testing.assert_close(cached(moved), cached(arguments), atol=0, rtol=0, equal_nan=True)


def test_a_cuda_graph_of_attention_follows_its_runs():
    """The kernel just ahead writes them, while attention has already begun."""
    runs = [(127, 1), (300, 1), (5, 1)]
    arguments = attention_arguments(random.Random(0), runs, 2, 4, 128, paged=True, only_reads=True)
    moved = named_on_gpu(arguments)
    table, order = moved["position"], torch.arange(3, device="cuda")
    ops._attention(**moved)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        position = ops._take_rows(table.view(torch.float32), order).view(torch.int64)
        y = ops._attention(**moved | {"position": position})
    for rows in ([0, 1, 2], [2, 0, 1], [1, 2, 0]):
        order.copy_(torch.tensor(rows))
        graph.replay()
        expected = ops._attention(**arguments | {"position": arguments["position"][rows]})
        assert_close(y, expected, floor=1e-3)


def test_attention_in_a_ring_reads_what_the_call_before_it_wrote():
    """In a graph, each call starts while the last is still writing."""
    arguments = attention_arguments(random.Random(0), [(0, 600)], 2, 4, 64, paged=True, window=100)
    arguments["pages"] = torch.arange(5, dtype=torch.int32)[None] % 2
    counts = [120, 7, 1, 1, 1, 2, 120, 1, 3, 1, 1, 140, 1, 1]
    starts = itertools.accumulate(counts, initial=0)
    arguments["position"] = torch.tensor([[0, *it] for it in zip(starts, counts, strict=False)])

    def steps(given):
        qkv, angles = (given[name][: sum(counts)].split(counts) for name in ("qkv", "angles"))
        return [
            ops._attention(**given | {"qkv": own, "angles": turns, "position": run})
            for own, turns, run in zip(qkv, angles, given["position"].split(1), strict=True)
        ]

    moved = named_on_gpu(arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = steps(moved)
    graph.replay()
    assert_close(torch.cat(found), torch.cat(steps(arguments)), floor=1e-3)
