"""The CUDA kernels of a mixture of experts, against PyTorch in float64."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from test_cuda import FORMS, HALVES, ROUNDING, stored_weight

import opkiln
from support import FLOATS, needs_cuda, relative_error

pytestmark = needs_cuda

ops = torch.ops.opkiln
SLOPE, LIMIT = 1.7, 2.5


def gated(products, gate):
    if gate == "clamped":
        gates, ups = products[..., 0::2].clamp(max=LIMIT), products[..., 1::2].clamp(-LIMIT, LIMIT)
        return gates * torch.sigmoid(SLOPE * gates) * (ups + 1)
    gates, ups = products.chunk(2, -1)
    return (F.silu(gates) if gate == "silu" else F.gelu(gates, approximate="tanh")) * ups


class Experts:
    def __init__(self, count, rows, columns, *form, permutes=False, activations="float"):
        self.count, self.rows, self.columns = count, rows, columns
        weight = stored_weight(count * rows, columns, *form).to("cuda")
        self.stack = weight.dequantize().view(count, rows, columns)
        self.bias = torch.randn(count, rows, device="cuda")
        orders = None
        if permutes:
            orders = torch.rand(count, columns, device="cuda").argsort()
            self.stack = self.stack.scatter(2, orders[:, None].expand_as(self.stack), self.stack)
            orders = orders.int()
        self.settings = (count, self.bias, orders, activations)
        self.weight = weight.op_arguments()

    def call(self, op, x, chosen, *own):
        return op(x, chosen, *self.settings, *own, *self.weight)

    def products(self, x, chosen):
        x = x.double() if x.dim() == 3 else x.double()[:, None].expand(-1, chosen.shape[1], -1)
        found = x.new_zeros(*chosen.shape, self.rows)
        for expert in set(chosen.flatten().tolist()) & set(range(self.count)):
            own = chosen == expert
            found[own] = x[own] @ self.stack[expert].double().T + self.bias[expert]
        return found

    def check(self, chosen, dtype, gate="silu", most=None):
        """Each of the three ops, token by token, so that one bad edge can't hide."""
        tokens, top_k = chosen.shape
        x, each = (
            (torch.randn(*shape, self.columns, device="cuda") * 4 / self.columns**0.5).to(dtype)
            for shape in ([tokens], [tokens, top_k])
        )
        shares, shared_share = (torch.rand(tokens, it, device="cuda") for it in (top_k, 1))
        shared = torch.randn(tokens, self.rows, device="cuda").to(dtype)
        products = self.products(x, chosen)
        mixed = (self.products(each, chosen) * shares[..., None]).sum(1) + shared * shared_share
        for op, given, own, expected in [
            (ops._expert_linear, x, (), products),
            (ops._expert_linear_gate, x, (gate, SLOPE, LIMIT), gated(products, gate)),
            (ops._expert_linear_mix, each, (shares, shared, shared_share), mixed),
        ]:
            found = self.call(op, given, chosen, *own)
            assert torch.equal(found, self.call(op, given, chosen, *own))
            errors = (found - expected).flatten(1).norm(dim=1)
            errors /= expected.flatten(1).norm(dim=1).clamp(min=1e-9)
            # A large up magnifies the rounding of a gate near zero.
            slack = 4 if op == ops._expert_linear_gate else 2
            assert errors.max() < (most or slack * ROUNDING[dtype]), (op, tokens, dtype, gate)


def routing(tokens, top_k, count):
    """Some experts get many tokens, and some none."""
    return (torch.rand(tokens, top_k, device="cuda") ** 3 * count).long()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("bits", range(1, 9))
def test_every_width_and_form(bits, form):
    draw = random.Random(f"{bits} {form}")
    group_size = draw.choice([16, 32, 128] if form == "super" else [16, 32, 96, 128])
    rows, columns = draw.choice([48, 96, 288]), draw.choice([160, 1000, 2304])
    experts = Experts(5, rows, columns, bits, group_size, form)
    for tokens, dtype in itertools.product([1, 2, 70], FLOATS):
        experts.check(routing(tokens, 3, 5), dtype, draw.choice(["silu", "gelu_tanh", "clamped"]))


@pytest.mark.parametrize("group_size", [16, 32])
def test_a_table_of_levels(group_size):
    experts = Experts(5, 96, 1000, 4, group_size, "levels")
    for tokens, dtype in itertools.product([1, 2, 70], FLOATS):
        experts.check(routing(tokens, 3, 5), dtype)


@pytest.mark.parametrize(
    ("count", "top_k", "rows", "columns"),
    [(128, 8, 256, 2048), (128, 8, 512, 768), (8, 2, 1024, 4096), (300, 40, 32, 64)],
)
def test_any_number_of_tokens(count, top_k, rows, columns):
    experts = Experts(count, rows, columns)
    for tokens, dtype in zip([1, 4, 9, 32, 200, 1100], itertools.cycle(HALVES)):
        experts.check(routing(tokens, top_k, count), dtype)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("tokens", [1, 50])
def test_each_experts_own_permutation_and_rounded_tokens(tokens, dtype):
    chosen = routing(tokens, 2, 4)
    Experts(4, 64, 200, permutes=True).check(chosen, dtype)
    for permutes in (False, True):
        experts = Experts(4, 64, 200, permutes=permutes, activations="int8_per_token")
        experts.check(chosen, dtype, most=0.03)


@pytest.mark.parametrize("tokens", [2, 50])
def test_a_bad_expert_gives_zeros(tokens):
    chosen = routing(tokens, 3, 4)
    chosen[0] = torch.tensor([-1, 4, 2**32 + 1])
    chosen[1, 1] = -(2**40)
    for permutes, gate in [(False, "silu"), (True, "clamped")]:
        Experts(4, 64, 200, permutes=permutes).check(chosen, torch.bfloat16, gate)


@pytest.mark.parametrize(("tokens", "top_k", "columns"), [(0, 2, 64), (3, 0, 64), (3, 2, 0)])
def test_empty_sizes(tokens, top_k, columns):
    weight = opkiln.quantize_weight(torch.randn(64, columns)).to("cuda").op_arguments()
    x, bias = torch.randn(tokens, columns, device="cuda"), torch.randn(2, 32, device="cuda")
    chosen, shares = routing(tokens, top_k, 2), torch.ones(tokens, top_k, device="cuda")
    y = ops._expert_linear_mix(x, chosen, 2, bias, None, "float", shares, None, None, *weight)
    assert torch.equal(y, bias[chosen].sum(1))


@pytest.mark.parametrize("scoring", ["softmax", "softmax_of_chosen", "sigmoid"])
@pytest.mark.parametrize(
    ("count", "top_k", "width"),
    [(1, 1, 64), (8, 2, 4096), (37, 37, 100), (128, 8, 2048), (300, 70, 2888), (600, 3, 72)],
)
def test_routing(count, top_k, width, scoring):
    for dtype, stored in [*zip(FLOATS, FLOATS, strict=True), (torch.bfloat16, torch.float32)]:
        x = torch.randn(1100, width, device="cuda").to(dtype)
        weight = (torch.randn(count, width, device="cuda") / width**0.5).to(stored)
        bias = torch.randn(count, device="cuda").to(stored)
        scales = torch.rand(count, device="cuda")
        chosen, shares = ops._route(x, weight, bias, top_k, scoring, scales)
        logits = F.linear(x.double(), weight.double(), bias.double())
        own = logits.gather(1, chosen)
        assert (own - logits.topk(top_k).values).abs().max() < 1e-4
        assert chosen.sort().values.diff().all()
        expected = {
            "softmax": logits.softmax(1).gather(1, chosen),
            "softmax_of_chosen": own.softmax(1),
            "sigmoid": own.sigmoid(),
        }
        assert relative_error(shares, expected[scoring] * scales[chosen]) < 1e-5
        for tokens in (1, 19):
            few = ops._route(x[-tokens:].clone(), weight, bias, top_k, scoring, scales)
            assert torch.equal(few[0], chosen[-tokens:])
            assert torch.equal(few[1], shares[-tokens:])


@pytest.mark.parametrize("count", [5, 100, 200])
def test_equal_logits_and_nan_choose_the_first_experts(count):
    x = torch.tensor([[0.0], [1.0], [torch.nan]], device="cuda").expand(-1, 64).bfloat16()
    chosen, shares = ops._route(x, x.new_ones(count, 64), None, 4, "softmax_of_chosen")
    assert chosen.tolist() == [[0, 1, 2, 3]] * 3
    assert (shares[:2] == 0.25).all()
    assert shares[2].isnan().all()


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_cuda_graph_follows_a_new_routing(tokens):
    first, second = Experts(20, 128, 256), Experts(20, 256, 64)
    router = torch.randn(20, 256, device="cuda").bfloat16()
    x = torch.zeros(tokens, 256, device="cuda").bfloat16()

    def step():
        chosen, shares = ops._route(x, router, None, 4, "softmax")
        hidden = first.call(ops._expert_linear_gate, x, chosen, "silu", 0, 0)
        return second.call(ops._expert_linear_mix, hidden, chosen, shares, None, None)

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = step()
    for _ in range(3):
        x.normal_()
        graph.replay()
        assert torch.equal(y, step())
