"""quantize_ reaches the projections of nn.MultiheadAttention."""

import copy
import io
import itertools

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import opkiln
from support import relative_error


def attention(**settings):
    layer = nn.MultiheadAttention(32, 4, **settings).eval()
    for name, parameter in layer.named_parameters():
        if "bias" in name:
            nn.init.normal_(parameter, std=0.1)
    return layer


def quantized(layer, **settings):
    opkiln.quantize_(layer := copy.deepcopy(layer), **{"bits": 8} | settings)
    return layer


@pytest.mark.parametrize(
    "settings", [{}, {"batch_first": True, "bias": False}, {"kdim": 20, "vdim": 40}]
)
@pytest.mark.filterwarnings("ignore:Support for mismatched")
def test_every_way_to_call_it(settings):
    layer = attention(**settings)
    small = quantized(layer, activations="float")
    assert sum(isinstance(it, opkiln.QuantizedLinear) for it in small.children()) == 4
    causal = torch.ones(5, 7, dtype=torch.bool).triu(1)
    for batch, weights, average in itertools.product([(3,), ()], [False, True], [False, True]):
        sizes = [(5, 32), (7, layer.kdim), (7, layer.vdim)]
        inputs = [torch.randn(*batch, *size) for size in sizes]
        inputs = [it if layer.batch_first else it.transpose(0, -2) for it in inputs]
        padding = (torch.rand(*batch, 7) > 0.6) & (torch.arange(7) > 0)
        for masks in (
            {},
            {"attn_mask": causal, "is_causal": True},
            {"attn_mask": causal, "is_causal": True, "key_padding_mask": padding},
            {"attn_mask": torch.randn(12 if batch else 4, 5, 7), "key_padding_mask": padding},
        ):
            options = masks | {"need_weights": weights, "average_attn_weights": average}
            assert_close(small(*inputs, **options), layer(*inputs, **options), atol=0.02, rtol=0)
    with pytest.raises(ValueError, match=r"attn_mask must have shape \[5, 7\] or \[4, 5, 7\]"):
        small(*inputs, attn_mask=causal[:1])


def test_calibration_and_gradients_reach_the_projections():
    layer, x = attention(), torch.randn(40, 3, 32, requires_grad=True)
    small = quantized(layer, bits=5, calibration=[(x.detach(),) * 3])
    grads = [torch.autograd.grad(it(x, x, x)[0].square().sum(), x)[0] for it in (small, layer)]
    assert isinstance(small.k_proj, opkiln.QuantizedLinear)
    assert relative_error(*grads) < 0.15


def test_it_stays_as_it_was_unless_a_layer_is_quantized():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 4, 32, batch_first=True), 1)
    before = dict(model.named_parameters())
    with pytest.raises(ValueError, match="matches no layer"):
        opkiln.quantize_(model, rules={"missing": None})
    opkiln.quantize_(model, rules={"*_proj": None, "linear?": None})
    opkiln.quantize_(model, rules={"self_attn": None, "linear?": None})
    assert type(model.layers[0].self_attn) is nn.MultiheadAttention
    assert {name: id(it) for name, it in model.named_parameters()} == {
        name: id(it) for name, it in before.items()
    }
    assert model.use_nested_tensor


def test_an_encoder_takes_padding_with_only_a_later_layer_quantized():
    layer = nn.TransformerEncoderLayer(32, 4, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = model(x, src_key_padding_mask=padding)
    opkiln.quantize_(model, bits=8, rules={"layers.0.*": None, "self_attn": None})
    with torch.no_grad():
        found = model(x, src_key_padding_mask=padding)
    assert relative_error(found[~padding], expected[~padding]) < 0.02


def test_it_is_stored_and_takes_a_state_dict_from_when_it_stayed_in_float():
    layer, inputs = attention(), [torch.randn(5, 32)] * 3
    small, other = quantized(layer), quantized(attention())
    other.load_state_dict(small.state_dict())
    torch.save(other, file := io.BytesIO())
    file.seek(0)
    assert_close(torch.load(file, weights_only=False)(*inputs), small(*inputs))
    other.load_state_dict(layer.state_dict())
    assert_close(other(*inputs), layer(*inputs))
