"""What only a GPU can get wrong. tools/gpu.sh also runs these on the sm_80 path, and sanitized."""

import copy
import dataclasses
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import opkiln
from support import FLOATS, needs_cuda, relative_error, run_python

pytestmark = needs_cuda

HALVES = [torch.float16, torch.bfloat16]
ROUNDING = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
# One count for each kernel, and for each size of its blocks.
TOKENS = [1, 7, 16, 30, 64, 100, 300]
FORMS = ["symmetric", "offsets", "zeros", "zero_point", "bfloat16", "float32", "super", "permuted"]


def stored_weight(n, k, bits=4, group_size=128, form="symmetric"):
    """Random contents in one of the stored forms. Even the padding is random."""
    row_tiles = -(-n // 16)
    shape = (row_tiles, -(-k // group_size), 16)

    def floats(*sizes, dtype=torch.float16):
        return (torch.randn(sizes) / 2**bits).to(dtype)

    fields = {"scales": floats(*shape)}
    if form in ("bfloat16", "float32"):
        fields["scales"], fields["offsets"] = floats(2, *shape, dtype=getattr(torch, form)).unbind()
    elif form == "offsets":
        fields["offsets"] = floats(*shape)
    elif form == "zeros":
        fields["zeros"] = torch.randint(2**bits, shape, dtype=torch.uint8)
    elif form == "zero_point":
        fields["zero_point"] = random.Random(n + k).randrange(2**bits)
    elif form == "super":
        steps = torch.randint(-128, 128, (2, *shape), dtype=torch.int8)
        fields["scales"], fields["offsets"] = steps.unbind()
        fields["super_scales"] = floats(row_tiles, -(-k // 256), 2, 16) / 16
    elif form == "levels":
        fields["levels"] = 4 * torch.randn(16)
    elif form == "nf4":
        fields["scales"] = floats(*shape, dtype=torch.float32)
    elif form == "iq4_xs_super":
        fields["scales"] = torch.randint(-32, 32, shape, dtype=torch.int8)
        fields["super_scales"] = floats(row_tiles, -(-k // 256), 1, 16) / 16
    elif form == "nvfp4_super":
        fields["super_scales"] = torch.randn(row_tiles, -(-k // 256), 1, 16)
    elif form == "permuted":
        fields["permutation"] = torch.randperm(k, dtype=torch.int32)
    codes = torch.randint(-(2**31), 2**31, (row_tiles, -(-k // 32), bits, 16), dtype=torch.int32)
    sizes = {"out_features": n, "in_features": k, "bits": bits, "group_size": group_size}
    return opkiln.PackedWeight(codes=codes, **sizes, **fields)


def check_both_directions(qw, dense, m, dtype, note=None):
    x = torch.randn(m, qw.in_features, dtype=dtype, device="cuda", requires_grad=True)
    bias = torch.randn(qw.out_features, device="cuda")
    y = opkiln.linear(x, qw, bias)
    grad = torch.randn_like(y)
    y.backward(grad)
    for actual, given, matrix, added in [(y, x, dense.T, bias), (x.grad, grad, dense, 0)]:
        expected = given.double() @ matrix + added
        # Token by token, so that one bad edge can't hide; against the terms, since sums can cancel.
        terms = (given.double().square() @ matrix.square()).sum(1).sqrt()
        errors = (actual.double() - expected).norm(dim=1) / expected.norm(dim=1).maximum(terms)
        assert errors.max() < ROUNDING[dtype], (note, m, dtype)


def check_every_kernel(bits, form, **fields):
    draw = random.Random(f"{bits} {form}")
    groups = [16, 32, 128, 256] if "super" in form else [16, 32, 64, 96, 128, 384, 4096]
    for m in TOKENS:
        n, k = draw.choice([130, 264, 517]), draw.choice([160, 1000, 2304])
        qw = dataclasses.replace(stored_weight(n, k, bits, draw.choice(groups), form), **fields)
        dense = qw.dequantize().cuda()
        qw = qw.to("cuda")
        assert torch.equal(qw.dequantize(), dense), qw
        for dtype in FLOATS:
            check_both_directions(qw, dense.double(), m, dtype, qw)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_kernel_takes_every_form(bits, form):
    check_every_kernel(bits, form)


@pytest.mark.parametrize(
    "form", [*(it for it in FORMS if "zero" not in it), "nf4", "iq4_xs_super", "nvfp4_super"]
)
def test_every_kernel_takes_levels(form):
    check_every_kernel(4, form, levels=4 * torch.randn(16))


@pytest.mark.parametrize("unit", [2.0**-30, 1, 2.0**22])
@pytest.mark.parametrize("dtype", FLOATS)
def test_each_code_gets_its_own_level_of_any_size(dtype, unit):
    levels = torch.randperm(255)[:16].sub(127) * unit
    codes = torch.randint(16, (48, 128), dtype=torch.uint8)
    qw = opkiln.pack_weight(codes, torch.full((48, 4), 1 / unit), levels=levels).to("cuda")
    for m in (1, 8, 16, 64, 128):
        y = opkiln.linear(torch.eye(m, 128, dtype=dtype, device="cuda"), qw)
        assert torch.equal(y.float(), qw.dequantize().T[:m])


@pytest.mark.parametrize(
    ("bits", "form"),
    [
        (2, "symmetric"),
        (3, "symmetric"),
        (3, "offsets"),
        (4, "symmetric"),
        (4, "offsets"),
        (4, "levels"),
    ],
)
@pytest.mark.parametrize(
    ("n", "k", "group_size"), [(4096, 4096, 128), (14336, 1024, 32), (1024, 14336, 128)]
)
def test_layers_of_real_models(n, k, group_size, bits, form):
    qw = stored_weight(n, k, bits, group_size, form).to("cuda")
    dense = qw.dequantize().double()
    for m in [*TOKENS, 1100]:
        for dtype in HALVES:
            check_both_directions(qw, dense, m, dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_run_gives_the_same_bits(dtype):
    qw = stored_weight(1024, 8192, form="offsets").to("cuda")
    for m in TOKENS:
        x = torch.randn(m, 8192, dtype=dtype, device="cuda", requires_grad=True)
        results = [opkiln.linear(x, qw) for _ in range(20)]
        gradients = [torch.autograd.grad(y, x, results[0])[0] for y in results]
        assert all(torch.equal(y, results[0]) for y in results)
        assert all(torch.equal(gradient, gradients[0]) for gradient in gradients)


@pytest.mark.parametrize("m", TOKENS)
def test_float16_partial_sums_never_overflow(m):
    """The first half of each sum is 8e8, and the second takes it back."""
    codes = torch.full((32, 4096), 15, dtype=torch.uint8)
    codes[:, 2048:] = 1
    qw = opkiln.pack_weight(codes, torch.ones(32, 32).half(), group_size=128).to("cuda")
    x = torch.full((m, 4096), 57344, dtype=torch.float16, device="cuda")
    x[:, 0] -= 1024
    assert (opkiln.linear(x, qw) == -7 * 1024).all()


@pytest.mark.parametrize(
    ("scale", "stored", "value", "dtype"),
    [
        (2.0**15, torch.float16, 1.0, torch.bfloat16),
        (2.0**-24, torch.float16, 2.0**-60, torch.bfloat16),
        (2.0**100, torch.bfloat16, 1.0, torch.bfloat16),
        (2.0**-100, torch.float32, 1.0, torch.bfloat16),
        (2.0**20, torch.float32, 2.0**-20, torch.float16),
        (2.0**-30, torch.float32, 2.0**15, torch.float16),
    ],
)
def test_extreme_scales_keep_their_range(scale, stored, value, dtype):
    codes = torch.zeros(16, 256, dtype=torch.uint8)
    qw = opkiln.pack_weight(codes, torch.full((16, 8), scale, dtype=stored)).to("cuda")
    for m in (1, 100):
        y = opkiln.linear(torch.full((m, 256), value, dtype=dtype, device="cuda"), qw)
        assert (y == -8 * 256 * scale * value).all()


def test_views_at_any_offset():
    def shifted(tensor):
        storage = tensor.new_empty(tensor.numel() + 1)
        return storage[1:].view(tensor.shape).copy_(tensor)

    qw = stored_weight(100, 512, form="zeros").to("cuda")
    moved = {name: shifted(getattr(qw, name)) for name in ("codes", "scales", "zeros")}
    b = torch.randint(256, (100, 256), dtype=torch.uint8, device="cuda")
    pairs = torch.randn(4, 100, 2, device="cuda").half()
    for m in TOKENS:
        x = torch.randn(m, 512, device="cuda").half()
        y = opkiln.linear(shifted(x), dataclasses.replace(qw, **moved))
        assert torch.equal(y, opkiln.linear(x, qw))
        y = opkiln.int4mv(shifted(x), shifted(b), 128, shifted(pairs))
        assert relative_error(y, opkiln.int4mv(x, b, 128, pairs)) < 1e-3


@pytest.mark.parametrize("dtype", FLOATS)
def test_tokens_are_rounded_as_on_the_cpu(dtype):
    qw = stored_weight(200, 1000, form="permuted")
    for m in TOKENS:
        x = (3 * torch.randn(m, 1000) + 1).to(dtype)
        y = opkiln.linear(x.cuda(), qw.to("cuda"), None, "int8_per_token")
        expected = opkiln.linear(x.float(), qw, None, "int8_per_token")
        assert relative_error(y, expected) < ROUNDING[dtype], m


def test_threads_share_the_kernels():
    """These weights use one kernel with different amounts of shared memory."""
    x = torch.randn(16, 1024, dtype=torch.float16, device="cuda")
    weights = [stored_weight(256, 1024, bits).to("cuda") for bits in (5, 6, 7, 8)]

    def repeat(qw):
        return [opkiln.linear(x, qw) for _ in range(500)][-1]

    with ThreadPoolExecutor(len(weights)) as pool:
        for qw, y in zip(weights, pool.map(repeat, weights), strict=True):
            assert torch.equal(y, opkiln.linear(x, qw))


@pytest.mark.parametrize("dtype", FLOATS)
def test_int4mv_agrees_with_the_cpu(dtype):
    b = torch.randint(256, (1000, 1024), dtype=torch.uint8)
    for m, group_size in zip(TOKENS, [128, 32, 16, 96, 128, 16, 32], strict=True):
        pairs = (torch.randn(-(-2048 // group_size), 1000, 2) / 8).to(dtype)
        a = torch.randn(m, 2048, dtype=dtype)
        y = opkiln.int4mv(a.cuda(), b.cuda(), group_size, pairs.cuda())
        assert relative_error(y, opkiln.int4mv(a.float(), b, group_size, pairs)) < ROUNDING[dtype]


def test_bad_indices_give_zeros():
    qw = stored_weight(10, 64).to("cuda")
    rows = opkiln.embedding(torch.tensor([10, -1, 2**40, 3], device="cuda"), qw)
    assert not rows[:3].any()
    assert torch.equal(rows[3], qw.dequantize()[3])


def test_a_damaged_permutation_stays_in_bounds():
    qw = stored_weight(32, 64, form="permuted").to("cuda")
    lost = qw.permutation[:2].tolist()
    dense = qw.dequantize()
    dense[:, lost] = 0
    qw.permutation[:2] = torch.tensor([-1, 2**30])
    assert torch.equal(qw.dequantize(), dense)
    check_both_directions(qw, dense.double(), 20, torch.float16)


@pytest.mark.parametrize("m", TOKENS)
def test_a_graph_sees_what_each_earlier_kernel_wrote(m):
    """Kernels start early, and here each one's input or scales are the output of the last."""
    qw = stored_weight(2048, 2048).to("cuda")
    qw.scales.div_(8)
    x = torch.randn(m, 2048, dtype=torch.float16, device="cuda")
    seed = torch.randn(16, 2048, dtype=torch.float16, device="cuda") / 256

    def chain(pause):
        y = x
        for _ in range(3):
            scales = opkiln.linear(seed, qw).view(qw.scales.shape)
            pause()
            y = opkiln.linear(y, dataclasses.replace(qw, scales=scales))
            pause()
            y = opkiln.linear(y, qw)
            pause()
        return y

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(5):
        x.normal_()
        seed.neg_()
        graph.replay()
        assert torch.equal(result, chain(torch.cuda.synchronize))
        assert result.any()


@pytest.mark.parametrize("m", [1, 30])
def test_a_graph_sees_the_levels_that_the_last_kernel_wrote(m):
    qw, source = stored_weight(2048, 2048).to("cuda"), stored_weight(16, 2**16).to("cuda")
    x = torch.randn(m, 2048, dtype=torch.bfloat16, device="cuda")
    seed = torch.randn(2**16, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        tabled = dataclasses.replace(qw, levels=opkiln.linear(seed, source))
        result = opkiln.linear(x, tabled)
    for _ in range(5):
        seed.normal_()
        graph.replay()
        assert relative_error(result, x.float() @ tabled.dequantize().T) < 8e-3


def test_work_goes_to_the_current_stream_and_waits_for_nothing():
    qw = stored_weight(256, 256).to("cuda")
    x = torch.zeros(40, 256, dtype=torch.bfloat16, device="cuda")
    expected = opkiln.linear(x + 1, qw)
    x.add_(0)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        opkiln.linear(x, qw)  # The allocator may wait the first time that it sees a stream.
        torch.cuda._sleep(2**29)
        y = opkiln.linear(x.add_(1), qw)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, expected)


def test_compiled_with_cuda_graphs():
    layer = torch.nn.Linear(256, 128)
    opkiln.quantize_(layer)
    layer = layer.to("cuda", torch.bfloat16)
    compiled = torch.compile(layer, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(20, 256, dtype=torch.bfloat16, device="cuda")
        with torch.no_grad():
            assert torch.equal(compiled(x), layer(x))


def test_more_results_than_32_bits_can_count():
    if torch.cuda.mem_get_info()[0] < 2**33:
        pytest.skip("it needs 8 GB")
    qw = stored_weight(2**16, 32).to("cuda")
    x = torch.randn(2**15 + 8, 32, dtype=torch.bfloat16, device="cuda")
    assert relative_error(opkiln.linear(x, qw)[-8:], x[-8:].float() @ qw.dequantize().T) < 6e-3


def test_a_moved_model_gives_the_logits_of_the_cpu():
    sizes = {"vocab_size": 1000, "hidden_size": 256, "intermediate_size": 688}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    model = transformers.LlamaForCausalLM(config).eval()
    opkiln.quantize_(model, activations="float")
    for length in (1, 100):
        tokens = torch.randint(1000, (1, length))
        with torch.no_grad():
            expected = model(tokens).logits
            for dtype in FLOATS:
                logits = copy.deepcopy(model).to("cuda", dtype)(tokens.cuda()).logits
                assert relative_error(logits, expected) < 3 * ROUNDING[dtype], dtype


def test_mixed_devices_and_bad_switches_are_named():
    with pytest.raises(RuntimeError, match="codes must be on the same device"):
        opkiln.linear(torch.ones(1, 32, device="cuda"), stored_weight(16, 32))
    code = """
        import opkiln, torch
        w = torch.ones(16, 32, device="cuda")
        try:
            opkiln.linear(w, opkiln.quantize_weight(w))
        except RuntimeError as error:
            print(error)
    """
    assert "OPKILN_CUDA_ISA must be sm80 or sm90a" in run_python(code, OPKILN_CUDA_ISA="sm70")
