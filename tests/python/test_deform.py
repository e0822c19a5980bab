"""deform_conv2d against torchvision's, and ms_deform_attn against transformers'."""

import random

import pytest
import torch
import torchvision
from torch.testing import assert_close
from transformers.models.deformable_detr import modeling_deformable_detr as deformable_detr
from transformers.models.mask2former import modeling_mask2former as mask2former
from transformers.models.rt_detr_v2 import modeling_rt_detr_v2 as rt_detr_v2

import opkiln
from opkiln import vision
from support import FLOATS, needs_cuda, needs_executorch, operators_in, relative_error

SHAPES = [(7, 5), (1, 4), (3, 3)]


def with_gradients(function, tensors, device="cpu", **settings):
    leaves = {name: it.detach().to(device).requires_grad_() for name, it in tensors.items()}
    y = function(**leaves, **settings)
    grad = torch.randn(y.shape, generator=torch.Generator().manual_seed(0)).to(y)
    return [it.cpu() for it in (y, *torch.autograd.grad(y, list(leaves.values()), grad))]


def assert_all_near(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert got.shape == want.shape
        assert relative_error(got, want) < tolerance


def convolution(draw, dtype=torch.float32):
    groups, offset_groups = draw.choice([(1, 1), (1, 1), (2, 1), (1, 3), (2, 3), (6, 2)])
    channels, outputs = 6 * draw.choice([1, 3, 7, 50]), groups * draw.choice([1, 5, 19])
    kernel, stride, padding, dilation = (
        (draw.randint(low, high), draw.randint(low, high))
        for low, high in [(1, 3), (1, 2), (0, 2), (1, 2)]
    )
    x = torch.randn(draw.choice([1, 2]), channels, draw.randint(5, 12), draw.randint(5, 12))
    weight = torch.randn(outputs, channels // groups, *kernel)
    settings = {"stride": stride, "padding": padding, "dilation": dilation}
    size = torch.conv2d(x, weight, groups=groups, **settings).shape[2:]
    mask = torch.rand(len(x), offset_groups * kernel[0] * kernel[1], *size)
    # Training starts from zero offsets, where the gradient at a border is one-sided.
    offset = torch.randn(len(x), 2 * mask.shape[1], *size) * draw.choice([0, 1, 5])
    tensors = {"input": x, "offset": offset, "weight": weight}
    tensors |= draw.choice([{}, {"mask": mask, "bias": torch.randn(outputs)}])
    return {name: it.to(dtype) for name, it in tensors.items()}, settings


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-12)])
def test_deform_conv2d_is_torchvisions_both_ways(dtype, tolerance, device):
    for seed in range(25):
        tensors, settings = convolution(random.Random(seed), dtype)
        expected = with_gradients(torchvision.ops.deform_conv2d, tensors, **settings)
        actual = with_gradients(vision.deform_conv2d, tensors, device, **settings)
        assert_all_near(actual, expected, tolerance)


@needs_cuda
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("images", "channels", "side", "outputs", "groups"),
    # A long sum, several batches of images, and a group for each channel.
    [(1, 520, 13, 140, 1), (13, 64, 99, 8, 1), (2, 40, 9, 80, 40)],
)
def test_cuda_convolutions_round_little_and_repeat(images, channels, side, outputs, groups, dtype):
    tensors = {
        "input": torch.randn(images, channels, side, side) + 1,
        # Eighths, so that float32 and float64 put each point in the same place.
        "offset": torch.randint(-24, 24, (images, 18, side, side)) / 8,
        "weight": (torch.randn(outputs, channels // groups, 3, 3) + 1) / 16,
        "mask": torch.rand(images, 9, side, side),
    }
    tensors = {name: it.to(dtype) for name, it in tensors.items()}
    exact = {name: it.double() for name, it in tensors.items()}
    expected = with_gradients(torchvision.ops.deform_conv2d, exact, "cuda", padding=1)
    actual, again = (with_gradients(vision.deform_conv2d, tensors, "cuda", padding=1) for _ in "12")
    assert_all_near(actual, expected, 1e-6 if dtype == torch.float32 else torch.finfo(dtype).eps)
    assert all(map(torch.equal, actual, again))


def test_an_offset_that_is_not_finite_stays_in_its_pixel(device):
    offset = torch.zeros(1, 2, 1, 4)
    offset[0, 0, 0] = torch.tensor([torch.nan, torch.inf, -3e38, 0])
    tensors = {"input": torch.ones(1, 1, 1, 4), "offset": offset, "weight": torch.ones(1, 1, 1, 1)}
    y, grad_input, *_ = with_gradients(vision.deform_conv2d, tensors, device)
    assert_close(y.flatten(), torch.tensor([torch.nan, 0, 0, 1]), equal_nan=True)
    assert grad_input.flatten()[2:].isfinite().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"offset": torch.ones(1, 18, 3, 2)}, "offset must have the output's width, 3, got 2"),
        ({"offset": torch.ones(1, 54, 3, 3)}, "offset's channels must be 2 .* got 54"),
        ({"weight": torch.ones(2, 3, 3, 3)}, "a positive multiple of weight's 3, got 4"),
        ({"weight": torch.ones(3, 2, 3, 3)}, "3 outputs must divide into its 2 groups"),
        ({"mask": torch.ones(1, 18, 3, 3)}, "mask must have shape"),
        ({"bias": torch.ones(3)}, r"bias must have shape \[2\]"),
        ({"dilation": 3}, "smaller than the dilated weight"),
        ({"stride": 0}, "stride must be from 1"),
    ],
)
def test_a_wrong_argument_is_named(change, message):
    shapes = {"input": (1, 4, 5, 5), "offset": (1, 18, 3, 3), "weight": (2, 4, 3, 3)}
    with pytest.raises((RuntimeError, ValueError), match=message):
        vision.deform_conv2d(**{name: torch.ones(it) for name, it in shapes.items()} | change)


def attention(depth=8, queries=11, points=2, dtype=torch.float32):
    weights = torch.rand(2, queries, 3, len(SHAPES), points, dtype=dtype)
    return {
        "value": torch.randn(2, sum(h * w for h, w in SHAPES), 3, depth, dtype=dtype),
        "sampling_locations": torch.rand(*weights.shape, 2, dtype=dtype) * 1.6 - 0.3,
        "attention_weights": weights,
    }


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-12)])
@pytest.mark.parametrize("depth", [1, 32, 45, 136])
def test_ms_deform_attn_is_transformers_both_ways(depth, dtype, tolerance, device):
    tensors = attention(depth, queries=40, points=5, dtype=dtype)
    theirs = mask2former.multi_scale_deformable_attention
    expected = with_gradients(theirs, tensors, value_spatial_shapes=SHAPES)
    actual = with_gradients(vision.ms_deform_attn, tensors, device, spatial_shapes=SHAPES)
    assert_all_near(actual, expected, tolerance)


@pytest.mark.parametrize("last", [(3, 2), (3, 4), (-3, -3), (2**40, 2**40)])
def test_levels_must_cover_the_value(last, device):
    with pytest.raises(RuntimeError, match="spatial_shapes must"):
        with_gradients(
            vision.ms_deform_attn, attention(), device, spatial_shapes=[*SHAPES[:2], last]
        )


@needs_cuda
@pytest.mark.parametrize("last", [(3, 4), (-3, -3), (2**40, 2**40)])
def test_cuda_shapes_that_pass_the_value_leave_their_level_empty(last):
    tensors, shapes = attention(), torch.tensor([*SHAPES[:2], last], device="cuda")
    actual = with_gradients(vision.ms_deform_attn, tensors, "cuda", spatial_shapes=shapes)
    tensors["sampling_locations"][:, :, :, 2] = 9
    assert_close(actual, with_gradients(vision.ms_deform_attn, tensors, spatial_shapes=SHAPES))


@needs_cuda
def test_cuda_graphs_hold_both_ops_both_ways():
    x, offset, *rest = (it.cuda().requires_grad_() for it in Deformable.inputs())
    weight = torch.randn(5, 4, 3, 3, device="cuda", requires_grad=True)

    def step():
        y = vision.deform_conv2d(x, offset, weight, padding=1)
        z = vision.ms_deform_attn(rest[0], SHAPES, *rest[1:])
        return torch.autograd.grad(y.square().sum() + z.square().sum(), [x, offset, weight, *rest])

    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = step()
    for it in (x, offset, *rest):
        it.detach().uniform_()
    graph.replay()
    assert all(map(torch.equal, replayed, step()))


def ops_called(function):
    with torch.autograd.profiler.profile() as profile:
        result = function()
    return result, {it.name for it in profile.function_events if it.name.startswith("opkiln::")}


class Deformable(torch.nn.Module):
    """Calls each form that torchvision and transformers have."""

    def __init__(self):
        super().__init__()
        self.convolution = torchvision.ops.DeformConv2d(4, 5, 3, padding=1)
        self.attention = deformable_detr.MultiScaleDeformableAttention()

    def forward(self, x, offset, value, locations, weights):
        flat = [it.flatten(3, 4)[:, :, :, 1:] for it in (locations, weights)]
        shapes = torch.tensor(SHAPES, device=x.device)
        return (
            self.convolution(x, offset),
            self.convolution(x, offset, offset[:, :9]),
            self.attention(value, shapes, SHAPES, None, locations, weights, 64),
            mask2former.multi_scale_deformable_attention(value, SHAPES, locations, weights),
            rt_detr_v2.multi_scale_deformable_attention_v2(value, SHAPES, *flat, [1, 2, 2]),
        )

    @staticmethod
    def inputs():
        return torch.randn(2, 4, 6, 5), torch.randn(2, 18, 6, 5), *attention().values()


def test_patch_reaches_both_and_leaves_other_devices_alone(device):
    model, inputs = Deformable().to(device), [it.to(device) for it in Deformable.inputs()]
    expected = model(*inputs)
    with vision.patch():
        actual, called = ops_called(lambda: model(*inputs))
        assert called >= {"opkiln::deform_conv2d", "opkiln::ms_deform_attn"}
        elsewhere = Deformable().to("meta")
        assert not ops_called(lambda: elsewhere(*(it.to("meta") for it in inputs)))[1]
    assert_close(actual, expected)
    assert not ops_called(lambda: model(*inputs))[1]


@needs_executorch
def test_both_export_with_no_patch(tmp_path):
    model, path = Deformable(), tmp_path / "deformable.pte"
    opkiln.export(model, model.inputs(), path, partitioners=[])
    assert {"opkiln::deform_conv2d", "opkiln::ms_deform_attn"} <= operators_in(path)
    assert "aten::grid_sampler_2d" not in operators_in(path)
    inputs = model.inputs()
    assert_close(opkiln.load_program(path)(*inputs), model(*inputs))
