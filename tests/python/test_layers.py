"""A quantized layer is still its layer."""

import copy
import operator
import pickle
import sys

import architectures
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from checkpoint_support import DATA, TOKENS, logits, tiny_model, weights_of
from torch import nn

import opkiln
from support import relative_error


class Scaled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * torch.tensor(3, dtype=self.weight.dtype)


class Doubled(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


def quantized(layer, **scheme):
    opkiln.quantize_(layer, **scheme)
    return layer


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_reading_the_weight_gives_its_values(mode):
    layer = quantized(nn.Linear(64, 24).bfloat16())
    assert isinstance(layer, nn.Linear)
    assert isinstance(quantized(nn.Embedding(5, 32)), nn.Embedding)
    with mode():
        w, x = layer.weight, torch.randn(3, 64).bfloat16()
        values = layer.packed.weight().dequantize().bfloat16()
        assert (w.dtype, w.shape, w.bits, w.requires_grad) == (x.dtype, (24, 64), 4, False)
        for read in (
            lambda w: x @ w.T,
            lambda w: F.linear(x, w, x[:, :1]),
            lambda w: w.data[2:5].float().sum(1),
            lambda w: torch.cat([w, w.detach()]).clone().mul_(2),
            lambda w: torch.zeros_like(w).copy_(w.contiguous()),
            lambda w: torch.tensor(w.unsqueeze(0).expand(2, -1, -1).tolist()),
            lambda w: pickle.loads(pickle.dumps(w)) + copy.deepcopy(w),
        ):
            assert torch.equal(read(w), read(values))
        assert torch.equal(F.linear(x, w), opkiln.linear(x, w))
        assert torch.equal(opkiln.QuantizedLinear(w, layer.bias)(x), layer(x))
    assert layer.float().weight.dtype == torch.float32


WRITES = [
    lambda layer: layer.weight.mul_(2),
    lambda layer: layer.weight.data.copy_(torch.ones(8, 32)),
    lambda layer: layer.weight.detach().T[0].zero_(),
    lambda layer: layer.weight.split(4)[0].zero_(),
    lambda layer: operator.iadd(layer.weight.data, 1),
    lambda layer: operator.setitem(layer.weight, 0, 1.0),
    lambda layer: torch.ones(8, 32, out=layer.weight),
    lambda layer: setattr(layer.weight, "data", torch.ones(8, 32)),
    lambda layer: setattr(layer, "weight", nn.Parameter(torch.ones(8, 32))),
    lambda layer: layer.weight.requires_grad_(),
    lambda layer: layer.reset_parameters(),
]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_refused(write, mode):
    layer = quantized(nn.Linear(32, 8))
    before = layer.weight.dequantize()
    with mode(), pytest.raises(RuntimeError, match=r"read-only.*rule of quantize_"):
        write(layer)
    assert torch.equal(layer.weight, before)


def test_the_weights_array_is_read_only_too():
    weight = quantized(nn.Linear(32, 8)).weight
    with pytest.raises(ValueError, match="read-only"):
        weight.detach().numpy()[0] = 0
    assert np.array(weight).flags.writeable
    assert np.array_equal(weight, weight.dequantize())


def test_subclasses_keep_their_behaviour_or_stay_in_float():
    class Own(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    bounded = nn.utils.parametrize.register_parametrization(nn.Linear(32, 32), "bias", nn.Tanh())
    model = nn.Sequential(Scaled(40, 32), Doubled(32, 32), Own(32, 32), bounded)
    expected = model(TOKENS)
    report = opkiln.quantize_(model, bits=8)
    left = ["left: it has a forward of its own", "left: it is parametrized"]
    assert [layer.detail for layer in report if not layer.quantized] == left
    assert relative_error(model(TOKENS), expected) < 0.02
    assert isinstance(model[1], Doubled)
    assert isinstance(model[1], opkiln.QuantizedLinear)
    for other in (copy.deepcopy(model[:2]), pickle.loads(pickle.dumps(model[:2]))):
        assert torch.equal(other(TOKENS), model[:2](TOKENS))


def test_a_state_dict_with_a_scaled_embedding_in_float_loads():
    stored = quantized(nn.Sequential(Scaled(40, 32), nn.Linear(32, 8)), rules={"0": None})
    model = quantized(nn.Sequential(Scaled(40, 32), nn.Linear(32, 8)))
    model.load_state_dict(stored.state_dict())
    assert torch.equal(model(TOKENS), stored(TOKENS))


def test_code_that_reads_the_weight_compiles_and_exports():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = Scaled(40, 32), nn.Linear(32, 32)

        def forward(self, ids):
            x = opkiln.linear(self.table(ids), self.layer.weight)
            return F.linear(x, self.layer.weight) @ self.layer.weight.T[:, :4]

    model = quantized(Reader())
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    for other in (compiled, torch.export.export(model, (TOKENS,)).module()):
        torch.testing.assert_close(other(TOKENS), model(TOKENS))


def test_a_scaled_embedding_stays_tied(tmp_path):
    model = tiny_model("gemma3_text", head_dim=16)
    expected = logits(model)
    assert all(layer.quantized for layer in opkiln.quantize_(model, bits=8))
    assert relative_error(logits(model), expected) < 0.05
    opkiln.save_model(model, tmp_path)
    for opened in (opkiln.load_model(tmp_path), type(model).from_pretrained(tmp_path)):
        opened.tie_weights()
        assert opened.lm_head.weight is opened.model.embed_tokens.weight
        assert torch.equal(logits(opened), logits(model))


def test_tying_to_a_float_embedding_makes_the_layer_float():
    model = opkiln.load_model(DATA / "saved_gemma_v1")
    model.tie_weights()
    assert type(model.lm_head) is nn.Linear
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize("size", [40, 50, 53, 70])
@pytest.mark.parametrize("tied", [True, False])
def test_resizing_keeps_the_old_tokens_and_the_scheme(tied, size, tmp_path):
    model = quantized(tiny_model(tie_word_embeddings=tied), symmetric=tied)
    before, bits = logits(model), {name: w.bits for name, w in weights_of(model).items()}
    model.resize_token_embeddings(size, mean_resizing=False)
    assert torch.equal(logits(model)[..., :50], before[..., :size])
    assert model(torch.tensor([[size - 1]])).logits.shape[-1] == size
    assert {name: w.bits for name, w in weights_of(model).items()} == bits
    assert (model.lm_head.packed is model.model.embed_tokens.packed) == tied
    opkiln.save_model(model, tmp_path)
    assert torch.equal(logits(opkiln.load_model(tmp_path)), logits(model))


def test_an_aqlm_layer_is_a_linear_layer_too():
    codes = torch.randint(-128, 128, (6, 4, 2), dtype=torch.int8)
    layer = opkiln.AqlmLinear(codes, torch.randn(2, 256, 2, 8), torch.rand(6, 1, 1, 1))
    x = torch.randn(3, 32)
    assert isinstance(layer, nn.Linear)
    assert relative_error(x @ layer.weight.T, layer(x)) < 1e-5


# They tie layers by patterns, read or write a layer's weight, or are left with no parameter.
QUICK = "bert gpt2 mamba mobilebert olmo rwkv t5 mixtral clip detr swin wavlm whisper"


@pytest.mark.parametrize("model_type", QUICK.split())
def test_an_architecture_stays_close_to_its_float_self(model_type):
    report, error = architectures.measure(*architectures.tiny(model_type))
    assert any(layer.quantized for layer in report)
    assert error < architectures.TOLERANCE


def test_a_model_with_no_float_parameter_generates():
    model = quantized(tiny_model("olmo", pad_token_id=0).bfloat16(), activations="float").float()
    assert (model.dtype, next(model.parameters()).device.type) == (torch.float32, "cpu")
    expected = model.generate(TOKENS, max_new_tokens=3)[0, 8:].tolist()
    assert opkiln.LanguageModel(model).generate(TOKENS[0], 3).tokens == expected


def test_autocast_and_its_gradient():
    layer, x = quantized(nn.Linear(32, 8)), torch.randn(4, 32, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        y = layer(x)
    y.sum().backward()
    assert y.dtype == torch.bfloat16 and relative_error(y, layer(x)) < 0.02
    assert relative_error(x.grad[0], layer.weight.sum(0)) < 0.02


@pytest.mark.parametrize("group_size", [32, None])
def test_ddp_trains_the_float_parameters(group_size, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    model = nn.Sequential(nn.Linear(32, 64), quantized(nn.Linear(64, 16), group_size=group_size))
    x = torch.randn(2, 32)
    (expected,) = torch.autograd.grad(model(x).sum(), model[0].weight)
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(model[0].weight.grad, expected)
