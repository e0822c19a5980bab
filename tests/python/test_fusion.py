"""Export's passes put fused ops in any module's graph, and change no result."""

import collections
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import opkiln
from opkiln import passes
from opkiln._executorch.fusion.patterns import arguments_of
from support import Calls, needs_executorch, operators_in, relative_error, runner_outputs

attend = F.scaled_dot_product_attention
LOWEST = torch.finfo(torch.float32).min


def fused(module, *inputs, shapes=None, others=(), tolerance=2e-5):
    """Counts the ops that are left, having checked the results on `inputs` and each of `others`."""
    module = module.eval() if isinstance(module, nn.Module) else Calls(module)
    shapes = (shapes,) if shapes and isinstance(module, Calls) else shapes
    with torch.no_grad():
        program = passes.fuse_ops(torch.export.export(module, inputs, dynamic_shapes=shapes))
        for given in (inputs, *others):
            found, expected = program.module()(*given), module(*given)
            assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    calls = (it for it in program.graph.nodes if it.op == "call_function")
    return collections.Counter(it.target.__name__.split(".")[0] for it in calls)


def heads(x, count=4):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def merged(y):
    return y.transpose(1, 2).flatten(2)


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def quantized(module, **settings):
    opkiln.quantize_(module, **{"bits": 8, "activations": "float"} | settings)
    return module


@pytest.mark.parametrize(
    "function",
    [
        lambda x: merged(attend(*map(heads, x.chunk(3, -1)), is_causal=True)),
        lambda x: merged(attend(*x.unflatten(2, (3, 4, 4)).permute(2, 0, 3, 1, 4), scale=0.7)),
        lambda x: merged(
            attend(
                heads(x[..., :16] * 0.5),
                repeated(heads(x[..., 16:24], 2)) / 3,
                repeated(heads(x[..., 24:], 2)),
            )
        ),
        lambda x: merged(attend(heads(x), heads(x[..., :24], 2), heads(x, 2), enable_gqa=True)),
    ],
    ids=["chunks", "one view", "repeated keys", "grouped"],
)
def test_heads_are_read_and_written_in_place(function):
    shapes = ({0: Dim("batch", max=5), 1: Dim("tokens", max=40)},)
    others = [(torch.randn(1, 33, 48),), (torch.randn(4, 1, 48),)]
    assert fused(function, torch.randn(3, 7, 48), shapes=shapes, others=others) == {"_sdpa": 1}


def test_layouts_that_only_resemble_those_of_heads():
    def function(x, y):
        tiled = heads(x[..., :8], 2).repeat(1, 2, 1, 1)
        spread = heads(x[..., :8], 2)[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)
        untransposed = x.view(4, 4, 4, 4)
        interleaved = x.view(4, 4, 4, 4).permute(0, 3, 1, 2)
        by_time = heads(x.transpose(0, 1))
        return (
            attend(untransposed, tiled, spread).view(4, 4, 16),
            attend(interleaved, by_time, heads(x) * 2).permute(2, 0, 1, 3).flatten(2),
            attend(heads(x[:1]).expand(4, -1, -1, -1), heads(y[:, 1:]), heads(y[:, :-1])),
            attend(heads(y[..., ::2], 2), heads(x[..., -8:], 2), heads(x, 2).flip(2)),
            attend(x, y, y),
        )

    assert fused(function, torch.randn(4, 4, 16), torch.randn(4, 6, 16))["_sdpa"] == 5


@pytest.mark.parametrize("queries", [2, 30])
def test_masks_with_rows_that_hide_every_key(isa, queries):
    def function(q, k, seen):
        scores = q @ k.transpose(-1, -2) / 3
        lowest = torch.where(seen, 0, LOWEST)
        return (
            attend(q, k, k, seen),
            attend(q, k, k, lowest.expand(2, 3, -1, -1)),
            attend(q, k, k, seen[0, 0]),
            scores.masked_fill(~seen, -math.inf).softmax(-1) @ k,
            F.dropout((lowest + scores + q[..., :1]).softmax(3), training=False) @ k,
        )

    seen = torch.rand(2, 1, queries, 150) > 0.5
    seen[0, 0, 1] = False
    found = fused(function, torch.randn(2, 3, queries, 8), torch.randn(2, 3, 150, 8), seen)
    assert (found["_sdpa"], found["softmax"]) == (5, 0)


@pytest.mark.parametrize("queries", [2, 30])
def test_masked_fill_hides_a_score_that_is_nan(isa, queries):
    def cosine(q, k, v, padding):
        scores = q @ (k / k.norm(dim=-1, keepdim=True)).transpose(-1, -2)
        return scores.masked_fill(padding, -math.inf).softmax(-1) @ v

    k, v = torch.randn(2, 1, 2, 9, 8).unbind()
    padding = torch.arange(9) >= 6
    k[:, :, padding] = 0
    assert fused(cosine, torch.randn(1, 2, queries, 8), k, v, padding)["_sdpa"] == 1


def test_what_is_not_quite_a_pattern_is_left():
    def function(q, k, bias):
        scores = q @ k.transpose(-1, -2)
        weights = scores.softmax(-1)
        changed = (scores * 2).softmax(-1)
        changed[..., 0] = 0
        return (
            weights @ k,
            weights,
            changed @ k,
            scores.softmax(-2) @ k,
            ((scores + bias) * 2).softmax(-1) @ k,
            torch.add(scores, bias, alpha=2).softmax(-1) @ k,
            scores.masked_fill(bias > 0, -5).softmax(-1) @ k,
            (scores[:1] + bias).softmax(-1) @ k,
            attend(q, k[:1], k[:1]),
            F.layer_norm(q, (5, 5)),
            q * torch.rsqrt(k.pow(2).mean(-1, True) + 1e-6),
            q * torch.rsqrt(q.pow(2).mean(-2, True) + 1e-6),
        )

    found = fused(function, *torch.randn(3, 2, 3, 5, 5).unbind())
    assert not {"_sdpa", "_layer_norm", "_rms_norm"} & found.keys()


def test_norms_take_the_residual_unless_it_is_needed_sooner():
    def function(x, y, w):
        first, second, third = x + y, x - 1 + y, y * 2 + x
        early = second.cos()
        unit = third * torch.rsqrt(third.float().pow(2).mean(-1, keepdim=True) + 1e-3)
        return (
            F.layer_norm(first, (19,), w, -w) * first,
            F.layer_norm(second, (19,)) * early,
            F.layer_norm(x + w, (19,)),
            w * unit,
            F.rms_norm(x, (19,)),
        )

    found = fused(function, torch.randn(3, 19) + 5, torch.randn(3, 19), torch.randn(19))
    assert (found["_layer_norm"], found["_rms_norm"], found["add"], found["mul"]) == (3, 2, 2, 3)


class Activated(nn.Module):
    def __init__(self):
        super().__init__()
        names = ("relu", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "silu")
        self.functions = nn.ModuleList(transformers.activations.ACT2FN[it] for it in names)
        self.gate, self.up = nn.Linear(32, 48), nn.Linear(32, 48, bias=False)

    def forward(self, x):
        shared = self.up(x)
        gated = (self.functions[at](self.gate(x)) * self.up(x) for at in (2, 5))
        return (
            *(function(self.gate(x)) for function in self.functions),
            *gated,
            shared.relu(),
            shared,
        )


def test_activations_join_their_products(isa):
    found = fused(quantized(Activated()), torch.randn(37, 32) * 9)
    assert found == {"_linear_activation": 6, "_swiglu": 2, "linear": 3, "relu": 1}


class SelfAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(32, 32), nn.Linear(32, 32, bias=False), nn.Linear(32, 32)

    def forward(self, x):
        return merged(attend(heads(self.q(x)), heads(self.k(x)), heads(self.v(x))))


@pytest.mark.parametrize(
    ("rules", "products"),
    [({}, 1), ({"q": {"bits": 4}}, 2), ({"k": {"symmetric": False}}, 3)],
)
def test_only_projections_of_one_form_are_joined(rules, products):
    module = quantized(SelfAttention(), rules=rules)
    assert fused(module, torch.randn(2, 5, 32)) == {"linear": products, "_sdpa": 1}


def test_the_program_that_is_passed_stays_as_it_was():
    module, x = quantized(SelfAttention()), torch.randn(2, 5, 32)
    program = torch.export.export(module, (x,))
    names = set(program.state_dict)
    assert len(passes.fuse_ops(program).state_dict) < len(names)
    assert set(program.state_dict) == names
    assert_close(program.module()(x), module(x))


@pytest.mark.parametrize("weights", [False, True])
def test_multihead_attention(weights):
    layer = nn.MultiheadAttention(16, 4).eval().requires_grad_(False)

    def function(x, y, padding):
        return layer(x, y, y, padding, need_weights=weights)[0]

    inputs = torch.randn(5, 2, 16), torch.randn(7, 2, 16), torch.rand(2, 7) > 0.7
    assert fused(function, *inputs)["_sdpa"] == 1


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
        self.model = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        return self.model(ids, mask).last_hidden_state


@needs_executorch
def test_a_quantized_encoder_in_a_program(tmp_path):
    model, path = quantized(Encoder()).eval(), tmp_path / "encoder.pte"
    sizes = {0: Dim("batch", max=4), 1: Dim("tokens", max=40)}
    ids, mask = torch.randint(50, (3, 29)), torch.arange(29) < torch.tensor([[29], [4], [17]])
    opkiln.export(model, (ids[:2, :6], mask[:2, :6]), path, (sizes, sizes))
    fusions = {f"opkiln::_{it}" for it in ("sdpa", "layer_norm", "linear_activation")}
    assert operators_in(path) >= fusions
    assert relative_error(opkiln.load_program(path)(ids, mask)[0], model(ids, mask)) < 1e-5
    assert relative_error(runner_outputs(path, [ids, mask])[0], model(ids, mask)) < 1e-5


@needs_executorch
def test_a_program_can_be_left_unfused(tmp_path):
    opkiln.export(nn.LayerNorm(8), torch.randn(2, 8), tmp_path / "norm.pte", fuse=False)
    assert operators_in(tmp_path / "norm.pte") == {"aten::native_layer_norm"}


class Convolutions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(64, 70, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(70)
        for it in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var):
            nn.init.uniform_(it, 0.5, 2)
        self.shared = nn.Conv2d(70, 64, 3, padding=1)
        self.strided = nn.Conv2d(64, 64, 3, 2, 1)

    def forward(self, x):
        y = self.norm(self.first(x)).relu_()
        z = self.shared(y)
        return z, z.relu(), self.shared(y[:, :, 1:]), self.shared(y[:, :, :3]), self.strided(x)


def test_wide_3x3_convolutions_take_their_norm_and_relu():
    x, other = torch.randn(2, 64, 9, 10), torch.randn(3, 64, 9, 10)
    left = fused(Convolutions(), x, shapes=({0: Dim("images", max=4)},), others=[(other,)])
    assert (left["_conv3x3"], left["conv2d"], left["relu"]) == (3, 2, 1)
    assert not any("batch_norm" in name for name in left)


@pytest.mark.parametrize(("inputs", "count"), [(8192, 1), (4096, 0)])
def test_only_a_long_float_product_leaves_xnnpack(inputs, count):
    assert fused(nn.Linear(inputs, 5), torch.randn(11, inputs))["_dense_linear"] == count


@needs_executorch
def test_a_program_convolves_as_many_rows_as_it_finds(tmp_path):
    layer, path = nn.Conv2d(64, 64, 3, padding=1), tmp_path / "head.pte"
    head = Calls(lambda x, scores: layer(x[scores > 0]).relu())
    head.layer, x = layer, torch.randn(3, 64, 7, 7)
    opkiln.export(head, (x, torch.tensor([1.0, -1, 1])), path)
    assert "opkiln::_conv3x3" in operators_in(path)
    for scores in (torch.ones(3), -torch.ones(3)):
        assert_close(opkiln.load_program(path)(x, scores)[0], head(x, scores), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("activations", ["int8", "float"])
def test_attention_may_round_only_what_is_already_coarse(activations):
    module = nn.TransformerEncoderLayer(32, 4, 32, batch_first=True).eval()
    with torch.no_grad():
        program = torch.export.export(
            quantized(module, activations=activations), (torch.randn(1, 5, 32),)
        )
        graph = passes.fuse_ops(program).graph
    (node,) = graph.find_nodes(op="call_function", target=torch.ops.opkiln._sdpa.default)
    assert arguments_of(node)["may_round"] == (activations == "int8")
