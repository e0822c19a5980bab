"""The real PyTorch adapter, over a mock of PyTorch's MPS functions that runs the emulator."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import opkiln
from opkiln._cli import main
from opkiln._ops import registry
from opkiln.testing import check_op
from support import FLOATS, LowBitOps, relative_error


def test_an_op_is_one_dispatch_and_its_shader_is_compiled_once(mps):
    x = torch.randn(3, 200)

    def call(_index):
        with mps():
            return torch.ops.opkiln._swiglu(x.sin())

    compilations, dispatches = mps.mock.mock_mps_compilations(), mps.mock.mock_mps_dispatches()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, range(12)))
    assert mps.mock.mock_mps_compilations() == compilations + 1
    assert mps.mock.mock_mps_dispatches() == dispatches + 12
    for result in results:
        torch.testing.assert_close(result, torch.ops.opkiln._swiglu(x.sin()))


def test_each_roi_reads_its_own_level(mps):
    features = [torch.randn(2, 3, 32 >> it, 40 >> it) for it in range(3)]
    rois = torch.tensor([[1, 2, 3, side + 2, side + 3] for side in (3, 9, 30, torch.nan, 5)])
    arguments = features, rois, [0, 1, 2], 2, 3, 2, 8.0, 1
    expected = torch.ops.opkiln.multi_scale_roi_align(*arguments)
    dispatches = mps.mock.mock_mps_dispatches()
    with mps():
        actual = torch.ops.opkiln.multi_scale_roi_align(*arguments)
    assert mps.mock.mock_mps_dispatches() == dispatches + 3
    torch.testing.assert_close(actual, expected)


def test_the_ops_that_the_docs_promise_have_a_kernel():
    """The C++ tests pass over an op that has none."""
    found = {op.name for op in registry.declarations() if "mps" in op.devices}
    rois = ("roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool")
    assert found >= {
        *("linear", "_linear_backward", "embedding", "int4mv", "_dense_linear", "erfinv"),
        *("aqlm_linear", "_aqlm_linear_backward", "code2x8_lut_matmat", "nms", "nms_padded"),
        *rois,
        *(f"_{name}_backward" for name in rois),
        *("deform_conv2d", "_deform_conv2d_backward", "_deform_conv2d_weight_backward"),
        *("ms_deform_attn", "_ms_deform_attn_backward", "multi_scale_roi_align"),
        *("_attention", "_rotary_angles", "_rms_norm", "_swiglu"),
        *("_add", "_concatenate", "_scale", "_take_rows", "_take_columns", "_take_runs"),
        *("_sdpa", "_layer_norm", "_linear_activation"),
        *("_causal_conv", "_gated_delta", "_split_gates", "_sigmoid_gate", "_soft_cap"),
    }


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [0, 1, 11])
def test_low_bit_ops_honour_storage_offsets_and_strides(mps, dtype, tokens):
    module = LowBitOps()
    x = torch.randn(tokens + 1, 2 * module.COLUMNS + 1).to(dtype)
    indices = torch.randint(module.ROWS, (tokens + 1,))[1:]
    for view in (x.flatten()[1 : 1 + tokens * module.COLUMNS], x[1:, 1::2]):
        inputs = view.reshape(tokens, module.COLUMNS), indices
        with mps():
            results = module(*inputs)
        for result, expected in zip(results, module(*inputs), strict=True):
            assert result.dtype == expected.dtype
            assert relative_error(result, expected) < 0.01  # The CPU rounds "int8" activations.


def test_roi_align_reads_a_view_in_place(mps):
    x = torch.randn(3, 9, 11, 7).permute(0, 3, 1, 2)[1:, 2:, 1::2]
    rois = torch.tensor([[1, 0.5, 0, 9, 3], [0, 2, 1, 4, 8]])
    with mps():
        result = opkiln.vision.roi_align(x, rois, 3)
    torch.testing.assert_close(result, opkiln.vision.roi_align(x, rois, 3))


@pytest.mark.parametrize("op", [opkiln.vision.roi_align, opkiln.vision.roi_pool])
def test_each_bin_passes_its_gradient_on_once(mps, op):
    x = torch.ones(1, 1, 8, 8, requires_grad=True)
    rois = torch.tensor([[0.0, 0, 0, 7, 7]]).repeat(512, 1)
    before = mps.mock.mock_mps_dispatches()
    with mps():
        op(x, rois, 2).sum().backward()
    assert mps.mock.mock_mps_dispatches() == before + 2
    assert float(x.grad.sum()) == pytest.approx(2048)


def test_nms_reads_its_count_back(mps):
    corners = torch.rand(300, 2) * 20
    boxes, scores = torch.cat([corners, corners + 5], dim=1), torch.rand(300)
    with mps():
        kept = opkiln.vision.nms(boxes, scores, 0.3)
    assert 0 < len(kept) < 300
    assert torch.equal(kept, opkiln.vision.nms(boxes, scores, 0.3))


def test_erfinv_at_its_edges(mps):
    with mps():
        y = opkiln.erfinv(torch.tensor([1 - 2**-24, 1e-20, 1, -1, 1.5]))
    expected = torch.tensor([3.832507, 8.862269e-21, math.inf, -math.inf, math.nan])
    torch.testing.assert_close(y, expected, rtol=3e-7, atol=0, equal_nan=True)


def test_float64_is_refused(mps):
    with mps(), pytest.raises(RuntimeError, match="opkiln::erfinv: Metal has no float64"):
        opkiln.erfinv(torch.zeros(3, dtype=torch.float64))


def test_check_op_runs_on_the_emulator(mps):
    before = mps.mock.mock_mps_dispatches()
    report = check_op(
        torch.ops.opkiln.erfinv,
        torch.rand(5, 9) * 0.9,
        reference=torch.erfinv,
        skip=["opcheck", "compile", "executorch"],
    )
    assert report["kernels"].endswith("mps")
    assert mps.mock.mock_mps_dispatches() > before


def test_info_says_how_metal_was_tested(capsys):
    main(["info"])
    assert "tested in an emulator, and have never run on Apple hardware" in capsys.readouterr().out
