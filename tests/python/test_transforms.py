"""Under each of PyTorch's transforms, an op is right or raises. check_op covers single ones."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call, grad, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import opkiln


@pytest.fixture(params=["linear", "F.linear", "layer", "erfinv", "user's"])
def pair(request, sample):
    """One of the ways to reach an op, and the same function in PyTorch."""
    packed, bias = opkiln.quantize_weight(torch.randn(8, 8)), torch.randn(8)
    w = packed.dequantize()
    return {
        "linear": (lambda x: opkiln.linear(x, packed, bias), lambda x: F.linear(x, w, bias)),
        "F.linear": (lambda x: F.linear(x, packed), lambda x: F.linear(x, w)),
        "layer": (opkiln.QuantizedLinear(packed, bias, "float"), lambda x: F.linear(x, w, bias)),
        "erfinv": (opkiln.erfinv, torch.erfinv),
        "user's": (lambda x: sample.affine(x, 3.0, bias), lambda x: x * 3 + bias),
    }[request.param]


def backward_of(function):
    def gradient(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad((function(x).sin() + x).sum(), x)[0]

    return gradient


def loss_of(function):
    return lambda x: function(x).sin().sum()


def batched_backward(function):
    def gradients(x):
        y = function(x := x.clone().requires_grad_())
        return torch.autograd.grad(y, x, torch.stack([y, -2 * y]), is_grads_batched=True)[0]

    return gradients


def through_a_closure(function):
    """Only the outer level differentiates the op's input."""
    return grad(lambda x: grad(lambda y: (function(x) * y.sin()).sum())(x.detach()).sum())


def without_grad(function):
    return grad(lambda x: (torch.no_grad()(function)(x) * x).sum())


TRANSFORMS = {
    "vmap": lambda f: backward_of(vmap(f)),
    "vmap of the middle": lambda f: backward_of(vmap(f, 1, 1)),
    "nested vmap": lambda f: backward_of(vmap(vmap(f))),
    "grad": lambda f: grad(loss_of(f)),
    "grad of vmap": lambda f: grad(loss_of(vmap(f))),
    "vmap of grad": lambda f: vmap(grad(loss_of(f))),
    "vjp": lambda f: lambda x: vjp(f, x)[1](x),
    "jacrev": jacrev,
    "batched backward": batched_backward,
    "closure": through_a_closure,
    "no_grad inside": without_grad,
    "functionalize": torch.func.functionalize,
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_reverse_mode_and_batching(pair, transform):
    x = torch.rand(3, 2, 8) - 0.5
    assert_close(*(transform(function)(x) for function in pair))


def test_a_refused_call_leaves_autograd_on():
    with pytest.raises(RuntimeError, match="x must be") as caught:
        opkiln.erfinv(torch.ones(2, dtype=torch.int64))
    assert caught.traceback and torch.ones(1, requires_grad=True).sin().grad_fn is not None


def test_compiled_transforms(sample):
    def gradients(function):
        return vmap(grad(loss_of(function)))

    x = torch.rand(3, 8) - 0.5
    compiled = torch.compile(gradients(opkiln.erfinv), backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), gradients(torch.erfinv)(x))


def with_a_dual(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_forward_mode_is_refused(pair, mode):
    function, x = pair[0], torch.rand(2, 8) - 0.5
    for attempt in (
        lambda: with_a_dual(function, x),
        lambda: jvp(function, (x,), (x,)),
        lambda: jvp(vmap(function), (x,), (x,)),
        lambda: jacfwd(function)(x),
        lambda: torch.func.hessian(loss_of(function))(x),
    ):
        with mode(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            attempt()


def test_forward_mode_passes_by_an_op_that_has_no_tangent(pair):
    x = torch.rand(2, 8) - 0.5
    assert_close(jvp(lambda y: pair[0](x) * y, (x,), (x,))[1], pair[1](x) * x)


def test_a_second_derivative_is_refused(pair):
    with pytest.raises(RuntimeError, match="has no gradient for"):
        grad(lambda x: grad(loss_of(pair[0]))(x).sum())(torch.rand(8) - 0.5)


def test_gradients_for_each_sample_of_a_quantized_model():
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 8))
    opkiln.quantize_(model[2], activations="float")
    parameters, x = dict(model.named_parameters()), torch.randn(5, 4)
    gradient = grad(lambda values, row: functional_call(model, values, row).square().sum())
    each = vmap(gradient, (None, 0))(parameters, x)
    expected = torch.autograd.grad(model(x[3]).square().sum(), list(parameters.values()))
    assert_close([it[3] for it in each.values()], list(expected))


def test_vmap_keeps_samples_apart(sample):
    x = torch.randn(3, 4)
    assert_close(vmap(sample.running_sum)(x), x.cumsum(1))
    assert_close(vmap(lambda bias: sample.affine(x, 1, bias))(x), x + x[:, None])
    joined = vmap(lambda part: sample.join([x, part[None]])[0])(x)
    assert_close(joined, torch.stack([torch.cat([x, row[None]]) for row in x]))
    with pytest.raises(RuntimeError, match=r"x must have shape \[..., C\]"):
        vmap(lambda number: sample.affine(number, 2))(x[0])
    with pytest.raises(RuntimeError, match="size differs between samples"):
        vmap(sample.positives)(torch.tensor([[1.0, 1], [1, -1]]))


def test_ops_without_a_gradient_raise_under_every_transform(sample):
    def written(x):
        total = torch.zeros_like(x)
        sample.accumulate(total, x)
        return total

    x = torch.ones(2, 3)
    assert_close(vmap(written)(x), x)
    for function in (sample.running_sum, written):
        for attempt in (backward_of(vmap(function)), vmap(grad(loss_of(function)))):
            with pytest.raises(RuntimeError, match="no gradient"):
                attempt(x)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            jvp(function, (x[0],), (x[0],))
    with pytest.raises(RuntimeError, match="vmap must map over total"):
        vmap(lambda row: sample.accumulate(x[0], row))(x)


def test_out_variants_refuse_derivatives(sample):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no gradient with out="):
        sample.affine.out(x, 2, out=torch.empty(3))
    with pytest.raises(NotImplementedError, match="forward-mode"):
        with_a_dual(lambda dual: sample.affine.out(dual, 2, out=torch.empty(3)), x.detach())


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(device, mode, dtype):
    layer = opkiln.QuantizedLinear(opkiln.quantize_weight(torch.randn(8, 32)), torch.randn(8))
    layer, x = layer.to(device), torch.randn(2, 32, device=device)
    with mode(), torch.autocast(device, dtype):
        y = layer(x)
        assert opkiln.linear(x, layer.weight).dtype == dtype
        assert opkiln.erfinv(x).dtype == torch.float32
    assert_close(y, layer(x.to(dtype)), rtol=0, atol=0)


def test_autocast_gives_an_op_the_dtypes_that_it_takes(sample):
    x, bias = torch.randn(2, 3).bfloat16().requires_grad_(), torch.randn(3)
    total = torch.zeros(3)
    with torch.autocast("cpu", torch.bfloat16):
        y = sample.affine(x, 2, bias)
        assert_close(sample.running_sum(x[0]), x[0].float().cumsum(0))
        sample.accumulate(total, x[0].detach())
    assert_close(y, x.float() * 2 + bias)
    assert_close(total, x[0].float())
    assert_close(torch.autograd.grad(y.sum(), x)[0], torch.full_like(x, 2))
