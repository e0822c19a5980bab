"""aqlm_linear against the aqlm package, on every device that is present."""

import copy
import importlib.util
import pickle
import random

import pytest
import torch
import torch.nn.functional as F

import opkiln
from support import FLOATS, needs_cuda, relative_error

aqlm = pytest.importorskip("aqlm")

ROUNDING = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
TENSORS = ["codes", "codebooks", "scales"]
# Codebooks, bits, input group, output group.
SCHEMES = [
    (2, 8, 8, 1),
    (1, 8, 8, 1),
    (4, 8, 16, 1),
    (8, 8, 32, 1),
    (2, 8, 16, 1),
    (4, 8, 8, 1),
    (3, 8, 8, 1),
    (2, 6, 8, 1),
    (1, 16, 8, 1),
    (1, 16, 16, 1),
    (1, 15, 8, 1),
    (2, 15, 8, 1),
    (1, 12, 8, 1),
    (2, 8, 8, 2),
    (2, 4, 3, 1),
]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: "{}x{}g{}o{}".format(*s))


def random_weight(rows, groups, scheme=SCHEMES[0], dtype=torch.float32):
    """Codes take every value of their dtype, not only those that the package would store."""
    books, bits, in_group, out_group = scheme
    code_dtype = aqlm.utils.get_int_dtype(bits)
    limits = torch.iinfo(code_dtype)
    codes = torch.randint(limits.min, limits.max + 1, (rows, groups, books), dtype=code_dtype)
    codebooks = torch.randn(books, 2**bits, out_group, in_group).to(dtype)
    return codes, codebooks, (torch.randn(rows, 1, 1, 1) / 8).to(dtype)


def dense_weight(codes, codebooks, scales):
    indices = aqlm.utils.unpack_int_data(codes, codebooks.shape[1].bit_length() - 1)
    return aqlm.utils._dequantize_weight(indices.clone(), codebooks.double(), scales.double())


def moved(tensors, device):
    return [tensor if tensor is None else tensor.to(device) for tensor in tensors]


def assert_product(y, x, dense, bias, case):
    expected = F.linear(x.double(), dense, bias if bias is None else bias.double())
    assert (y.dtype, y.shape) == (x.dtype, expected.shape), case
    # Against the size of the terms, since a lone sum can cancel.
    size = (x.double().square() @ dense.T.square()).sum().sqrt() + expected.norm()
    assert (y.to(expected) - expected).norm() <= ROUNDING[x.dtype] * size, case


@each_scheme
def test_matches_the_packages_dequantized_product(scheme, device):
    draw = random.Random(str(scheme))
    for tokens in [1, 1, 2, 3, 7, 8, 9, 16, 17, 33, 64, 65, 130, 300]:
        rows, groups = draw.choice([1, 16, 37, 300, 530]), draw.choice([1, 5, 32, 72, 96, 131])
        dtype = draw.choice(FLOATS)
        stored = draw.choice([dtype, dtype, dtype, *FLOATS])
        weight = moved(random_weight(rows, groups, scheme, stored), device)
        dense = dense_weight(*weight)
        x = torch.randn(tokens, dense.shape[1], dtype=dtype, device=device)
        bias = torch.randn(len(dense), dtype=stored, device=device) if tokens % 2 else None
        y = opkiln.aqlm_linear(x, *weight, bias)
        assert_product(y, x, dense, bias, (tokens, rows, groups, dtype, stored))


@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@each_scheme
def test_the_tuned_cuda_kernels_at_the_edges_of_their_blocks(scheme, dtype):
    """They take even rows and columns in 64s. The large sizes cut 16-bit codebooks into slices."""
    for rows, units in [(2, 1), (134, 3), (1030, 21), (4100, 70)]:
        groups = units * 64 // scheme[2]
        weight = moved(random_weight(rows, groups, scheme, dtype), "cuda")
        dense = dense_weight(*weight)
        for tokens in [1, 2, 4, 5, 8, 9, 16, 17, 64, 65, 257, 600]:
            x = torch.randn(tokens, dense.shape[1], dtype=dtype, device="cuda")
            bias = torch.randn(len(dense), device="cuda") if tokens % 2 else None
            y = opkiln.aqlm_linear(x, *weight, bias)
            assert_product(y, x, dense, bias, (tokens, rows, units))
            assert torch.equal(opkiln.aqlm_linear(x, *weight, bias), y)


@needs_cuda
@pytest.mark.parametrize("scheme", [it for it in SCHEMES if it[1] <= 8], ids=str)
def test_the_cuda_lookup_tables_at_the_edges_of_their_blocks(scheme):
    """They take rows of codes in 16s, from 80 up, with any dtypes."""
    draw = random.Random(str(scheme))
    for rows, groups in [(1, 80), (131, 128), (5001, 16 * 37), (9, 16 * 600), (40001, 80)]:
        for dtype in FLOATS:
            weight = moved(
                random_weight(rows, groups, scheme, draw.choice([dtype, *FLOATS])), "cuda"
            )
            dense = dense_weight(*weight)
            x = torch.randn(draw.choice([1, 1, 7]), dense.shape[1], dtype=dtype, device="cuda")
            bias = torch.randn(len(dense), device="cuda")
            assert_product(opkiln.aqlm_linear(x, *weight, bias), x, dense, bias, (rows, dtype))


@each_scheme
def test_gradients_are_those_of_the_dense_layer(scheme, device):
    for dtype, tokens, rows in zip(FLOATS, [1, 70, 9], [530, 150, 41], strict=True):
        weight = moved(random_weight(rows, 19, scheme, dtype), device)
        dense = dense_weight(*weight)
        x = torch.randn(2, tokens, dense.shape[1], dtype=dtype, device=device, requires_grad=True)
        bias = torch.randn(len(dense), device=device, requires_grad=True)
        grad = torch.randn(2, tokens, len(dense), dtype=dtype, device=device)
        opkiln.aqlm_linear(x, *weight, bias).backward(grad)
        assert relative_error(x.grad, grad.double() @ dense) < ROUNDING[dtype]
        assert relative_error(bias.grad, grad.double().sum((0, 1))) < 1e-6


def test_a_gradient_for_the_codebooks_is_refused():
    codes, codebooks, scales = random_weight(4, 2)
    y = opkiln.aqlm_linear(torch.ones(16), codes, codebooks.requires_grad_(), scales)
    with pytest.raises(RuntimeError, match="no gradient for codebooks"):
        y.sum().backward()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("bits", [8, 12, 15, 16])
def test_minus_one_is_the_last_entry(bits, dtype, device):
    codes = torch.full((1, 1, 1), -1, dtype=aqlm.utils.get_int_dtype(bits))
    codebooks = torch.zeros(1, 2**bits, 1, 8, dtype=dtype)
    codebooks[0, -1] = 1
    tensors = [torch.ones(8, dtype=dtype), codes, codebooks, torch.full((1, 1, 1, 1), 2.0)]
    assert opkiln.aqlm_linear(*moved(tensors, device)).tolist() == [16]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("scheme", [(2, 8, 8, 1), (1, 16, 8, 1)])
def test_any_strides_and_offsets(scheme, dtype, device):
    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)

    def spread(tensor):
        return torch.stack([tensor, tensor], dim=-1)[..., 1]

    weight = moved(random_weight(300, 64, scheme, dtype), device)
    for leading in [(), (2, 1, 3), (2, 70)]:
        tensors = [torch.randn(*leading, 512, dtype=dtype, device=device), *weight]
        for index in range(len(tensors)):
            for change in (shifted, spread):
                changed = [*tensors[:index], change(tensors[index]), *tensors[index + 1 :]]
                y = opkiln.aqlm_linear(*changed)
                assert_product(y, tensors[0], dense_weight(*weight), None, (leading, index))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("tokens", "rows", "groups"), [(0, 5, 4), (3, 0, 4), (1, 300, 0), (200, 5, 0)]
)
def test_empty_sizes(tokens, rows, groups, dtype, device):
    x = torch.ones(tokens, 8 * groups, dtype=dtype, device=device, requires_grad=True)
    bias = torch.randn(rows, dtype=dtype, device=device)
    y = opkiln.aqlm_linear(x, *moved(random_weight(rows, groups, dtype=dtype), device), bias)
    assert torch.equal(y, bias.expand(tokens, rows))
    y.sum().backward()
    assert torch.equal(x.grad, torch.zeros_like(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("scheme", [(2, 8, 8, 1), (1, 16, 8, 1)])
def test_a_nan_reaches_only_what_uses_it(scheme, dtype, device):
    codes, codebooks, scales = moved(random_weight(300, 40, scheme, dtype), device)
    codes[codes == 0] = 1
    codebooks[:, 0] = torch.nan  # What a kernel's padding would pick.
    for tokens in (2, 12, 140):
        x = torch.randn(tokens, 320, dtype=dtype, device=device)
        x[1, 0] = torch.nan
        spoiled = opkiln.aqlm_linear(x, codes, codebooks, scales).isnan()
        assert spoiled[1].all()
        assert spoiled.sum() == 300


def test_code2x8_lut_matmat_and_its_out_variant(device):
    op = torch.ops.opkiln.code2x8_lut_matmat
    x, codes, *rest = moved([torch.randn(2, 3, 64), *random_weight(24, 8), torch.ones(24)], device)
    expected = opkiln.aqlm_linear(x, codes, *rest)
    assert torch.equal(op(x, codes, *rest), expected)
    assert torch.equal(op(x, codes.view(torch.uint8), *rest), expected)
    assert torch.equal(op.out(x, codes, *rest, out=x.new_empty(0)), expected)
    with pytest.raises(RuntimeError, match=r"codebooks must have shape \[2, 256, 1, "):
        op(x, *moved(random_weight(24, 8, (2, 7, 8, 1)), device))


@pytest.mark.parametrize("name", ["aqlm_linear", "code2x8_lut_matmat"])
def test_opcheck(name):
    x, bias = torch.randn(2, 3, 64, requires_grad=True), torch.randn(24, requires_grad=True)
    results = torch.library.opcheck(
        getattr(torch.ops.opkiln, name).default, (x, *random_weight(24, 8), bias)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("codes", (8, 24, 2), r"input must have shape .*codes_columns \* codebooks_width is 192"),
        ("codes", (24, 8, 3), r"codebooks must have shape .*codes_per_group is 3, got \[2, "),
        ("codes", (24, 16), r"codes must have shape .*got \[24, 16\]"),
        ("codebooks", (2, 256, 1, 16), "input must have shape .*codebooks_width is 128"),
        ("codebooks", (2, 255, 1, 8), "codebooks must each have a power of two .* got 255"),
        ("codebooks", (2, 0, 1, 8), "codebooks must each have a power of two .* got 0"),
        ("codebooks", (2, 512, 1, 8), "codes must be int16 for codebooks of 512 entries, got int8"),
        ("codebooks", (2, 256, 2, 8), r"bias must have shape .*codebooks_height is 48, got \[24\]"),
        ("scales", (23, 1, 1, 1), r"scales must have shape .*codes_rows is 24, got \[23, "),
        ("scales", (24,), "scales must have shape"),
        ("bias", (25,), "bias must have shape"),
    ],
)
def test_shapes_that_disagree_are_named(name, shape, message):
    tensors = dict(zip(TENSORS, random_weight(24, 8), strict=True))
    tensors["bias"] = torch.zeros(24)
    tensors[name] = tensors[name].new_zeros(shape)
    with pytest.raises(RuntimeError, match=f"opkiln::aqlm_linear: {message}"):
        opkiln.aqlm_linear(torch.ones(1, 64), **tensors)
    if shape != (2, 256, 1, 16):  # A sound layer, for another input.
        with pytest.raises(ValueError, match=name):
            opkiln.AqlmLinear(**tensors)


def package_layer(rows, groups, scheme=SCHEMES[0]):
    books, bits, in_group, out_group = scheme
    sizes = (groups * in_group, rows * out_group, in_group, out_group, books, bits)
    layer = aqlm.QuantizedLinear(*sizes)
    tensors = (*random_weight(rows, groups, scheme), torch.randn(rows * out_group))
    layer.load_state_dict(dict(zip([*TENSORS, "bias"], tensors, strict=True)))
    return layer


def test_the_module_has_the_packages_state_dict():
    theirs = package_layer(24, 8, (1, 12, 8, 1))
    layer = opkiln.AqlmLinear(*random_weight(24, 8, (1, 12, 8, 1)), torch.zeros(24))
    layer.load_state_dict(theirs.state_dict())
    assert list(layer.state_dict()) == list(theirs.state_dict())
    assert repr(layer) == "AqlmLinear(in_features=64, out_features=24, bias=True, scheme=1x12g8)"
    x = torch.randn(3, 64)
    assert relative_error(pickle.loads(pickle.dumps(layer))(x), theirs(x)) < 2e-6
    assert relative_error(layer.half()(x.half()), theirs(x)) < 2e-3


@pytest.mark.skipif(importlib.util.find_spec("numba") is None, reason="numba is not installed")
@pytest.mark.parametrize("rows", [8, 24])
@pytest.mark.parametrize("has_run", [False, True])
def test_swap_restores_the_axes_that_the_package_exchanged(rows, has_run):
    model = torch.nn.Sequential(package_layer(rows, 8), torch.nn.ReLU())
    stored = copy.deepcopy(model.state_dict())
    x = torch.randn(3, 64)
    expected = F.linear(x, dense_weight(*(stored[f"0.{name}"] for name in TENSORS)).float())
    if has_run:
        model[0].prepare_matmul_op(x)  # Its first call, without numba's seconds of compiling.
        assert not torch.equal(model[0].codes, stored["0.codes"])
    assert opkiln.swap_aqlm_(model) == ["0"]
    assert opkiln.swap_aqlm_(model) == []
    torch.testing.assert_close(model.state_dict(), stored, rtol=0, atol=0)
    y = pickle.loads(pickle.dumps(model))(x)
    assert relative_error(y, (expected + stored["0.bias"]).relu()) < 2e-6


def test_swap_keeps_hooks():
    hooks = pytest.importorskip("accelerate.hooks")
    layer, x = package_layer(24, 8, (1, 12, 8, 1)), torch.randn(3, 64)
    layer.register_forward_hook(lambda module, inputs, output: -output)
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu", offload=True))
    expected = layer(x)
    assert opkiln.swap_aqlm_(layer) == [""]
    assert isinstance(layer, opkiln.AqlmLinear)
    assert relative_error(layer(x), expected) < 2e-6


def test_a_refused_swap_changes_nothing():
    model = torch.nn.Sequential(package_layer(24, 8), package_layer(24, 8))
    model[1].scales.data = torch.ones(23, 1, 1, 1)
    with pytest.raises(ValueError, match="1: codes, codebooks and scales must have shapes"):
        opkiln.swap_aqlm_(model)
    assert isinstance(model[0], aqlm.QuantizedLinear)
