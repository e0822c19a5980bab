"""The ops that export supplies to ExecuTorch, against ATen's."""

import itertools
import random
import re
import runpy

import pytest
import torch
from torch.export import Dim
from torch.nn import functional
from torch.testing import assert_close

import opkiln
from opkiln._executorch.lowerings import LOWERINGS
from opkiln._executorch.mapping import map_ops
from support import FLOATS, ROOT, Calls, needs_executorch, operators_in, runner_outputs

ops = torch.ops.opkiln
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
NUMBERS = [*FLOATS, torch.float64, *INTEGERS]
SPECIAL = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, -0.0, 0.0])


@pytest.fixture
def draws():
    """A generator for each of many cases."""
    return map(random.Random, range(300))


def tied(draw, shape, dtype):
    """Few values, so that there are ties, and in some floats NaNs and infinities."""
    x = torch.randint(0 if dtype == torch.uint8 else -4, 5, shape).to(dtype)
    if not dtype.is_floating_point:
        return x
    x = x / 2 if draw.random() < 0.7 else torch.randn(shape).to(dtype)
    special = SPECIAL[torch.randint(len(SPECIAL), shape)].to(dtype)
    return torch.where(torch.rand(shape) < draw.choice([0, 0.1]), special, x)


def shape_and_dim(draw, lengths=(0, 1, 2, 5, 9)):
    shape = [draw.choice([0, 1, 2, 3, 3, 70]) for _ in range(draw.randint(0, 2))]
    dim = draw.randint(0, len(shape))
    shape.insert(dim, draw.choice(lengths))
    return ([], 0) if draw.random() < 0.05 else (shape, draw.choice([dim, dim - len(shape)]))


def assert_same(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def test_sort(draws):
    for draw in draws:
        shape, dim = shape_and_dim(draw, (0, 1, 7, 130))
        x, descending = tied(draw, shape, draw.choice([*NUMBERS, torch.bool])), draw.random() < 0.5
        expected = x.sort(dim=dim, descending=descending, stable=True)
        assert_same(ops._sort(x, dim, descending), tuple(expected))
    extremes = torch.tensor([2**63 - 1, -(2**63), 0, -1, 2**53 + 1, 2**53]).repeat(40)
    assert_same(ops._sort(extremes, 0, True), tuple(extremes.sort(descending=True, stable=True)))
    with pytest.raises(RuntimeError, match="dim must be from -1 to 0, got 1"):
        ops._sort(extremes, 1, True)


def test_cumprod(draws):
    for draw in draws:
        shape, dim = shape_and_dim(draw)
        x = tied(draw, shape, draw.choice(NUMBERS))
        assert_close(ops._cumprod(x, dim), x.cumprod(dim, dtype=x.dtype), equal_nan=True)


def test_searchsorted(draws):
    for draw in draws:
        rows = draw.choice([[], [], [0], [2, 3]])
        sequence = tied(draw, [*rows, draw.choice([0, 1, 6, 40])], draw.choice(NUMBERS))
        shape = [*rows, draw.choice([0, 9])] if rows else draw.choice([[], [0], [3, 4]])
        values = tied(draw, shape, draw.choice([sequence.dtype, torch.float32]))
        if not shape and draw.random() < 0.5:
            values = values.item()
        options = draw.choice([{}, {"right": True}, {"side": "right"}, {"out_int32": True}])
        if draw.random() < 0.3 and sequence.numel():
            options["sorter"] = sequence.argsort()
        else:
            sequence = sequence.sort().values
        assert_same(
            LOWERINGS["aten::searchsorted.Tensor"](sequence, values, **options),
            torch.searchsorted(sequence, values, **options),
        )


def test_scatter_reduce(draws):
    for draw in draws:
        (shape, dim), dtype = (
            shape_and_dim(draw, (1, 4)),
            draw.choice([torch.float32, *NUMBERS[3:]]),
        )
        sizes = [max(it - draw.choice([0, 0, 1]), 0) for it in shape]
        if shape:
            sizes[dim] = draw.choice([0, 1, 9])
        index = torch.randint(shape[dim] if shape else 1, sizes)
        src = tied(draw, [it + draw.choice([0, 0, 2]) for it in sizes], dtype)
        reduce = draw.choice(["sum", "prod", "mean", "amax", "amin"])
        arguments, include_self = (
            (tied(draw, shape, dtype), dim, index, src, reduce),
            draw.random() < 0.5,
        )
        assert_close(
            LOWERINGS["aten::scatter_reduce.two"](*arguments, include_self=include_self),
            torch.scatter_reduce(*arguments, include_self=include_self),
            equal_nan=True,
        )
    x = torch.ones(1, 2, 1)
    with pytest.raises(RuntimeError, match="index must be at least 0 and below 2, got 2"):
        ops._scatter_reduce(x, 2 * x.long(), x, "sum", True)


def test_grid_sample_3d(draws):
    for draw in draws:
        images, dtype = draw.choice([0, 1, 2, 2]), draw.choice([torch.float32, torch.float64])
        x = torch.randn(images, 2, *(draw.choice([1, 2, 5]) for _ in range(3)), dtype=dtype)
        grid = tied(draw, [images, draw.choice([0, 2, 2, 2]), 3, 4, 3], dtype)
        modes = draw.randint(0, 1), draw.randint(0, 2), draw.random() < 0.5
        assert_close(ops._grid_sample_3d(x, grid, *modes), torch.grid_sampler_3d(x, grid, *modes))


def test_max_pool3d(draws):
    for draw in draws:
        shape = [*draw.choice([[2], [0, 2], [2, 1]]), *(draw.randint(5, 8) for _ in range(3))]
        x, sides = tied(draw, shape, draw.choice(NUMBERS)), draw.choice([1, 3])
        kernel = [draw.randint(1, 3) for _ in range(sides)]
        stride = draw.choice([[], [draw.randint(1, 4) for _ in kernel]])
        padding = [draw.randint(0, it // 2) for it in kernel]
        arguments = x, kernel, stride, padding, [draw.randint(1, 2)], draw.random() < 0.5
        assert_same(
            LOWERINGS["aten::max_pool3d_with_indices"](*arguments),
            torch.ops.aten.max_pool3d_with_indices(*arguments),
        )


def every_op(x, index, volume):
    rising = x.msort()
    grid = volume[:, :3].movedim(1, -1)
    return (
        *x.sort(dim=0, descending=True, stable=True),
        index.argsort(stable=True),
        torch.searchsorted(rising[:, 0].contiguous(), x, side="right"),
        torch.bucketize(x, torch.tensor([-1.0, 0, 1]), out_int32=True),
        index.int().cumprod(1),
        index.nonzero()[1:-1:2],
        x.clone().cumprod_(0),
        x.new_ones(3, 5).scatter_reduce(0, index, x, "amax", include_self=False),
        functional.grid_sample(volume, grid, padding_mode="border", align_corners=False),
        functional.max_pool3d(volume, 3, 2, 1, ceil_mode=True),
    )


@needs_executorch
def test_they_run_from_a_program_at_any_size(tmp_path):
    def inputs(rows):
        x = tied(random.Random(rows), (rows, 4), torch.float32)
        return x, torch.randint(3, (rows, 4)), torch.randn(1, 3, 4, 5, 6)

    path, rows = tmp_path / "ops.pte", {0: Dim("rows", min=0, max=200)}
    opkiln.export(Calls(every_op), inputs(6), path, [(rows, rows, None)])
    program = opkiln.load_program(path)
    for case in map(inputs, [0, 1, 2, 200]):
        assert_close(program(*case), every_op(*case), equal_nan=True)
    assert_close(runner_outputs(path, case, count=11), every_op(*case), equal_nan=True)


@needs_executorch
@pytest.mark.filterwarnings("ignore:A window was not provided")
def test_stft(tmp_path):
    def spectra(one, many):
        window = torch.hann_window(12)
        found = [
            torch.stft(one, 16, return_complex=True),
            torch.stft(many, 15, 4, 12, window, normalized=True, return_complex=True),
            torch.stft(many, 12, 5, window=window, center=False, return_complex=True),
            torch.stft(many, 12, window=window, pad_mode="constant", return_complex=True),
        ]
        return (
            *map(torch.view_as_real, found),
            found[0][..., :-1].abs() ** 2,
            found[1].angle().cos(),
        )

    path, samples = tmp_path / "stft.pte", Dim.DYNAMIC(min=32, max=300)
    opkiln.export(
        Calls(spectra), (torch.randn(50), torch.randn(2, 50)), path, [({0: samples}, None)]
    )
    program = opkiln.load_program(path)
    for length, flaw in itertools.product([32, 77, 300], [0, torch.nan]):
        inputs = torch.randn(length), torch.randn(2, 50)
        inputs[1][0, 20] = flaw
        for actual, expected in zip(program(*inputs), spectra(*inputs), strict=True):
            # FFTs differ in whether a NaN reaches both parts of a number.
            actual, expected = (it + 0 * it.sum(-1, keepdim=True) for it in (actual, expected))
            assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_what_a_declared_op_lacks_is_refused():
    def channel_mapping(x, rois):
        return torch.ops.torchvision.ps_roi_pool(x, rois, 1.0, 1, 1)[1]

    pytest.importorskip("torchvision")
    program = torch.export.export(
        Calls(channel_mapping), (torch.ones(1, 1, 4, 4), torch.zeros(1, 5))
    )
    with pytest.raises(ValueError, match="can't become opkiln::ps_roi_pool: it has no output 1"):
        map_ops(program)


@needs_executorch
def test_the_guide_fills_an_op(tmp_path, monkeypatch, capsys):
    page = (ROOT / "docs" / "missing-op.md").read_text()
    for name, text in re.findall(r"^```\w+\n(?://|#) (\S+)\n(.*?)^```", page, re.M | re.S):
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    runpy.run_path("export_drawdown.py")
    assert f"It prints `{capsys.readouterr().out.strip()}`" in page
    assert "my_aten::cummax" in operators_in(tmp_path / "drawdown.pte")
    x = tied(random.Random(0), (4, 1, 9), torch.float32)
    for dim in range(-3, 3):
        assert_same(torch.ops.my_aten.cummax(x, dim), tuple(x.cummax(dim)))
