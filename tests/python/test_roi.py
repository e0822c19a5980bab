import math
import os
import random

import pytest
import torch
from torchvision import ops as torchvision_ops

from opkiln import vision
from support import needs_cuda

NAMES = ["roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"]
each_op = pytest.mark.parametrize("name", NAMES)


def random_rois(count, images, height, width, dtype=torch.float32):
    """Small and large, some of them inverted and some beyond the image."""
    size = torch.tensor([width, height])
    corner = (torch.rand(count, 2) * 1.3 - 0.2) * size
    sides = (torch.rand(count, 2) ** 2 * 1.3 - 0.05) * size
    return torch.cat([torch.randint(images, (count, 1)), corner, corner + sides], 1).to(dtype)


def random_case(name, seed, dtype=torch.float32):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    size = choose.choice([(1, 1), (2, 3), (7, 7), (5, 2), (18, 17)])
    channels = choose.choice([1, 3, 8, 17, 36, 70])
    if name.startswith("ps_"):
        channels = size[0] * size[1] * choose.choice([1, 2])
    images, height, width = choose.randint(1, 3), choose.randint(1, 40), choose.randint(1, 40)
    scale = choose.choice([1.0, 0.25, 0.7])
    options = {"output_size": size, "spatial_scale": scale}
    if name.endswith("align"):
        options["sampling_ratio"] = choose.choice([-1, 0, 1, 2, 2, 3, 10])
    if name == "roi_align":
        options["aligned"] = choose.random() < 0.5
    rois = random_rois(choose.choice([1, 5, 40]), images, height / scale, width / scale, dtype)
    return torch.randn(images, channels, height, width, dtype=dtype), rois, options


def with_gradient(function, x, rois, *args, **options):
    x = x.detach().requires_grad_()
    y = function(x, rois, *args, **options)
    # Exact in every dtype.
    grad = torch.randint(-64, 65, y.shape, generator=torch.Generator().manual_seed(1)) / 64
    return y.detach(), torch.autograd.grad(y, x, grad.to(y))[0]


def torchvision_results(name, x, rois, **options):
    function = getattr(torchvision_ops, name)
    if options.get("aligned") and options["sampling_ratio"] <= 0:
        # An inverted box has no samples, like an empty one, but makes torchvision throw.
        rois = torch.cat([rois[:, :3], torch.maximum(rois[:, 1:3], rois[:, 3:])], 1)
    y, grad = with_gradient(function, x, rois, **options)
    if name == "ps_roi_pool":
        # Its forward pass never reads the last row and column, but its backward pass writes them.
        # Without them, the backward pass ends its windows where the forward pass did.
        grad = torch.zeros_like(x)
        if min(x.shape[2:]) > 1:
            grad[..., :-1, :-1] = with_gradient(function, x[..., :-1, :-1], rois, **options)[1]
    # ps_roi_align divides 0 by 0 for a bin with no samples.
    return y.nan_to_num(0.0), grad


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_matches_torchvision(name, dtype, device):
    tolerance = 2e-5 if dtype == torch.float32 else 1e-12
    for seed in range(40):
        x, rois, options = random_case(name, seed, dtype)
        expected = torchvision_results(name, x, rois, **options)
        layouts = [x, x.contiguous(memory_format=torch.channels_last), x.mT.contiguous().mT]
        x = layouts[seed % 3].to(device)
        actual = with_gradient(getattr(vision, name), x, rois.to(device), **options)
        for ours, theirs in zip(actual, expected, strict=True):
            scale = max(float(theirs.abs().max()), 1)
            assert float((ours.cpu() - theirs).abs().max()) <= tolerance * scale, (seed, options)


@each_op
@pytest.mark.parametrize("shape", [(2, 68, 150, 210), (1, 20, 3, 5000)])
def test_large_planes_and_many_boxes(name, shape, device):
    x, rois = torch.randn(shape), random_rois(600, shape[0], *shape[2:])
    rois[:, 3:] = rois[:, 1:3] + (rois[:, 3:] - rois[:, 1:3]) / 8
    options = {"output_size": 2} | ({"sampling_ratio": 2} if name.endswith("align") else {})
    actual = with_gradient(getattr(vision, name), x.to(device), rois.to(device), **options)
    expected = torchvision_results(name, x, rois, **options)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5, check_device=False)


@each_op
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_float32_rounded_once(name, dtype, device):
    for seed in range(8):
        x, rois, options = random_case(name, seed)
        x = x.to(dtype)
        expected = torchvision_results(name, x.float(), rois, **options)
        x = x.contiguous(memory_format=torch.channels_last) if seed % 2 else x
        actual = with_gradient(getattr(vision, name), x.to(device), rois.to(device), **options)
        for ours, theirs in zip(actual, expected, strict=True):
            assert ours.dtype == dtype
            rounding = torch.finfo(dtype).eps / 2
            torch.testing.assert_close(ours.float().cpu(), theirs, rtol=rounding, atol=1e-4)


@pytest.mark.parametrize("name", NAMES[:2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_few_boxes_on_large_planes(name, dtype, device):
    x, rois = torch.randn(2, 19, 60, 70).to(dtype), random_rois(4, 2, 60, 70)
    for extra in [(2,), (-1,)] if name == "roi_align" else [()]:
        actual = getattr(vision, name)(x.to(device), rois.to(device), 3, 1.0, *extra)
        expected = getattr(torchvision_ops, name)(x.float(), rois, 3, 1.0, *extra)
        torch.testing.assert_close(actual.cpu(), expected.to(dtype))


@each_op
def test_views_with_gaps_and_an_offset(name, device):
    storage = torch.randn(2, 12, 13, 41, device=device).permute(0, 3, 1, 2)
    rois = random_rois(30, 2, 12, 13).to(device)
    function = getattr(vision, name)
    for x in (storage[:, 1:37], storage[:, :36, ::2], storage[:1, :36].expand(2, -1, -1, -1)):
        actual = function(x, rois.T.contiguous().T, 3)
        torch.testing.assert_close(actual, function(x.contiguous(), rois, 3))


@each_op
def test_gradcheck(name, device):
    x = torch.randn(2, 4, 5, 6, dtype=torch.float64, device=device, requires_grad=True)
    rois = torch.cat([random_rois(4, 2, 5, 6), torch.tensor([[1, 0, 0, 9, 9]])]).to(device)
    assert torch.autograd.gradcheck(lambda x: getattr(vision, name)(x, rois, 2), x)


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_ten_backward_runs_give_the_same_bits(name, dtype, device):
    x = torch.randn(1, 49, 24, 24, device=device).to(dtype).requires_grad_()
    y = getattr(vision, name)(x, random_rois(512, 1, 24, 24).to(device), 7)
    grad = torch.randn_like(y)
    first, *others = (torch.autograd.grad(y, x, grad, retain_graph=True)[0] for _ in range(10))
    assert first.any()
    assert all(torch.equal(first, other) for other in others)


@each_op
def test_gradient_of_a_sum_counts_each_bin_once(name, device):
    x = torch.ones(1, 4 if name.startswith("ps_") else 1, 8, 8, device=device, requires_grad=True)
    rois = torch.tensor([[0.0, 0, 0, 7, 7]], device=device).expand(512, 5)
    getattr(vision, name)(x, rois, 2).sum().backward()
    assert float(x.grad.sum()) == pytest.approx(2048, rel=1e-5)


@each_op
@pytest.mark.parametrize("channels", [4, 32])
def test_boxes_that_are_not_finite_give_zeros(name, channels, device):
    x = torch.rand(1, channels, 4, 4, device=device) + 1
    rois = torch.tensor([0.0, 0, 0, 3, 3]).repeat(15, 1)
    for row, value in enumerate([math.nan, math.inf, -math.inf] * 4):
        rois[row, 1 + row // 3] = value
    rois[12:, 1:] = torch.tensor([[math.nan], [math.inf], [-math.inf]])
    for options in [{}, {"sampling_ratio": 2}] if name.endswith("align") else [{}]:
        y, grad = with_gradient(getattr(vision, name), x, rois.to(device), 2, **options)
        assert not y.any()
        assert not grad.any()


@each_op
@pytest.mark.parametrize("side", [1e4, 1e7, 1e9, 1e12, 1e30, 3e38])
def test_enormous_boxes_end_promptly(name, side, device):
    x = torch.ones(1, 16, 6, 6, device=device)
    rois = torch.tensor([[0, 0, 0, side, side], [0, -side, -side, side, side], [0, side, 0, 0, 5]])
    y, grad = with_gradient(getattr(vision, name), x, rois.to(device), 2)
    assert y.isfinite().all()
    assert grad.isfinite().all()
    if name.endswith("pool"):
        assert y[0, 0].tolist() == [[1, 0], [0, 0]]
    else:
        # The share of the first bin's samples that fall on the image.
        assert float(y[0, 0, 0, 0]) == pytest.approx((6.5 / (side / 2)) ** 2, rel=0.2, abs=1e-17)


@each_op
@pytest.mark.parametrize("image", [1, -1, 1e10, math.nan])
def test_bad_image(name, image, device):
    x = torch.ones(1, 16, 4, 4, device=device)
    rois = torch.tensor([[image, 0, 0, 2, 2]], dtype=torch.float32, device=device)
    if device == "cpu":
        with pytest.raises(RuntimeError, match=r"rois must name one of input's 1 images.* row 0"):
            getattr(vision, name)(x, rois, 2)
    else:
        assert not any(it.any() for it in with_gradient(getattr(vision, name), x, rois, 2))


def test_bins_with_no_samples_give_zero(device):
    x, rois = torch.ones(1, 4, 4, 4, device=device), torch.tensor([[0.0, 1, 1, 1, 1]]).to(device)
    assert not vision.roi_align(x, rois, 2, aligned=True).any()
    assert not vision.ps_roi_align(x, rois, 2).any()


@each_op
def test_a_nan_spreads_only_to_what_touches_it(name, device):
    x = torch.ones(1, 32, 16, 16, device=device)
    x[..., 0, 0] = x[..., 7, 7] = math.nan
    x.requires_grad_()
    y = getattr(vision, name)(x, torch.tensor([[0.0, 2, 2, 4, 4], [0, -9, -9, -5, -5]]).to(x), 2)
    assert y.isfinite().all()
    y.backward(torch.full_like(y, math.inf))
    assert not x.grad[..., 2:5, 2:5].isfinite().all()
    x.grad[..., 1:6, 1:6] = 0
    assert not x.grad.any()


@each_op
@pytest.mark.parametrize("shape", [(0, 4, 5, 5), (1, 0, 5, 5), (1, 16, 0, 5), (1, 16, 5, 0)])
def test_empty_inputs(name, shape, device):
    x = torch.ones(shape, device=device)
    for count in (0, 3 * shape[0]):
        rois = random_rois(count, 1, 5, 5).to(device)
        y, grad = with_gradient(getattr(vision, name), x, rois, 2)
        assert y.shape == (count, shape[1] // (4 if name.startswith("ps_") else 1), 2, 2)
        assert grad.shape == shape
        assert not y.any()


@each_op
def test_no_boxes_give_a_zero_gradient(name, device):
    x = torch.ones(2, 16, 9, 9, device=device)
    assert not with_gradient(getattr(vision, name), x, x.new_zeros(0, 5), 2)[1].any()


@each_op
def test_lists_and_modules(name, device):
    x = torch.randn(3, 8, 9, 9)
    boxes = [random_rois(count, 1, 18, 18)[:, 1:] for count in (2, 0, 3)]
    title = name.replace("ps_", "PS").replace("roi_", "RoI").replace("al", "Al").replace("po", "Po")
    arguments = (2, 0.5, 2) if name.endswith("align") else (2, 0.5)
    ours, theirs = (getattr(package, title)(*arguments) for package in (vision, torchvision_ops))
    assert repr(ours) == repr(theirs)
    actual = ours(x.to(device), [part.to(device) for part in boxes])
    torch.testing.assert_close(actual.cpu(), theirs(x, boxes))
    assert torch.equal(torch.fx.symbolic_trace(ours)(x, boxes), ours(x, boxes))


def test_a_list_of_bfloat16_boxes_keeps_its_images(device):
    x = torch.arange(260.0, device=device).view(260, 1, 1, 1).expand(260, 1, 2, 2)
    boxes = [torch.tensor([[0, 0, 1, 1]], dtype=torch.bfloat16, device=device)] * 260
    assert vision.roi_pool(x, boxes, 1).flatten().tolist() == list(range(260))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int64])
def test_boxes_of_another_dtype(dtype, device):
    x, rois = torch.randn(2, 8, 20, 20, device=device), random_rois(9, 2, 20, 20, dtype).to(device)
    assert torch.equal(vision.roi_align(x, rois, 3), vision.roi_align(x, rois.float(), 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(dtype, device):
    x = torch.randn(1, 8, 20, 20, device=device).to(dtype)
    boxes = [random_rois(9, 1, 20, 20)[:, 1:].to(device)]
    with torch.autocast(device, torch.bfloat16):
        actual, expected = (it.roi_align(x, boxes, 3) for it in (vision, torchvision_ops))
    torch.testing.assert_close(actual, expected)


@each_op
def test_opcheck(name, device):
    x = torch.randn(2, 8, 6, 6, device=device, requires_grad=True)
    extra = {"roi_align": (2, True), "ps_roi_align": (2,)}.get(name, ())
    arguments = (x, random_rois(3, 2, 6, 6).to(device), 1.0, 2, 2, *extra)
    results = torch.library.opcheck(getattr(torch.ops.opkiln, name).default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": torch.ones(4, 5, 5)}, r"input must have shape \[N, C, H, W\]"),
        ({"input": torch.ones(1, 4, 5, 5, dtype=torch.uint8)}, "input must be float32 or"),
        ({"input": torch.ones(1, 5, 5, 5)}, "channels must be a multiple .* 4, got 5"),
        ({"input": torch.ones(1).expand(1, 4, 2**16, 2**16)}, r"2\^30 a plane"),
        ({"boxes": torch.ones(1, 4)}, r"rois must have shape \[K, 5\]"),
        ({"boxes": [torch.ones(1, 5)]}, r"boxes\[0\] must have shape \[L, 4\]"),
        ({"boxes": [[0, 0, 1, 1]]}, r"boxes\[0\] must be a tensor"),
        ({"boxes": []}, "empty list"),
        ({"boxes": None}, "boxes must be a tensor or a list"),
        ({"output_size": 0}, "pooled_height must be from 1"),
        ({"output_size": (2, 2, 2)}, "output_size must be"),
        ({"output_size": 2.0}, "output_size must be"),
        ({"spatial_scale": math.nan}, "spatial_scale must be finite"),
        ({"sampling_ratio": 10**6}, "sampling_ratio must be at most 1024"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"input": torch.ones(1, 4, 5, 5), "boxes": torch.zeros(1, 5), "output_size": 2}
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        vision.ps_roi_align(**arguments | change)


@needs_cuda
@pytest.mark.parametrize("name", NAMES[:2])
def test_cuda_features_too_large_to_transpose_at_once(name):
    x, rois = torch.randn(2, 200, 300, 300, device="cuda"), random_rois(2000, 2, 300, 300).cuda()
    function = getattr(vision, name)
    expected = function(x.contiguous(memory_format=torch.channels_last), rois, 7)
    assert torch.equal(function(x, rois, 7), expected)


@needs_cuda
@each_op
def test_cuda_backward_takes_little_more_than_its_result(name):
    x = torch.randn(2, 245, 100, 100, device="cuda", requires_grad=True)
    y = getattr(vision, name)(x, random_rois(512, 2, 100, 100).cuda(), 7)
    grad = torch.randn_like(y)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y.backward(grad)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * x.nbytes


@pytest.mark.parametrize("name", NAMES[:2])
def test_more_than_2_to_the_31_outputs(name, device):
    if device == "cpu" and not os.environ.get("OPKILN_LARGE_TESTS"):
        pytest.skip("takes up to 26 GB; set OPKILN_LARGE_TESTS=1")
    x = torch.ones(1, 256, 64, 64, dtype=torch.float16, device=device, requires_grad=True)
    rois = torch.tensor([0.0, 1, 1, 8, 8], device=device).repeat(172_000, 1)
    rois[-1, 1:] += 40
    y = getattr(vision, name)(x, rois, 7)
    assert y.numel() > 2**31
    assert (y[-1] == 1).all()
    grad = torch.zeros_like(y)
    grad[-1] = 1
    y.backward(grad)
    assert float(x.grad[..., 40:, 40:].float().sum()) == pytest.approx(256 * 49, rel=1e-2)
